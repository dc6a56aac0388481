"""What went wrong or needs care across a study, with each thing said once."""

from collections.abc import Iterable
from dataclasses import dataclass

from trainmark.analysis.cautions import reason_and_log
from trainmark.analysis.grouping import grouped
from trainmark.analysis.labels import status_words
from trainmark.analysis.load import CellRuns
from trainmark.analysis.summary import Summary


@dataclass(frozen=True)
class Finding:
    cells: list[str]
    text: str


def unmeasured(summary: Summary) -> list[Finding]:
    """The cells that are not ok, by their reason."""
    return _gathered((_why(of), of.name) for of in summary.results.cells if of.status != "ok")


def warnings_by_advice(summary: Summary) -> dict[str, list[Finding]]:
    """The worker's warnings hold their own advice, and come under an empty one."""
    said = ((c.advice, (c.finding, row.of.name)) for row in summary.rows for c in row.cautions)
    return {advice: _gathered(found) for advice, found in grouped(said).items()}


def _gathered(said: Iterable[tuple[str, str]]) -> list[Finding]:
    """From pairs of a sentence and the cell that it is about."""
    return [Finding(names, text) for text, names in grouped(said).items()]


def _why(of: CellRuns) -> str:
    status = status_words(of.status).capitalize()
    reason = reason_and_log(of.counted[0].record) if of.counted else of.reason
    return f"{status}." if reason in ("", f"{status}.") else f"{status}: {reason}"


def some_of(names: list[str], most: int = 4, joint: str = ", ") -> str:
    rest = len(names) - most
    return joint.join(names) if rest <= 1 else f"{joint.join(names[:most])} and {rest} more"
