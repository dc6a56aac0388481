"""A study folder as a fleet: cells that are equal but for their unit form a group."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import geometric_mean, median

from trainmark.analysis.grouping import grouped
from trainmark.analysis.labels import status_words
from trainmark.analysis.load import CellRuns, load_results
from trainmark.analysis.run import Run, known, positive
from trainmark.paths import StudyFolder
from trainmark.spec.cell import Kind
from trainmark.spec.errors import UserError
from trainmark.tools.fleet.timings import (
    SENSORS,
    Fleet,
    Group,
    Measured,
    Missing,
    Part,
    natural,
)

# One slow run may be an accident, and the study measures its suspects again.
_LEAST_RUNS = 2
_TCP = "Socket"  # in NCCL's words


def study_fleet(folder: StudyFolder) -> Fleet:
    results = load_results(folder)
    placed = [(*place, row) for row in results.cells if (place := _place(row))]
    if not placed:
        raise UserError(
            f"{folder.root} has no cell that is pinned to a GPU or a node. Run the built-in fleet "
            "study, or give a device `each: gpu` or `each: node`."
        )
    finished = [
        (work, part, run)
        for work, part, row in placed
        for run in row.runs
        if run.record.status == "ok" and run.step_ms
    ]
    # Among links that use a faster network, one that fell back to TCP is rightly found slow.
    faster = {work for work, _, run in finished if _network(run) not in ("", _TCP)}
    on_node = grouped(
        ((part.nodes[0], run.record.spec.shape.kind), run.record.machine.hardware)
        for _, part, run in finished
        if part.kind != "link"
    )
    timed = grouped(
        ((work, _hardware(part, run, on_node), part), run)
        for work, part, run in finished
        if work in faster or not _may_have_missed_infiniband(run)
    )
    models = grouped((work, hardware) for work, hardware, _ in timed)
    groups = grouped(
        (f"{work} on {hardware}" if len(set(models[work])) > 1 else work, _measured(part, runs))
        for (work, hardware, part), runs in timed.items()
    )
    done = {(work, part) for work, _, part in timed}
    missing = {
        (work, part): Missing(part, _why_not(row), work)
        for work, part, row in placed
        if (work, part) not in done
    }
    notes = [*results.problems, *_notes_on_networks(timed)]
    if others := sum(bool(row.runs) and not _place(row) for row in results.cells):
        notes.append(f"Cells that are not pinned to a unit are left out: {others}.")
    if results.manifest.rehearsal:
        notes.append("This is a rehearsal on the CPU, and says nothing about any accelerator.")
    return Fleet(
        results.manifest.name,
        [Group(name, units) for name, units in groups.items()],
        "step_ms",
        least_runs=_LEAST_RUNS,
        missing=list(missing.values()),
        notes=notes,
    )


def _place(row: CellRuns) -> tuple[str, Part] | None:
    """The work that the cell does, and the part that does it."""
    if (unit := row.shape.unit) is None:
        return None
    nodes = tuple(unit.nodes)
    if len(nodes) > 1:
        part = Part("+".join(sorted(nodes)), "link", tuple(sorted(nodes)))
    elif unit.gpu is None:
        part = Part(nodes[0], "node", nodes)
    else:
        part = Part(f"{nodes[0]}:gpu{unit.gpu}", "gpu", nodes)
    return replace(row.cell, device=unit.of).name, part


def _hardware(part: Part, run: Run, on_node: Mapping[tuple[str, Kind], list[str | None]]) -> str:
    """A record names only its first card, and work on several goes at the pace of the slowest."""
    shape, machine = run.record.spec.shape, run.record.machine
    nodes = () if part.kind == "gpu" else part.nodes
    others = (model for node in nodes for model in on_node.get((node, shape.kind), []))
    models = " and ".join(sorted({model or "unknown" for model in (machine.hardware, *others)}))
    count = f"{shape.total_replicas} x " if (shape.total_replicas or 1) > 1 else ""
    threads = f", {machine.threads} threads" if shape.kind == "cpu" and machine.threads else ""
    return f"{count}{models}{threads}"


def _network(run: Run) -> str:
    """That which NCCL used between nodes, if it is known."""
    transport = run.record.evidence.transport if run.record.evidence else None
    return (transport or "").partition(" ")[2]


def _may_have_missed_infiniband(run: Run) -> bool:
    infiniband = run.record.machine.settings.get("infiniband")
    return _network(run) == _TCP and infiniband not in ("none", "declined")


def _notes_on_networks(timed: Mapping[tuple[str, str, Part], list[Run]]) -> Iterator[str]:
    links = grouped(
        (_network(run), part.name)
        for (_, _, part), runs in timed.items()
        for run in runs
        if part.kind == "link" and run.record.spec.shape.kind == "gpu"
    )
    for network, names in links.items():
        which = ", ".join(sorted(set(names), key=natural)) if len(links) > 1 else "all of them"
        if network == _TCP:
            yield f"Links between GPUs were timed over TCP, not InfiniBand: {which}."
        elif not network:
            yield f"NCCL's log does not say which network these links used: {which}."


def _why_not(row: CellRuns) -> str:
    if any(map(_may_have_missed_infiniband, row.runs)) and not row.reason:
        return (
            "NCCL used TCP, which does not test InfiniBand. Bring its ports up and measure again, "
            "or set NCCL_IB_DISABLE=1 to check TCP."
        )
    if row.reason:
        return row.reason
    return f"Its status is {status_words(row.status)}, with no timing."


def _measured(part: Part, runs: list[Run]) -> Measured:
    records = [run.record for run in runs]
    times = known(run.step_ms for run in runs)
    readings = {
        sensor: known(positive(getattr(record.disturbance, sensor)) for record in records)
        for sensor in SENSORS
    }
    throttled = Counter(why for record in records for why in record.disturbance.throttling or [])
    last = max(records, key=lambda record: record.started_at or "")
    ranks, reduced = last.spec.shape.total_replicas, positive(last.cost.reduced_bytes)
    bus = None
    if reduced and ranks and ranks > 1:  # as nccl-tests defines it
        bus = reduced / (geometric_mean(times) / 1000) * 2 * (ranks - 1) / ranks / 1e9
    return Measured(
        part,
        times,
        {sensor: median(values) for sensor, values in readings.items() if values},
        tuple(why for why, count in throttled.items() if 2 * count >= len(records)),
        last.machine.software.get("nvidia-driver"),
        last.machine.gpu_uuid,
        bus,
    )
