"""`batch: max`: the largest batch that trains with room to spare, found by probes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from trainmark.records.record import Record
from trainmark.spec.run import NO_DATA, RunSpec

# Sizes have four significant bits, as 480 and 512 do. So the next is at most an eighth larger.
_BITS = 4
_MOST_WITHOUT_DATA = 2**16  # a micro-batch of a command, whose dataset is not known
_SHORT_STEPS = 5
_SHORT_EPOCH = 20  # steps, which cost little more than a short probe does
# Of the largest batch that fitted once. Peaks differ between processes, as their heaps fragment
# differently: on a CPU, by a fifth of what the batch takes.
_SAFE_SHARE = {"cpu": 0.8, "gpu": 0.9, "tpu": 0.9}
Fits = Callable[[int], bool]


class Unknown(Exception):
    """The search for the batch cannot go on until this size has been tried."""

    def __init__(self, size: int, is_whole: bool) -> None:
        self.size, self.is_whole = size, is_whole


def smallest_batch(spec: RunSpec) -> int:
    """Every batch is a multiple of it. A TPU that takes all its cores has up to eight."""
    return (spec.shape.total_replicas or 8) * spec.cell.accumulate


def ladder(unit: int, most: int, bits: int = _BITS) -> list[int]:
    """The sizes worth trying, in order."""
    top = most // unit
    counts = {n << shift for shift in range(top.bit_length()) for n in range(1, 2**bits)}
    return [unit * count for count in sorted(counts | {top}) if 0 < count <= top] or [unit]


def largest(
    sizes: Sequence[int], starts: Fits, lasts: Fits, between: tuple[int, int] | None = None
) -> int:
    """Short probes bisect, and a whole epoch confirms. The smallest size if none fits."""
    failed = max(_bisect(sizes, starts, *between or (-1, len(sizes))), 0)
    if not starts(sizes[failed]) or lasts(sizes[failed]):
        return sizes[failed]
    # What lasts is seldom far below what starts.
    stride = 1
    while failed - stride >= 0 and not lasts(sizes[failed - stride]):
        failed, stride = failed - stride, 2 * stride
    return sizes[max(_bisect(sizes, lasts, max(failed - stride, -1), failed), 0)]


def _bisect(sizes: Sequence[int], fits: Fits, fitting: int, failing: int) -> int:
    while failing - fitting > 1:
        middle = (fitting + failing) // 2
        fitting, failing = (middle, failing) if fits(sizes[middle]) else (fitting, middle)
    return fitting


def _around(sizes: Sequence[int], starts: Fits, forecast: int) -> tuple[int, int]:
    """The places of a size that fits and of one that fails, sought outward from the forecast.

    Every probe that was made counts, so a later forecast does not undo a finished search.
    """
    known = {}
    for place, size in enumerate(sizes):
        with suppress(Unknown):
            known[place] = starts(size)
    failing = min((place for place in known if not known[place]), default=len(sizes))
    fitting = max((place for place in known if place < failing), default=-1)
    first = max(sum(size <= forecast for size in sizes) - 1, 0)
    if fitting < first < failing:
        starts(sizes[first])
    elif fitting >= first and failing == len(sizes) > fitting + 1:
        starts(sizes[min(2 * fitting - first + 2, failing - 1)])
    elif failing <= first and fitting == -1 < failing - 1:
        starts(sizes[max(2 * failing - first - 2, 0)])
    return fitting, failing


def sized(
    spec: RunSpec, settled: Callable[[RunSpec], Sequence[Record]], forecast: int | None = None
) -> RunSpec:
    """The spec at its largest batch, or else the probe to run next.

    It walks the same path each time, so it needs no state and no probe is made twice.
    """
    too_large: set[int] = set()

    def fits(size: int, is_whole: bool) -> bool:
        statuses = {record.status for record in settled(_probe(spec, size, is_whole))}
        if not statuses or "unsupported" in statuses:
            raise Unknown(size, is_whole)
        if "oom" in statuses:
            too_large.add(size)
        # A script may cut a batch down to its dataset. Other faults have nothing to do with size.
        return statuses == {"ok"} or (statuses == {"invalid"} and not spec.network.command)

    unit = smallest_batch(spec)
    most = unit * _MOST_WITHOUT_DATA if spec.data == NO_DATA else spec.data.train_samples
    sizes, share = ladder(unit, most), _SAFE_SHARE[spec.shape.kind]
    try:
        starts = partial(fits, is_whole=False)
        between = _around(sizes, starts, forecast) if forecast else None
        edge = largest(sizes, starts, partial(fits, is_whole=True), between)
    except Unknown as unknown:
        return _probe(spec, unknown.size, unknown.is_whole)
    if any(_share_of_cap(record) > share for record in settled(_probe(spec, edge, True))):
        too_large.add(edge + 1)
    fitted = max((size for size in sizes if size < min(too_large, default=0)), default=0)
    for size in reversed(ladder(unit, most, _BITS + 1)):
        has_room = size <= edge and (not too_large or size <= share * fitted)
        if has_room and all(record.status != "oom" for record in settled(_at(spec, size))):
            return _at(spec, size)
    return _at(spec, sizes[0])


def _share_of_cap(record: Record) -> float:
    shape, cost = record.spec.shape, record.cost
    if not shape.memory_mb:
        return 0.0
    if shape.kind != "cpu":
        return (cost.device_memory_mb or 0) / shape.memory_mb
    replicas = (shape.replicas or 1) // record.spec.processes_a_node
    return (cost.host_memory_mb or 0) / (shape.memory_mb * replicas)


def _at(spec: RunSpec, size: int) -> RunSpec:
    return replace(spec, cell=replace(spec.cell, batch=size))


def _probe(spec: RunSpec, size: int, is_whole: bool) -> RunSpec:
    """Each ends with an evaluation. What has no epochs lasts as long as the study's runs do."""
    probe = replace(_at(spec, size), probe=True)
    unbounded = replace(spec.training, epochs=None, steps=None, seconds=None)
    if spec.data != NO_DATA and (is_whole or probe.steps_per_epoch <= _SHORT_EPOCH):
        return replace(probe, training=replace(unbounded, epochs=1))
    return probe if is_whole else replace(probe, training=replace(unbounded, steps=_SHORT_STEPS))
