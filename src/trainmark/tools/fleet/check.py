"""The verdict on a fleet: each fault named once, with the error rate held over all groups."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

from trainmark.analysis.findings import some_of
from trainmark.analysis.grouping import grouped
from trainmark.spec.errors import UserError
from trainmark.stats.fleet import Judgement, judge, slow_nodes
from trainmark.stats.intervals import Estimate
from trainmark.tools.compare.comparison import PASS, REGRESSION, TOO_NOISY
from trainmark.tools.fleet.rows import (
    Row,
    Verdict,
    judged_rows,
    lone_row,
    second_speed,
    worst_first,
)
from trainmark.tools.fleet.timings import Fleet, Group, Kind, Part, natural

OTHER_SPEED = (
    "These agree on a second speed, as cards of another model would. Name the column of models "
    "with --model COL, or add --same-model if all cards are alike."
)
_ONE_RUN = "A healthy GPU can have one slow run. Measure these again, and add the rows."


@dataclass(frozen=True)
class Named:
    """A slow node or unit, at the work where it is slowest."""

    part: Part
    group: str
    ratio: Estimate
    causes: list[str]


def named_by_gpus(rows: list[Row], ratios: dict[str, Estimate]) -> Iterator[Named]:
    """`ratios` holds the nodes on which most GPUs are slow, in the group that `rows` is of."""
    on_node = grouped((row.part.nodes[0], row) for row in rows if row.part.nodes[0] in ratios)
    for name, own in on_node.items():
        said = grouped(cause for row in sorted(own, key=worst_first) for cause in row.causes)
        causes = [f"{seen[0]} (on {len(seen)} of its {len(own)} GPUs)" for seen in said.values()]
        yield Named(_node(name), own[0].group, ratios[name], causes)


def blame(rows: list[Row], by_gpus: list[Named]) -> tuple[list[Named], list[Named], list[str]]:
    """The slow nodes, the slow units that those do not explain, and notes."""

    def slow(kind: Kind, but_on: set[str]) -> list[Named]:
        found = (row for row in rows if row.verdict == "slow" and row.part.kind == kind)
        return [_named(row) for row in found if but_on.isdisjoint(row.part.nodes)]

    gpus = slow("gpu", but_on=_hosts(by_gpus))
    # One slow GPU holds back all work that its node does as a whole.
    with_slow_gpu = _hosts(gpus)
    nodes = [*by_gpus, *slow("node", but_on=with_slow_gpu)]
    notes = [
        f"{node.part.name} is also slow in {node.group}, which its slow GPU may explain."
        for node in slow("node", but_on=set())
        if node.part.name in with_slow_gpu
    ]
    nodes += _ends_of_links(rows, _hosts(nodes) | with_slow_gpu)
    links = slow("link", but_on=_hosts(nodes))
    # Where each node has one GPU, nothing tells the two apart, so both are named.
    sizes = Counter(part.nodes for part in {row.part for row in rows} if part.kind == "gpu")
    if set(sizes.values()) == {1}:
        nodes += [replace(gpu, part=_node(gpu.part.nodes[0])) for gpu in gpus]
    return _slowest(nodes), _slowest([*gpus, *links]), notes


def _named(row: Row) -> Named:
    assert row.ratio is not None
    return Named(row.part, row.group, row.ratio, [phrase for _, phrase in row.causes])


def _node(name: str) -> Part:
    return Part(name, "node", (name,))


def _hosts(named: Iterable[Named]) -> set[str]:
    return {each.part.nodes[0] for each in named}


def _ends_of_links(rows: list[Row], faulty: set[str]) -> Iterator[Named]:
    """The nodes that are slow with most partners, of which two have no fault of their own."""
    links = (row for row in rows if row.part.kind == "link" and row.ratio)
    by_end = grouped(((node, row.group), row) for row in links for node in row.part.nodes)
    slow = {end: [row for row in own if row.verdict == "slow"] for end, own in by_end.items()}
    likely = [end for end in by_end if len(slow[end]) > max(1, len(by_end[end]) / 2)]
    doubted = faulty | {node for node, _ in likely}
    for node, group in likely:
        found = sorted(slow[node, group], key=worst_first)
        partners = sorted({other for row in found for other in row.part.nodes} - doubted)
        if len(partners) > 1:
            ratio = _named(found[len(found) // 2]).ratio
            yield Named(_node(node), group, ratio, [f"slow links to {', '.join(partners)}"])


def _slowest(named: list[Named]) -> list[Named]:
    """One entry for each, slowest first, with the causes of the first work that shows any."""
    by_part = grouped((each.part, each) for each in sorted(named, key=lambda n: -n.ratio.value))
    return [
        replace(same[0], causes=next((each.causes for each in same if each.causes), []))
        for same in by_part.values()
    ]


@dataclass(frozen=True)
class Checked:
    fleet: Fleet
    threshold_percent: float
    judgements: dict[str, Judgement]  # by group
    rows: list[Row]
    slow_nodes: list[Named]
    slow_units: list[Named]  # those that no slow node explains
    spared: dict[str, str]  # hosts that are named and not excluded, with the reason
    notes: list[str]

    @cached_property
    def worst(self) -> list[Row]:
        """Each unit's worst row, worst first."""
        by_part = grouped((row.part, row) for row in sorted(self.rows, key=worst_first))
        return [rows[0] for rows in by_part.values()]

    def having(self, verdict: Verdict) -> list[Row]:
        """The units of a slow node need no second mention."""
        named = {node.part.name for node in self.slow_nodes}
        rows = (row for row in self.worst if row.verdict == verdict)
        if verdict == "unclear":
            rows = (row for row in rows if named.isdisjoint(row.part.nodes))
        return list(rows)

    @property
    def hosts_to_exclude(self) -> list[str]:
        """A slow link is left out, since either end could be at fault."""
        parts = (named.part for named in [*self.slow_nodes, *self.slow_units])
        hosts = {part.nodes[0] for part in parts if part.kind != "link"}
        return sorted(hosts - self.spared.keys(), key=natural)

    @property
    def has_two_speeds(self) -> bool:
        return any(row.reason == OTHER_SPEED for row in self.rows)

    @property
    def exit_status(self) -> int:
        if self.slow_nodes or self.slow_units:
            return REGRESSION
        is_thin = not self.judgements or 2 * len(self.having("not measured")) > len(self.worst)
        return TOO_NOISY if self.having("unclear") or is_thin or self.has_two_speeds else PASS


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
    rows += [lone_row(group) for group in fleet.groups if len(group.units) == 1]
    judgements: dict[str, Judgement] = {}
    by_gpus: list[Named] = []
    notes = [*fleet.notes]
    doubted: set[Part] = set()
    for group in compared:
        judgement, found, named = _judged(group, threshold_percent, tests, fleet.least_runs)
        while group.may_be_mixed:
            slow = {row.part.nodes[0] for row in found if row.verdict == "slow"}
            slow |= {node.part.name for node in named}
            other = second_speed(group, judgement, slow, threshold_percent)
            rest = [unit for unit in group.units if unit.part not in other.parts]
            if not other.is_common or len(rest) < 2:
                doubted |= other.parts
                break
            apart = (row for row in found if row.part in other.parts)
            rows += [
                replace(row, verdict="not compared", reason=OTHER_SPEED, causes=()) for row in apart
            ]
            group = replace(group, units=rest)
            judgement, found, named = _judged(group, threshold_percent, tests, fleet.least_runs)
        by_gpus += named
        notes += _disturbed(group)
        judgements[group.name] = judgement
        rows += found
    nodes, units, remarks = blame(rows, by_gpus)
    remarks += _doubtful_nodes(rows, nodes, threshold_percent)
    spared = _spared([*nodes, *units], rows, doubted, threshold_percent)
    return Checked(
        fleet, threshold_percent, judgements, rows, nodes, units, spared, notes + remarks
    )


def _judged(
    group: Group, threshold_percent: float, tests: int, least_runs: int
) -> tuple[Judgement, list[Row], list[Named]]:
    """With its rows, and the nodes on which most GPUs are slow."""
    times = {unit.part.name: unit.times for unit in group.units}
    judgement = judge(times, threshold_percent, tests, least_runs)
    on_nodes = {
        node: [judgement.units[name] for name in names]
        for node, names in _shared_nodes(group).items()
    }
    rows = judged_rows(group, judgement, least_runs)
    ratios = slow_nodes(on_nodes, threshold_percent, tests, least_runs)
    return judgement, rows, list(named_by_gpus(rows, ratios))


def _spared(
    named: list[Named], rows: list[Row], doubted: set[Part], threshold_percent: float
) -> dict[str, str]:
    """The hosts that were slow and may yet be healthy, each with the reason."""
    limit = 1 + threshold_percent / 100
    timed = [(row, row.ratio) for row in rows if row.ratio]
    on_host = grouped((host, (row, ratio)) for row, ratio in timed for host in row.part.nodes)
    spared = {}
    for host, own in grouped((n.part.nodes[0], n) for n in named if n.part.kind != "link").items():
        groups = {each.group for each in own}
        units = [(row, ratio) for row, ratio in on_host[host] if row.group in groups]
        behind = [(row, ratio) for row, ratio in units if ratio.value > limit]
        slow = [(row, ratio) for row, ratio in behind if row.verdict == "slow"] or behind
        if all(row.part in doubted for row, _ in slow):
            spared[host] = OTHER_SPEED
        elif all(ratio.n == 1 for _, ratio in slow) and not len(behind) == len(units) > 1:
            spared[host] = _ONE_RUN
    return spared


def _doubtful_nodes(rows: list[Row], named: list[Named], threshold_percent: float) -> list[str]:
    """They just miss being named, and an operator would look at them next."""
    limit = 1 + threshold_percent / 100
    gpus = grouped(
        (
            (row.part.nodes[0], row.group),
            row.verdict in ("slow", "unclear") and row.ratio.value > limit,
        )
        for row in rows
        if row.part.kind == "gpu" and row.ratio
    )
    nodes = {node for (node, _), over in gpus.items() if sum(over) > max(1, len(over) / 2)}
    if not (names := sorted(nodes - {each.part.name for each in named}, key=natural)):
        return []
    return [f"Most GPUs of these nodes look slow, but it is not certain: {some_of(names, 8)}."]


def _disturbed(group: Group) -> list[str]:
    far = (unit for unit in group.units if max(unit.times) > 2 * median(unit.times))
    if not (nodes := sorted({node for unit in far for node in unit.part.nodes}, key=natural)):
        return []
    return [f"Single runs took over twice their unit's usual time on: {some_of(nodes, 8)}."]


def _shared_nodes(group: Group) -> dict[str, list[str]]:
    """The GPUs of the nodes that have several in this group."""
    gpus = (unit.part for unit in group.units if unit.part.kind == "gpu")
    by_node = grouped((part.nodes[0], part.name) for part in gpus)
    return {node: names for node, names in by_node.items() if len(names) > 1}
