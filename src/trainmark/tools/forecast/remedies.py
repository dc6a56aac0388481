"""The smallest changes that make a cell fit, and the largest batch that does."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations

from trainmark.machine.cards import Card
from trainmark.plan.largest_batch import ladder, smallest_batch
from trainmark.records.forecast import Remedy
from trainmark.spec.run import RunSpec
from trainmark.spec.step_trace import StepTrace
from trainmark.tools.forecast.memory import peak_memory, room_in, usable_bytes
from trainmark.tools.forecast.tracer import NoForecast, micro_batch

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
    fitting, failing, at = -1, len(sizes), 0
    while failing - fitting > 1:
        tried = _with(spec, batch=sizes[at])
        fitting, failing = (at, failing) if sizing.has_room(tried) else (fitting, at)
        # The peak is nearly straight in the batch, so a line through two points finds the edge.
        ends = [sizes[0], sizes[at]] if failing == len(sizes) else [sizes[fitting], sizes[failing]]
        guess = 2.0 * sizes[at]
        if fitting >= 0 and ends[0] < ends[1]:
            low, high = (sizing.peak(_with(spec, batch=size)) for size in ends)
            slope = max(high - low, 1) / (ends[1] - ends[0])
            guess = min(ends[0] + (sizing.room(tried) - low) / slope, 64 * ends[1])
        at = min(max(sum(size <= guess for size in sizes) - 1, fitting + 1), failing - 1)
    return _with(spec, batch=sizes[max(fitting, 0)])


def remedies(sizing: Sizing, spec: RunSpec) -> list[Remedy]:
    """The fewest that keep both the training and the cards. Or else each way to give one up."""
    if found := _fewest(sizing, spec):
        return found
    others = [_on_more_cards(sizing, spec)]
    others += [_fewest(sizing, lighter, [said]) for said, lighter in _lighter(sizing, spec)]
    return [found[0] for found in others if found][:_MOST_OFFERED]


def _fewest(sizing: Sizing, spec: RunSpec, made: list[str] = []) -> list[Remedy]:  # noqa: B006
    """`made` are changes to the training itself."""
    changes, found = _harmless(spec), list[Remedy]()

    def changed(chosen: tuple[str, ...]) -> RunSpec:
        result = spec
        for said in chosen:
            result = changes[said](result)
        return result

    with suppress(NoForecast):
        if not _state_has_room(sizing, spec, changed(tuple(changes))):
            return []
        for count in range(len(changes) + 1):
            for chosen in combinations(changes, count):
                tried, said = changed(chosen), list(chosen)
                with suppress(NoForecast):  # as where a model has no blocks to recompute
                    if _state_has_room(sizing, spec, tried) and sizing.has_room(tried):
                        if "accumulate" in said:
                            tried = _fewest_micro_batches(sizing, tried, micro_batch(spec))
                            said[said.index("accumulate")] = f"accumulate: {tried.cell.accumulate}"
                        found.append(Remedy([*made, *said], sizing.peak(tried), bool(made)))
                if found and made:
                    return found
            if found:
                break
    return found[:_MOST_OFFERED]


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


def _state_has_room(sizing: Sizing, traced: RunSpec, spec: RunSpec) -> bool:
    """What no batch and no checkpointing can shrink. It spares tracing what cannot fit."""
    trace = sizing.trace(traced)
    state = trace.optimizer_bytes + sum(u.weight_bytes + u.gradient_bytes for u in trace.units)
    shards = spec.shape.total_replicas or 1 if spec.cell.strategy == "fsdp" else 1
    return state / shards <= sizing.room(traced)


def _fewest_micro_batches(sizing: Sizing, single: RunSpec, rows: int) -> RunSpec:
    """`single` has room, with micro-batches of one sample. They held so many `rows` before."""
    parts = [count for count in range(2, rows + 1) if rows % count == 0]
    options = [_with(single, accumulate=single.cell.accumulate // rows * n) for n in parts]
    while len(options) > 1:
        middle = (len(options) - 1) // 2
        has_room = sizing.has_room(options[middle])
        options = options[: middle + 1] if has_room else options[middle + 1 :]
    return options[0]


def _on_more_cards(sizing: Sizing, spec: RunSpec) -> list[Remedy]:
    """Each card keeps its micro-batch, so the batch grows."""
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
                if _state_has_room(sizing, spec, tried) and sizing.has_room(tried):
                    return [Remedy(said, sizing.peak(tried), tried.cell.batch != spec.cell.batch)]
            if not lean and count >= _CARDS_A_NODE:
                break
    return []


def _lighter(sizing: Sizing, spec: RunSpec) -> Iterator[tuple[str, RunSpec]]:
    """Those whose weights alone could have room."""
    trace, shards = sizing.trace(spec), spec.shape.total_replicas or 1
    room = sizing.room(spec) * shards
    may_halve = spec.cell.precision != "bfloat16" and not sizing.card.is_before_ampere
    halved = _with(spec, precision="bfloat16")
    if may_halve and 2 * trace.parameters + 4 * trace.trainable_parameters < room:
        yield "precision: bfloat16", halved
    if spec.network.library == "transformers" and spec.network.lora is None:
        adapted = replace(spec.network, lora=_LORA)
        if (2 if spec.cell.precision == "bfloat16" else 4) * trace.parameters < 0.8 * room:
            yield "lora: {r: 16}", replace(spec, network=adapted)
        elif 2 * trace.parameters < room and (may_halve or spec.cell.precision == "bfloat16"):
            said = "lora: {r: 16}" + ", precision: bfloat16" * may_halve
            yield said, replace(halved, network=adapted)


def _with(spec: RunSpec, **axes: object) -> RunSpec:
    return replace(spec, cell=replace(spec.cell, **axes))  # type: ignore[arg-type]
