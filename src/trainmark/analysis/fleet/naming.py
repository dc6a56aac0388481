"""What to blame for the slow rows: a node, a GPU or a link, each fault named once."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from trainmark.analysis.fleet.measured import Kind, Part
from trainmark.analysis.fleet.rows import Row, worst_first
from trainmark.analysis.grouping import grouped
from trainmark.stats.intervals import Estimate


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
        found = (row for row in rows if row.standing == "slow" and row.part.kind == kind)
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
    slow = {end: [row for row in own if row.standing == "slow"] for end, own in by_end.items()}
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
