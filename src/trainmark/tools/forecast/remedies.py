"""The smallest changes that make a cell fit, and the largest batch that does."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations

from trainmark.machine.cards import Card
from trainmark.plan.largest_batch import ladder, smallest_batch
from trainmark.records.forecast import Remedy
from trainmark.spec.run import RunSpec
from trainmark.spec.step_trace import StepTrace
from trainmark.tools.forecast.memory import peak_memory, room_in, usable_bytes
from trainmark.tools.forecast.tracer import NoForecast, gathers_bfloat16, micro_batch

_MOST_OFFERED = 3
_CARDS_A_NODE, _MOST_CARDS = 8, 512
_LORA = {"r": 16}


@dataclass(frozen=True)
class Sizing:
    trace: Callable[[RunSpec], StepTrace]
    card: Card

    def peak(self, spec: RunSpec) -> int:
        return peak_memory(self.trace(spec), spec).total

    def room(self, spec: RunSpec) -> float:
        return room_in(usable_bytes(self.trace(spec), spec, self.card))

    def has_room(self, spec: RunSpec) -> bool:
        return self.peak(spec) <= self.room(spec)


def largest_batch(sizing: Sizing, spec: RunSpec) -> RunSpec:
    """The largest that a probe would try and that has room, or else the smallest."""
    sizes = ladder(smallest_batch(spec), spec.data.train_samples)
    # It starts at two samples, as batch norm may refuse one.
    fitting, failing, first = -1, len(sizes), min(1, len(sizes) - 1)
    at = first
    while failing - fitting > 1:
        tried = _with(spec, batch=sizes[at])
        fitting, failing = (at, failing) if sizing.has_room(tried) else (fitting, at)
        # The peak is nearly straight in the batch, so a line through two points finds the edge.
        ends = [sizes[n] for n in ((first, at) if failing == len(sizes) else (fitting, failing))]
        guess = 2.0 * sizes[at]
        if fitting >= 0 and ends[0] < ends[1]:
            low, high = (sizing.peak(_with(spec, batch=size)) for size in ends)
            slope = max(high - low, 1) / (ends[1] - ends[0])
            guess = min(ends[0] + (sizing.room(tried) - low) / slope, 64 * ends[1])
        at = min(max(sum(size <= guess for size in sizes) - 1, fitting + 1), failing - 1)
    return _with(spec, batch=sizes[max(fitting, 0)])


def remedies(sizing: Sizing, spec: RunSpec) -> list[Remedy]:
    """The fewest that keep both the training and the cards. Or else a way to give up each."""
    changes = _harmless(spec)
    for count in range(1, len(changes) + 1):
        tried = (_tried(sizing, spec, chosen) for chosen in combinations(changes, count))
        if found := list(filter(None, tried)):
            return found[:_MOST_OFFERED]
    return list(filter(None, [_on_more_cards(sizing, spec), _lighter(sizing, spec)]))


def _tried(sizing: Sizing, traced: RunSpec, chosen: Iterable[str]) -> Remedy | None:
    changes, said, spec = _harmless(traced), list(chosen), traced
    for name in said:
        spec = changes[name](spec)
    with suppress(NoForecast):  # as where a model has no blocks to recompute
        if _may_have_room(sizing, traced, spec) and sizing.has_room(spec):
            if "accumulate" in said:
                spec = _fewest_micro_batches(sizing, spec, micro_batch(traced))
                said[said.index("accumulate")] = f"accumulate: {spec.cell.accumulate}"
            return Remedy(said, sizing.peak(spec), changes_the_training=False)
    return None


def _harmless(spec: RunSpec) -> dict[str, Callable[[RunSpec], RunSpec]]:
    """They leave the gradients as they are, but for batch norm's statistics."""
    cell, optimizer, rows = spec.cell, spec.training.optimizer, micro_batch(spec)
    fused = replace(spec.training, optimizer=replace(optimizer, implementation="fused"))
    changes: dict[str, Callable[[RunSpec], RunSpec]] = {}
    if optimizer.implementation == "foreach" and optimizer.name != "sgd":
        changes["optimizer.implementation: fused"] = lambda s: replace(s, training=fused)
    if rows > 1:
        changes["accumulate"] = lambda s: _with(s, accumulate=cell.accumulate * rows)
    if spec.shape.total_replicas != 1 and cell.strategy != "fsdp":
        changes["strategy: fsdp"] = lambda s: _with(s, strategy="fsdp")
    if not cell.checkpointing:
        changes["checkpointing: true"] = lambda s: _with(s, checkpointing=True)
    return changes


def _may_have_room(sizing: Sizing, traced: RunSpec, spec: RunSpec) -> bool:
    """By the least that it could need, so that what cannot fit is not traced."""
    is_alike = spec.cell.checkpointing == traced.cell.checkpointing
    shares = {"update": spec.training == traced.training}
    share, trace = is_alike * micro_batch(spec) / micro_batch(traced), sizing.trace(traced)
    segments = [
        replace(each, peak_bytes=round(each.peak_bytes * shares.get(each.phase, share)))
        for each in trace.segments
    ]
    # Only FSDP's weights are traced in another type than they are kept in.
    least = replace(spec, cell=replace(spec.cell, precision="float32"))
    least = spec if gathers_bfloat16(traced) else least
    return peak_memory(replace(trace, segments=segments), least).total <= sizing.room(traced)


def _fewest_micro_batches(sizing: Sizing, single: RunSpec, rows: int) -> RunSpec:
    """`single` has room, with micro-batches of one sample. They held so many `rows` before."""
    parts = [count for count in range(2, rows + 1) if rows % count == 0]
    options = [_with(single, accumulate=single.cell.accumulate // rows * n) for n in parts]
    while len(options) > 1:
        middle = (len(options) - 1) // 2
        has_room = sizing.has_room(options[middle])
        options = options[: middle + 1] if has_room else options[middle + 1 :]
    return options[0]


def _on_more_cards(sizing: Sizing, spec: RunSpec) -> Remedy | None:
    """The batch then grows. Beyond one node, each card first saves what it can."""
    cards, rows = spec.shape.total_replicas or 1, micro_batch(spec)
    for lean in (False, True):
        own = {"checkpointing": True} if lean else {}
        for count in (2**n for n in range(1, _MOST_CARDS.bit_length()) if 2**n > cards):
            replicas, nodes = min(count, _CARDS_A_NODE), max(1, count // _CARDS_A_NODE)
            each = 1 if lean else rows
            tried = _with(spec, batch=count * each, accumulate=1, strategy="fsdp", **own)
            tried = replace(tried, shape=replace(spec.shape, replicas=replicas, nodes=nodes))
            said = [f"replicas: {replicas}", *[f"nodes: {nodes}"] * (nodes > 1)]
            said += ["strategy: fsdp"] * (spec.cell.strategy != "fsdp")
            said += [f"replica_batch: {each}", *["accumulate: 1"] * (spec.cell.accumulate > 1)]
            said += ["checkpointing: true"] * (lean and not spec.cell.checkpointing)
            with suppress(NoForecast):
                if _may_have_room(sizing, spec, tried) and sizing.has_room(tried):
                    return Remedy(said, sizing.peak(tried), tried.cell.batch != spec.cell.batch)
            if not lean and count >= _CARDS_A_NODE:
                break
    return None


def _lighter(sizing: Sizing, spec: RunSpec) -> Remedy | None:
    """With smaller weights or fewer trained ones, and with every harmless change."""
    trace, room = sizing.trace(spec), sizing.room(spec) * (spec.shape.total_replicas or 1)
    is_half = spec.cell.precision == "bfloat16"
    may_halve = not (is_half or sizing.card.is_before_ampere)
    halved = {"precision: bfloat16": _with(spec, precision="bfloat16")} if may_halve else {}
    trained = 2 * trace.parameters + 6 * trace.trainable_parameters
    options = [([said], lighter) for said, lighter in halved.items() if trained < room]
    may_adapt = spec.network.library == "transformers" and spec.network.lora is None
    if may_adapt and (2 if is_half or may_halve else 4) * trace.parameters < room:
        adapted = replace(
            next(iter(halved.values()), spec), network=replace(spec.network, lora=_LORA)
        )
        options.append((["lora: {r: 16}", *halved], adapted))
    for said, lighter in options:
        lean = reduce(lambda so_far, change: change(so_far), _harmless(lighter).values(), lighter)
        with suppress(NoForecast):
            if sizing.has_room(lean):
                accumulate = f"accumulate: {lean.cell.accumulate}"
                said += [
                    accumulate if name == "accumulate" else name for name in _harmless(lighter)
                ]
                return Remedy(said, sizing.peak(lean), changes_the_training=True)
    return None


def _with(spec: RunSpec, **axes: object) -> RunSpec:
    return replace(spec, cell=replace(spec.cell, **axes))  # type: ignore[arg-type]
