"""Units that agree on a second speed. They may share a fault, or be healthy cards of another model.

Their timings cannot tell which, so only the user can.
"""

from collections.abc import Collection
from dataclasses import dataclass
from statistics import median_low

from trainmark.analysis.fleet.measured import Group, Part
from trainmark.analysis.grouping import grouped
from trainmark.stats.fleet import Judgement

_MANY_NODES, _MANY_UNITS = 0.1, 0.2  # as shares of the group


@dataclass(frozen=True)
class SecondSpeed:
    parts: frozenset[Part] = frozenset()
    is_common: bool = False  # too common to be called a fault


def second_speed(
    group: Group, judgement: Judgement, slow: Collection[str], threshold_percent: float
) -> SecondSpeed:
    """`slow` names the nodes that are slow, or have a slow GPU."""
    limit = 1 + threshold_percent / 100
    judged = {unit.part: judgement.units[unit.part.name] for unit in group.units}
    ratios = {part: unit.ratio.value for part, unit in judged.items()}
    on_node = grouped((part.nodes[0], part) for part in judged)
    levels = {node: median_low(map(ratios.__getitem__, own)) for node, own in on_node.items()}
    many = max(2, _MANY_NODES * len(on_node))

    def parts_of(nodes: Collection[str]) -> frozenset[Part]:
        # A GPU that lags behind its own node is slow, whatever the model.
        own = ((node, part) for node in nodes for part in on_node[node])
        return frozenset(part for node, part in own if ratios[part] <= levels[node] * limit**2)

    def agreeing(value: float, others: Collection[float]) -> int:
        return sum(1 / limit <= other / value <= limit for other in others)

    ahead = [
        node
        for node, own in on_node.items()
        if 2 * sum((judged[part].ratio.high or 1) < 1 / limit for part in own) > len(own)
    ]
    if len(ahead) >= many:
        return SecondSpeed(parts_of(ahead), is_common=True)
    behind = {
        node: level
        for node, level in levels.items()
        if level > limit and all(ratios[part] > limit**0.5 for part in on_node[node])
    }
    named = [node for node in behind if node in slow]
    # Once there may be two models there may be three, so all whole nodes are in doubt.
    if len(named) >= max(3, many) or any(agreeing(behind[n], behind.values()) > 1 for n in named):
        return SecondSpeed(parts_of(behind), is_common=len(named) >= many)
    # Nodes may also hold cards of two models.
    lagging = {part: ratios[part] for part, unit in judged.items() if unit.verdict == "slow"}
    across = {part: ratio for part, ratio in lagging.items() if part.nodes[0] not in behind}
    middle = median_low(across.values()) if across else 1
    if agreeing(middle, across.values()) >= max(3, _MANY_UNITS * len(judged)):
        return SecondSpeed(frozenset(lagging), is_common=True)
    return SecondSpeed()
