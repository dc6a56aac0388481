"""One cell against another: whether they were timed alike, their speed-up, and scaling."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, TypeVar

from trainmark.analysis.evidence import differences
from trainmark.analysis.grouping import grouped
from trainmark.analysis.load import CellRuns
from trainmark.analysis.run import Run, known
from trainmark.records.faults import fault_of
from trainmark.records.record import Record
from trainmark.records.timing_method import timed_alike, timed_as
from trainmark.spec.cell import LARGEST, Cell, always_compiles, axes_of, baseline_of
from trainmark.stats import sequential
from trainmark.stats.intervals import Estimate, LogMean, geometric_mean, log_difference, log_mean

Item = TypeVar("Item")
Rate = Callable[[Run], float | None]
NO_COMMON_ROUND = "no round in common"
Wanted = list[tuple[str, int]]  # keys and repeats


def are_alike(row: CellRuns, other: CellRuns) -> bool:
    return _agree(_ways(_records(row)), _ways(_records(other)))


def way_of(*rows: CellRuns) -> str:
    """It completes "It was timed"."""
    ways = _ways(record for row in rows for record in _records(row))
    return max(ways, key=len, default="by another program")


def earlier_fault(row: CellRuns) -> str | None:
    """Between two folders, the mending of a fault in trainmark would look like a change."""
    return next(filter(None, map(fault_of, _records(row))), None)


def by_way(items: Iterable[Item], row_of: Callable[[Item], CellRuns]) -> list[list[Item]]:
    """In groups within which all are alike."""
    groups: list[tuple[dict[str, Record], list[Item]]] = []
    for item in items:
        own = _ways(_records(row_of(item)))
        group = next((group for group in groups if _agree(group[0], own)), None)
        if group is None:
            groups.append(group := ({}, []))
        group[0].update(_ways([*group[0].values(), *own.values()]))
        group[1].append(item)
    return [members for _, members in groups]


def _records(row: CellRuns) -> list[Record]:
    return [run.record for run in row.counted]


def _ways(records: Iterable[Record]) -> dict[str, Record]:
    """The shortest run of each way stands for it, as a long one also suits other ways."""
    timed = (record for record in records if record.timing.window_s)
    return {timed_as(r): r for r in sorted(timed, key=lambda r: -sum(r.timing.window_s))}


def _agree(ways: dict[str, Record], others: dict[str, Record]) -> bool:
    return all(timed_alike(one, other) for one in ways.values() for other in others.values())


@dataclass(frozen=True)
class Speedup:
    """Its interval is for it alone, and it has no verdict, until `Verdicts` has judged it."""

    ratio: Estimate
    over: CellRuns
    rate: Rate
    logs: LogMean
    is_sequential: bool
    notes: tuple[str, ...] = ()
    verdict: sequential.Verdict = "not settled"


def throughput(run: Run) -> float | None:
    return run.samples_per_s


def step_rate(run: Run) -> float | None:
    return run.step_ms and 1000 / run.step_ms


def epoch_rate(run: Run) -> float | None:
    return run.epoch_s and 1 / run.epoch_s


def target_rate(run: Run) -> float | None:
    return run.time_to_target_s and 1 / run.time_to_target_s


def mean_over_rounds(row: CellRuns, values: list[float]) -> Estimate:
    """With the interval that suits the way in which the number of its rounds was chosen."""
    return sequential.estimate(values) if row.is_sequential else geometric_mean(values)


def speedup(row: CellRuns, over: CellRuns, rate: Rate | None = None) -> Speedup | None:
    """By samples a second, or by epoch time where a side has no timed windows."""
    if row.status != "ok" or over.status != "ok" or not are_alike(row, over):
        return None
    notes = []
    if rate is None:
        timed = all(known(map(throughput, side.counted)) for side in (row, over))
        if timed:
            rate = throughput
        elif all(known(map(step_rate, side.counted)) for side in (row, over)):
            rate, notes = step_rate, ["from step times, as the samples could not be counted"]
        elif _same_epochs(row, over):
            rate, notes = epoch_rate, ["from epoch times"]
        else:
            return None
    tops, bottoms = ([run for run in side.counted if rate(run)] for side in (row, over))
    if not tops or not bottoms:
        return None
    if pairs := _rounds(tops, bottoms):
        logs = log_mean([(rate(a) or 0) / (rate(b) or 1) for a, b in pairs])
        # A baseline runs for as long as any cell needs it, so its spare rounds are no mishap.
        unused = len(tops) + len(bottoms) - 2 * len(pairs)
        if unused and not row.is_sequential:
            notes.append(f"leaves out runs with no partner in their round: {unused}")
    else:
        logs = log_difference(*(log_mean(known(map(rate, side))) for side in (tops, bottoms)))
        notes.append(NO_COMMON_ROUND)
    if row is not over:
        notes += _unlike_conditions(pairs or [(tops[0], bottoms[0])])
    ratio = sequential.interval(logs) if row.is_sequential else logs.interval()
    return Speedup(ratio, over, rate, logs, row.is_sequential, tuple(notes))


def baselines(
    cells: list[CellRuns], baseline: Mapping[str, Any]
) -> dict[CellRuns, CellRuns | None]:
    """The row that each is compared with, if that is ok."""
    return {row: _nearest(row, rows) for row, rows in baseline_rows(cells, baseline).items()}


def baseline_rows(
    cells: list[CellRuns], baseline: Mapping[str, Any]
) -> dict[CellRuns, list[CellRuns]]:
    """The rows of each row's baseline cell. One `batch: max` is compared with another."""

    def as_written(row: CellRuns) -> Cell:
        return replace(row.cell, batch=LARGEST) if row.largest else row.cell.as_stated

    by_cell = grouped((cell, row) for row in cells for cell in {row.cell, as_written(row)})
    axes = axes_of(by_cell)
    baseline = {axis: value for axis, value in baseline.items() if axis in axes}
    found = {}
    for row in cells:
        forced = always_compiles(row.cell.framework, row.shape.meant_kind)
        cell = baseline_of(as_written(row), baseline, by_cell, jit_forced=forced)
        found[row] = by_cell[cell] if cell else []
    return found


def scaling_efficiencies(cells: list[CellRuns]) -> dict[CellRuns, Speedup]:
    """Speed-up over one replica of the same hardware, divided by the number of replicas."""

    def task(row: CellRuns) -> tuple[Cell, str]:
        return replace(row.cell.as_stated, device="", strategy="auto"), row.shape.kind

    singles = grouped((task(row), row) for row in cells if row.replicas == 1)
    found = {}
    for row in cells:
        if row.replicas and 1 < row.replicas < 2**32:
            alike = [one for one in singles[task(row)] if _models(one) == _models(row)]
            alike.sort(key=lambda one: one.cell.strategy != row.cell.strategy)
            if (over := _nearest(row, alike)) and (gain := speedup(row, over)):
                found[row] = replace(gain, ratio=gain.ratio.times(1 / row.replicas))
    return found


def _models(row: CellRuns) -> set[str | None]:
    return {run.record.machine.hardware for run in row.counted}


def _nearest(row: CellRuns, candidates: Iterable[CellRuns]) -> CellRuns | None:
    """Of the rows that one cell split into, the one measured most like `row`."""

    def places(side: CellRuns) -> set[tuple[int, str]]:
        records = (run.record for run in side.counted)
        facts = ((r.launch.invocation, r.machine.host, r.machine.cpu) for r in records)
        return {(n, fact) for three in facts for n, fact in enumerate(three) if fact}

    def likeness(other: CellRuns) -> tuple[int, ...]:
        alike = (
            other.imported == row.imported,
            are_alike(row, other),
            other.hardware == row.hardware,
        )
        return other is row, *alike, len(places(other) & mine)

    found = [other for other in candidates if other.status == "ok"]
    if len(found) < 2:
        return found[0] if found else None
    mine = places(row)
    return max(found, key=likeness)


def _same_epochs(row: CellRuns, over: CellRuns) -> bool:
    """Epoch times compare only if an epoch is the same work."""
    one, other = (side.counted[0].record.spec.data for side in (row, over))
    if one.train_samples and other.train_samples:
        return one.train_samples == other.train_samples
    return one.name == other.name or (row.imported and over.imported)


def _rounds(tops: list[Run], bottoms: list[Run]) -> list[tuple[Run, Run]]:
    """Runs of one repeat, from the same invocation wherever there are such."""
    pairs = []
    for round_of in (attrgetter("spec.repeat", "launch.invocation"), attrgetter("spec.repeat")):
        waiting = grouped((round_of(run.record), run) for run in bottoms)
        alone = []
        for run in tops:
            if partners := waiting[round_of(run.record)]:
                pairs.append((run, partners.pop(0)))
            else:
                alone.append(run)
        tops, bottoms = alone, [run for runs in waiting.values() for run in runs]
    return pairs


def _unlike_conditions(pairs: list[tuple[Run, Run]]) -> list[str]:
    records = [(top.record, bottom.record) for top, bottom in pairs]
    notes = []
    if any(a.launch.invocation != b.launch.invocation for a, b in records):
        notes.append("across invocations")
    if any(a.machine.host != b.machine.host for a, b in records):
        notes.append("across nodes")
    if any(bool(a.origin) != bool(b.origin) for a, b in records):
        notes.append("one side is imported, and its times may include evaluation")
    software = (differences([a.machine.software, b.machine.software]) for a, b in records)
    if changed := next(filter(None, software), None):
        notes.append(f"across software: {', '.join(changed)}")
    return notes


def paired_runs(taken: Mapping[str, Collection[int]], count: int, first: int = 0) -> Wanted:
    """The runs for `count` more rounds that hold all these cells, given the repeats each has.

    A last round that was cut off is finished. A cell that is new is not paired with old runs,
    as the machine has drifted since.
    """
    last = max((n for own in taken.values() for n in own), default=first)
    in_step = last == first or all(last - 1 in own for own in taken.values())
    start = last + (not in_step or all(last in own for own in taken.values()))
    rounds = range(start, start + count)
    return [(key, n) for n in rounds for key, own in taken.items() if n not in own]
