"""A card's peak memory, from a step's trace and the way in which the cell shares its work."""

from collections.abc import Iterator

from trainmark.machine.cards import Card
from trainmark.records.forecast import Fits, Memory
from trainmark.spec.run import RunSpec
from trainmark.spec.step_trace import ROOT, Segment, StepTrace
from trainmark.tools.forecast.tracer import gathers_bfloat16

# The driver's own share, the CUDA context and the libraries' workspaces. NCCL adds its buffers.
_DRIVER_SHARE, _DRIVER_BYTES, _NCCL_BYTES = 0.01, 0.75 * 2**30, 0.5 * 2**30
# What the allocator holds, over what it has handed out, on a card that is nearly full.
_FRAGMENTATION = 1.15
_DATA_SHARE = 0.25  # up to which a run keeps its data on the card


def stored_width(spec: RunSpec) -> int:
    """Of the weights that are kept, over those that were traced."""
    return 2 if gathers_bfloat16(spec) else 1


def peak_memory(trace: StepTrace, spec: RunSpec) -> Memory:
    moments = _sharded if spec.cell.strategy == "fsdp" else _whole
    return max(moments(trace, spec), key=lambda memory: memory.total)


def _whole(trace: StepTrace, spec: RunSpec) -> Iterator[Memory]:
    weights = sum(unit.weight_bytes for unit in trace.units) + trace.buffer_bytes
    # DDP's buckets stay, and so do the gradients of earlier micro-batches.
    is_ddp = spec.shape.total_replicas != 1 or spec.cell.strategy == "mirrored"
    stay = is_ddp or spec.cell.accumulate > 1
    gradients = sum(each.gradient_bytes for each in trace.segments) if stay else 0
    for segment in trace.segments:
        yield _moment(segment, weights, gradients, trace.optimizer_bytes, 1.0)
        gradients += 0 if stay else segment.gradient_bytes


def _sharded(trace: StepTrace, spec: RunSpec) -> Iterator[Memory]:
    """As FSDP2 does it: the root stays gathered, and a block is gathered while it is in use.

    The last block's gradients wait for their reduction. How long the buffers of gathers live
    differs between versions of FSDP, so the most is allowed for: the root's, and two blocks'.
    """
    ranks, width, units = spec.shape.total_replicas or 1, stored_width(spec), trace.units
    share = width / ranks
    own = round(share * sum(unit.weight_bytes for unit in units)) + trace.buffer_bytes
    optimizer = round(share * trace.optimizer_bytes)
    largest = max((unit.weight_bytes for unit in units[1:]), default=0)
    in_flight = (units[ROOT].weight_bytes + 2 * largest) * (ranks > 1)
    stay = spec.cell.accumulate > 1
    reduced = round(share * sum(each.gradient_bytes for each in trace.segments)) * stay
    whole, waiting, last = [0] * len(units), 0, Segment("forward", ROOT, 0)
    for segment in trace.segments:
        root_ends = segment.phase == "update" and last.phase == "backward"
        block_ends = last.phase == "backward" and ROOT != last.unit != segment.unit
        for unit in [last.unit] * block_ends + [ROOT] * root_ends:
            waiting, output = width * whole[unit], round(share * whole[unit])
            gathered = 0 if unit == ROOT else units[ROOT].weight_bytes + in_flight
            gradients = reduced + sum(whole) + waiting + output * stay
            yield Memory(own + gathered, gradients, optimizer, last.peak_bytes, "backward")
            reduced, whole[unit] = reduced + output * (not stay), 0
        if segment.phase == "update":
            yield _moment(segment, own, reduced, optimizer, share)
        else:
            block = units[segment.unit].weight_bytes * (segment.unit != ROOT)
            gathered = units[ROOT].weight_bytes + block + in_flight
            yield _moment(segment, own + gathered, reduced + sum(whole) + waiting, optimizer, share)
        whole[segment.gradient_unit] += segment.gradient_bytes
        last = segment


def _moment(segment: Segment, weights: int, gradients: int, optimizer: int, share: float) -> Memory:
    if segment.phase == "update":
        return Memory(
            weights, gradients, optimizer + round(share * segment.peak_bytes), 0, "update"
        )
    new = min(segment.gradient_bytes, segment.peak_bytes) * segment.peak_holds_gradient
    return Memory(weights, gradients + new, optimizer, segment.peak_bytes - new, segment.phase)


def resident_data(trace: StepTrace, spec: RunSpec, card: Card) -> int:
    """Each split stays on the card if the one before it leaves room, as in a run."""
    room, held = _DATA_SHARE * _capped(card.memory_gib * 2**30, spec), 0
    if spec.training.device_data_mb is not None:
        room = spec.training.device_data_mb * 2**20
    for samples in (spec.data.train_samples, spec.data.test_samples):
        size = samples * trace.sample_bytes
        held += size if held + size <= room else 0
    return held


def usable_bytes(trace: StepTrace, spec: RunSpec, card: Card) -> int:
    others = _DRIVER_BYTES + _NCCL_BYTES * (spec.shape.total_replicas != 1)
    free = (1 - _DRIVER_SHARE) * card.memory_gib * 2**30 - others
    return round(_capped(free, spec)) - resident_data(trace, spec, card)


def _capped(size: float, spec: RunSpec) -> float:
    return min(size, spec.shape.memory_mb * 2**20) if spec.shape.memory_mb else size


def fit_of(peak: float, usable: int) -> Fits:
    return "no" if peak > usable else "tight" if _FRAGMENTATION * peak > usable else "yes"


def room_in(usable: int) -> float:
    """The largest peak that fits with room to spare."""
    return usable / _FRAGMENTATION
