"""Each unit against the others of its group."""

from dataclasses import dataclass
from statistics import geometric_mean
from typing import Literal

from trainmark.analysis.fleet.causes import Peers
from trainmark.analysis.fleet.measured import Group, Measured, Part
from trainmark.stats.fleet import Judgement
from trainmark.stats.intervals import Estimate

Standing = Literal["slow", "unclear", "not measured", "ok", "not compared"]
# A unit that did several kinds of work takes the first of these that any of them has.
_STANDINGS: tuple[Standing, ...] = ("slow", "unclear", "not measured", "ok", "not compared")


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


def worst_first(row: Row) -> tuple[int, float]:
    return _STANDINGS.index(row.standing), -row.ratio.value if row.ratio else 0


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
