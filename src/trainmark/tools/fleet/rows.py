"""Each unit against the others of its group, and what its sensors show that theirs do not."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from statistics import geometric_mean, median_low
from typing import Literal

from trainmark.analysis.grouping import grouped
from trainmark.stats.fleet import Judgement
from trainmark.stats.intervals import Estimate
from trainmark.tools.fleet.timings import SENSORS, Group, Measured, Part

Verdict = Literal["slow", "unclear", "not measured", "ok", "not compared"]
# A unit that did several kinds of work takes the first of these that any of them has.
_VERDICTS: tuple[Verdict, ...] = ("slow", "unclear", "not measured", "ok", "not compared")
_LOW_SHARE = 0.97
_HOT_C, _HOTTER_BY_C = 70, 10
_MANY_NODES, _MANY_UNITS = 0.1, 0.2  # as shares of the group


@dataclass(frozen=True)
class Row:
    """One unit at one kind of work: a row of units.csv."""

    part: Part
    group: str
    verdict: Verdict
    reason: str = ""
    measured: Measured | None = None
    time: float | None = None
    ratio: Estimate | None = None
    causes: tuple[tuple[str, str], ...] = ()  # a sensor's name, and a phrase


def worst_first(row: Row) -> tuple[int, float]:
    return _VERDICTS.index(row.verdict), -row.ratio.value if row.ratio else 0


def lone_row(group: Group) -> Row:
    [unit] = group.units
    reason = "No other unit of its model did this work."
    return Row(unit.part, group.name, "not compared", reason, unit, geometric_mean(unit.times))


def judged_rows(group: Group, judgement: Judgement, least_runs: int) -> list[Row]:
    judged = [(unit, judgement.units[unit.part.name]) for unit in group.units]
    # In a tiny fleet the slow unit would otherwise be its own idea of what is usual.
    peers = Peers([unit for unit, found in judged if found.verdict != "slow"])
    rows = []
    for unit, found in judged:
        causes = tuple(peers.causes(unit).items()) if found.verdict != "ok" else ()
        once = found.verdict == "unclear" and len(unit.times) < least_runs
        reason = "It was measured only once." if once else ""
        time = judgement.centre * found.ratio.value
        rows.append(
            Row(unit.part, group.name, found.verdict, reason, unit, time, found.ratio, causes)
        )
    return rows


class Peers:
    """What is usual in a group."""

    def __init__(self, units: list[Measured]) -> None:
        readings = {n: [unit.sensors[n] for unit in units if n in unit.sensors] for n in SENSORS}
        self._usual = {name: median_low(values) for name, values in readings.items() if values}
        self._drivers = Counter(unit.driver for unit in units if unit.driver)
        throttled = Counter(reason for unit in units for reason in unit.throttling)
        # Healthy GPUs under load often sit at their power cap.
        self._common = {reason for reason, count in throttled.items() if 2 * count > len(units)}

    def causes(self, unit: Measured) -> dict[str, str]:
        """A phrase for each thing that differs in the way that slows a GPU."""
        found = {
            name: phrase
            for name, value in unit.sensors.items()
            if name in self._usual and (phrase := _unusual(name, value, self._usual[name]))
        }
        if reasons := [reason for reason in unit.throttling if reason not in self._common]:
            found["throttling"] = f"throttled by {', '.join(reasons)}"
        for driver, _ in self._drivers.most_common(1):
            if unit.driver not in (None, driver):
                found["driver"] = f"driver {unit.driver}, where others have {driver}"
        return found


def _unusual(sensor: str, value: float, usual: float) -> str | None:
    if sensor == "gpu_temperature_c":
        hot = value >= max(_HOT_C, usual + _HOTTER_BY_C)
        return f"heat of {value:.0f} °C, where others have {usual:.0f} °C" if hot else None
    what, form = {
        "gpu_clock_mhz": ("clock", "{:.0f} MHz"),
        "gpu_power_limit_w": ("power cap", "{:.0f} W"),
        "gpu_link_width": ("link width", "x{:.0f}"),
    }[sensor]
    if value >= _LOW_SHARE * usual:
        return None
    return f"{what} of {form.format(value)}, where others have {form.format(usual)}"


@dataclass(frozen=True)
class SecondSpeed:
    """Units that agree on another speed. They may share a fault, or be cards of another model.

    Their timings cannot tell which, so only the user can.
    """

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
