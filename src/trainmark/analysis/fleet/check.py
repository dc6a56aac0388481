"""The verdict on a fleet: each unit in each group, then the nodes and units that are named."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import geometric_mean
from typing import Literal

from trainmark.analysis.comparison import PASS, REGRESSION, TOO_NOISY
from trainmark.analysis.findings import some_of
from trainmark.analysis.fleet.causes import Peers
from trainmark.analysis.fleet.measured import Fleet, Group, Measured, Part, natural
from trainmark.analysis.grouping import grouped
from trainmark.spec.errors import UserError
from trainmark.stats.fleet import Judged, Judgement, judge, slow_nodes
from trainmark.stats.intervals import Estimate

Standing = Literal["slow", "unclear", "not measured", "not compared", "ok"]
# A unit that did several kinds of work takes the first of these that any of them has.
STANDINGS: tuple[Standing, ...] = ("slow", "unclear", "not measured", "ok", "not compared")
_ALONE = "No other unit of its model did this work."
_MANY_SHARE = 0.2


@dataclass(frozen=True)
class Row:
    """One unit at one kind of work: a row of units.csv."""

    part: Part
    group: str
    standing: Standing
    reason: str = ""
    measured: Measured | None = None
    time: float | None = None
    ratio: Estimate | None = None
    causes: tuple[tuple[str, str], ...] = ()  # a sensor's name, and a phrase


@dataclass(frozen=True)
class Named:
    """A slow node or unit, at the work where it is slowest."""

    part: Part
    group: str
    ratio: Estimate
    causes: list[str]


@dataclass(frozen=True)
class Checked:
    fleet: Fleet
    threshold_percent: float
    judgements: dict[str, Judgement]  # by group
    rows: list[Row]
    slow_nodes: list[Named]
    slow_units: list[Named]  # those that no slow node explains
    notes: list[str]

    @cached_property
    def worst(self) -> list[Row]:
        """Each unit's worst row."""
        by_part = grouped((row.part, row) for row in self.rows)
        worst = (min(rows, key=_gravity) for rows in by_part.values())
        return sorted(worst, key=lambda row: natural(row.part.name))

    def having(self, standing: Standing) -> list[Row]:
        """Worst first. The units of a slow node need no second mention."""
        named = {node.part.name for node in self.slow_nodes}
        rows = (row for row in self.worst if row.standing == standing)
        if standing == "unclear":
            rows = (row for row in rows if named.isdisjoint(row.part.nodes))
        return sorted(rows, key=_gravity)

    @property
    def hosts_to_exclude(self) -> list[str]:
        """A slow link is left out, since either end could be at fault."""
        parts = (named.part for named in [*self.slow_nodes, *self.slow_units])
        return sorted({part.nodes[0] for part in parts if part.kind != "link"}, key=natural)

    @property
    def exit_status(self) -> int:
        if self.slow_nodes or self.slow_units:
            return REGRESSION
        return TOO_NOISY if self.having("unclear") or not self.judgements else PASS


def check_fleet(fleet: Fleet, threshold_percent: float) -> Checked:
    parts = {each.part for group in fleet.groups for each in group.units}
    if len(parts | {each.part for each in fleet.missing}) < 2:
        only = f"only one unit, {parts.pop().name}" if parts else "no measured unit"
        raise UserError(
            f"{fleet.name} has {only}. A unit is judged against others of its model, so at least "
            "two are needed. To follow one machine over time, use trainmark history."
        )
    compared = [group for group in fleet.groups if len(group.units) > 1]
    tests = sum(len(group.units) + len(_shared_nodes(group)) for group in compared)
    rows = [Row(each.part, each.work, "not measured", each.reason) for each in fleet.missing]
    judgements: dict[str, Judgement] = {}
    nodes: list[Named] = []
    notes = [*fleet.notes]
    for group in fleet.groups:
        if len(group.units) == 1:
            [unit] = group.units
            time = geometric_mean(unit.times)
            rows.append(Row(unit.part, group.name, "not compared", _ALONE, unit, time))
            continue
        times = {unit.part.name: unit.times for unit in group.units}
        judgement = judge(times, threshold_percent, tests, fleet.least_runs)
        found = list(_rows(group, judgement, fleet.least_runs))
        ratios = slow_nodes(
            {node: _of(parts, judgement) for node, parts in _shared_nodes(group).items()},
            threshold_percent,
            tests,
            fleet.least_runs,
        )
        nodes += _named_nodes(found, ratios)
        notes += _two_speeds(group, judgement, threshold_percent)
        judgements[group.name] = judgement
        rows += found
    named_nodes = _slowest([*nodes, *_ends_of_links(rows, {n.part.name for n in nodes})])
    names = {node.part.name for node in named_nodes}
    # Where a node has one GPU, nothing tells the two apart, so both are named.
    sizes = Counter(part.nodes[0] for part in parts if part.kind == "gpu")
    units = _slowest(
        [_named(row) for row in rows if row.standing == "slow" and names.isdisjoint(row.part.nodes)]
    )
    if set(sizes.values()) == {1} and not fleet.missing:
        lone = [_as_node(unit) for unit in units if unit.part.kind == "gpu"]
        named_nodes = _slowest([*named_nodes, *lone])
    if once := [unit.part.name for unit in units if unit.ratio.n == 1]:
        notes.append(f"A second run would confirm those with only one: {some_of(once, 8)}.")
    return Checked(fleet, threshold_percent, judgements, rows, named_nodes, units, notes)


def _gravity(row: Row) -> tuple[int, float]:
    return STANDINGS.index(row.standing), -row.ratio.value if row.ratio else 0


def _shared_nodes(group: Group) -> dict[str, list[Part]]:
    """The nodes that have several GPUs in this group."""
    gpus = (unit.part for unit in group.units if unit.part.kind == "gpu")
    by_node = grouped((part.nodes[0], part) for part in gpus)
    return {node: parts for node, parts in by_node.items() if len(parts) > 1}


def _of(parts: list[Part], judgement: Judgement) -> list[Judged]:
    return [judgement.units[part.name] for part in parts]


def _rows(group: Group, judgement: Judgement, least_runs: int) -> Iterator[Row]:
    judged = [(unit, judgement.units[unit.part.name]) for unit in group.units]
    # In a tiny fleet the slow unit would otherwise be its own idea of what is usual.
    peers = Peers([unit for unit, found in judged if found.verdict != "slow"])
    for unit, found in judged:
        causes = tuple(peers.causes(unit).items()) if found.verdict != "ok" else ()
        once = found.verdict == "unclear" and len(unit.times) < least_runs
        reason = "It was measured only once." if once else ""
        time = judgement.centre * found.ratio.value
        yield Row(unit.part, group.name, found.verdict, reason, unit, time, found.ratio, causes)


def _named(row: Row) -> Named:
    assert row.ratio is not None
    return Named(row.part, row.group, row.ratio, [phrase for _, phrase in row.causes])


def _node(name: str) -> Part:
    return Part(name, "node", (name,))


def _as_node(unit: Named) -> Named:
    return Named(_node(unit.part.nodes[0]), unit.group, unit.ratio, unit.causes)


def _named_nodes(rows: list[Row], ratios: dict[str, Estimate]) -> Iterator[Named]:
    yield from (_named(row) for row in rows if row.standing == "slow" and row.part.kind == "node")
    on_node = grouped((row.part.nodes[0], row) for row in rows if row.part.nodes[0] in ratios)
    for name, own in on_node.items():
        said = grouped((sensor, (row, text)) for row in own for sensor, text in row.causes)
        causes = [
            f"{found[0][1]} (seen on {len(found)} of its {len(own)} GPUs)"
            for found in said.values()
        ]
        yield Named(_node(name), own[0].group, ratios[name], causes)


def _ends_of_links(rows: list[Row], already: set[str]) -> Iterator[Named]:
    """The nodes that are slow with most partners, of which two have no fault of their own."""
    links = (row for row in rows if row.part.kind == "link" and row.ratio)
    by_end = grouped(((node, row.group), row) for row in links for node in row.part.nodes)
    slow = {end: [row for row in own if row.standing == "slow"] for end, own in by_end.items()}
    likely = [end for end in by_end if len(slow[end]) > max(1, len(by_end[end]) / 2)]
    doubted = already | {node for node, _ in likely}
    for node, group in likely:
        found = sorted(slow[node, group], key=_gravity)
        partners = sorted({other for row in found for other in row.part.nodes} - doubted)
        if len(partners) > 1:
            ratio = _named(found[len(found) // 2]).ratio
            yield Named(_node(node), group, ratio, [f"slow links to {', '.join(partners)}"])


def _slowest(named: list[Named]) -> list[Named]:
    """One entry for each, slowest first, with the causes that any kind of work showed."""
    by_part = grouped((each.part, each) for each in sorted(named, key=lambda n: -n.ratio.value))
    return [
        Named(part, same[0].group, same[0].ratio, next((n.causes for n in same if n.causes), []))
        for part, same in by_part.items()
    ]


def _two_speeds(group: Group, judgement: Judgement, threshold_percent: float) -> list[str]:
    units, far = judgement.units.values(), 1 + 2 * threshold_percent / 100
    slow = sum(unit.verdict == "slow" for unit in units)
    fast = sum(bool(unit.ratio.high and unit.ratio.high < 1 / far) for unit in units)
    if max(slow, fast) < max(2, _MANY_SHARE * len(units)):
        return []
    side = f"{slow} of {len(units)} units are far slower" if slow > fast else ""
    side = side or f"{fast} of {len(units)} units are far faster"
    return [
        f"In {group.name}, {side} than the median. Check that all are of one GPU model. In a "
        "table, name the column that tells models apart with --model."
    ]
