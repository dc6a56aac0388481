"""`each`: a profile becomes one device for every GPU, node or pair of nodes."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from trainmark.analysis.findings import some_of
from trainmark.machine.hardware import Node
from trainmark.plan.resolve import check_batch
from trainmark.spec.errors import UserError
from trainmark.spec.run import RunSpec, Unit
from trainmark.study.config import Device
from trainmark.study.study import Study

# With three partners, a node with a bad link is told from the healthy ones that it slowed.
PAIRING_ROUNDS = 3


def with_units(
    study: Study, nodes_for: Callable[[Device], list[Node]], only_nodes: Sequence[str] = ()
) -> tuple[Study, dict[str, str]]:
    """And by device, why it cannot be measured."""
    if study.is_sequential or study.seeks_batch:
        raise UserError(
            f"study '{study.name}': a device with `each` decides itself what to measure again. "
            "Remove search, `repeats: auto` and `batch: max`."
        )
    found = {name: nodes_for(device) for name, device in study.devices.items() if device.each}
    nodes = _among(found, only_nodes) if only_nodes else found
    devices, absent = dict[str, Device](), dict[str, str]()
    pinned: dict[str, list[tuple[str, Unit | None]]] = {}
    for name, device in study.devices.items():
        if device.each and study.baseline.get("device") == name:
            raise UserError(
                f"baseline.device: '{name}' stands for many. `trainmark fleet` compares them."
            )
        units = list(_units(name, device, nodes[name])) if device.each else []
        pinned[name] = [(_named(unit), unit) for unit, _, _ in units] or [(name, None)]
        if not units:
            devices[name] = device
            wanted = "two nodes" if device.each == "pair" else "a node"
            with_gpus = " with GPUs" * (device.kind == "gpu")
            absent |= {name: f"Needs {wanted}{with_gpus}, and found none."} if device.each else {}
        for unit, own, problem in units:
            devices[_named(unit)] = own
            absent |= {_named(unit): problem} if problem else {}

    def on(spec: RunSpec, name: str, unit: Unit | None) -> RunSpec:
        if unit is None:
            return spec
        shape = replace(devices[name].shape, unit=unit)
        check_batch(spec := replace(spec, cell=replace(spec.cell, device=name), shape=shape))
        return spec

    specs = tuple(on(spec, *place) for spec in study.specs for place in pinned[spec.cell.device])
    return replace(study, specs=specs, devices=devices), absent


def _among(found: Mapping[str, list[Node]], wanted: Sequence[str]) -> dict[str, list[Node]]:
    """A node that no profile has would otherwise pass as checked."""
    known, asked = {node.name for nodes in found.values() for node in nodes}, set(wanted)
    if unknown := [name for name in wanted if name not in known]:
        raise UserError(
            f"only_nodes: the study's nodes do not include {some_of(unknown)}. They are "
            f"{some_of(sorted(known)) or 'none'}. Correct the name, or choose the partition that "
            "has it, and run with --profile profiles/slurm."
        )
    return {name: [node for node in nodes if node.name in asked] for name, nodes in found.items()}


def _units(
    name: str, device: Device, nodes: list[Node]
) -> Iterator[tuple[Unit, Device, str | None]]:
    """A profile's replicas are all of a node's GPUs, unless it gives their number."""
    on_gpus = device.kind == "gpu"
    nodes = [node for node in nodes if not on_gpus or node.gpus >= (device.replicas or 1)]
    if device.each == "gpu":
        for node in nodes:
            units = (Unit(name, (node.name,), index, node.gpus) for index in range(node.gpus))
            yield from ((unit, device, node.problem) for unit in units)
        return
    groups: list[tuple[Node, ...]] = [(node,) for node in nodes]
    if device.each == "pair":
        groups = list(pairs([node for node in nodes if not node.problem]))
    for group in groups:
        replicas = device.replicas or (min(node.gpus for node in group) if on_gpus else None)
        own = device.model_copy(update={"replicas": replicas, "nodes": len(group)})
        yield Unit(name, tuple(node.name for node in group)), own, group[0].problem


def pairs(nodes: list[Node]) -> Iterator[tuple[Node, Node]]:
    """The first rounds of a round-robin. In a round, no two pairs share a node."""
    seats: list[Node | None] = [*nodes, *[None] * (len(nodes) % 2)]
    for _ in range(min(PAIRING_ROUNDS, len(seats) - 1)):
        for one, other in zip(seats[: len(seats) // 2], reversed(seats), strict=False):
            if one and other:
                yield (one, other) if one.name < other.name else (other, one)
        seats.insert(1, seats.pop())


def _named(unit: Unit) -> str:
    parts = [unit.of, *unit.nodes, *([] if unit.gpu is None else [f"gpu{unit.gpu}"])]
    return re.sub(r"[^A-Za-z0-9._-]", "_", ".".join(parts))
