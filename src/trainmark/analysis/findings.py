"""What went wrong or needs care across a study, with each thing said once."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from trainmark.analysis.cautions import Caution, reason_and_log
from trainmark.analysis.grouping import grouped
from trainmark.analysis.labels import one_line, status_words
from trainmark.analysis.load import CellRuns
from trainmark.analysis.summary import Summary
from trainmark.stats.intervals import Estimate

# A figure that may be off by more is another answer, even if every verdict stands.
_WRONG_FIGURE = 0.10


@dataclass(frozen=True)
class Finding:
    cells: list[str]
    text: str


@dataclass(frozen=True)
class Doubt:
    """A warning: one cause, with the cells that it touches."""

    findings: list[Finding]
    advice: str


@dataclass(frozen=True)
class Doubted:
    """A cell's cautions, and the share by which its time must be off for a verdict to change."""

    name: str
    cautions: list[Caution]
    slack: float = math.inf


def unmeasured(summary: Summary) -> list[Finding]:
    """The cells that are not ok, by their reason."""
    return _gathered((_why(of), of.name) for of in summary.results.cells if of.status != "ok")


def doubts_about(summary: Summary) -> list[Doubt]:
    least = slacks(summary)
    return doubts(Doubted(row.of.name, row.cautions, least[row.of]) for row in summary.rows)


def doubts(cells: Iterable[Doubted]) -> list[Doubt]:
    """One for each cause that could change the answer, the gravest first."""
    listed = list(cells)

    def matters(caution: Caution, cell: Doubted) -> bool:
        return caution.reach is None or caution.reach > min(cell.slack, _WRONG_FIGURE)

    pairs = [(caution, cell) for cell in listed for caution in cell.cautions]
    grave = {c.cause for c, cell in pairs if c.is_of_the_machine and matters(c, cell)}
    disturbed = {cell.name for caution, cell in pairs if caution.cause in grave}
    by_cause = grouped(
        (caution.cause, (caution, cell))
        for caution, cell in pairs
        if not (caution.is_a_symptom and cell.name in disturbed)
    )
    kept = [said for said in by_cause.values() if any(matters(*pair) for pair in said)]
    kept.sort(key=lambda said: -max(math.inf if c.reach is None else c.reach for c, _ in said))
    return [_doubt([(caution, cell.name) for caution, cell in said]) for said in kept]


def _doubt(said: list[tuple[Caution, str]]) -> Doubt:
    worst = max((caution for caution, _ in said), key=lambda caution: caution.worst)
    if len(said) == 1:
        return Doubt([Finding([said[0][1]], worst.finding)], worst.advice)
    found = _gathered(((worst if c.worst else c).of_any_cell, name) for c, name in said)
    return Doubt(found, worst.advice)


def slacks(summary: Summary) -> Mapping[CellRuns, float]:
    """For each cell, the least slack among the comparisons that the answer and the table state."""
    least = dict.fromkeys(summary.results.cells, math.inf)
    for of, gain in [*summary.gains, *summary.leads]:
        own = slack_of(gain.ratio, summary.verdicts.resolution)
        for side in (of, gain.over):
            least[side] = min(least.get(side, math.inf), own)
    return least


def slack_of(ratio: Estimate, resolution: float) -> float:
    """How far it is from the line between faster and slower. Less than `resolution` is nothing."""
    if ratio.low is not None and not ratio.excludes(1):
        return resolution
    ends = ratio.low or ratio.value, ratio.high or ratio.value
    return max(resolution, min(max(end, 1 / end) - 1 for end in ends))


def _gathered(said: Iterable[tuple[str, str]]) -> list[Finding]:
    """From pairs of a sentence and the cell that it is about."""
    return [Finding([*dict.fromkeys(names)], text) for text, names in grouped(said).items()]


def _why(of: CellRuns) -> str:
    status = status_words(of.status).capitalize()
    reason = reason_and_log(of.counted[0].record) if of.counted else of.reason
    return f"{status}." if reason in ("", f"{status}.") else f"{status}: {reason}"


def doubt_in_words(doubt: Doubt, among: int, noun: str = "cell", most: int = 3) -> str:
    """On one line. `among` is the number of cells that were measured."""
    said = [f"{which(each.cells, among, noun)}: {each.text}" for each in doubt.findings[:most]]
    if rest := sum(len(each.cells) for each in doubt.findings[most:]):
        said.append(f"Likewise for {rest} more.")
    return one_line(" ".join([*said, doubt.advice]))


def which(names: list[str], among: int, noun: str = "cell", most: int = 4) -> str:
    if len(names) != among or among < 2:
        return some_of(names, most)
    return f"Both {noun}s" if among == 2 else f"All {among} {noun}s"


def some_of(names: list[str], most: int = 4, joint: str = ", ") -> str:
    rest = len(names) - most
    return joint.join(names) if rest <= 1 else f"{joint.join(names[:most])} and {rest} more"
