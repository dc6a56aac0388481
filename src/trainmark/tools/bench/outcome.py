"""What the runs of the commands come to."""

from dataclasses import dataclass
from typing import Literal

from trainmark.analysis.summary import Row, Summary
from trainmark.stats.intervals import Estimate
from trainmark.tools.scripts.study import Variant, rows_of

Finding = Literal["baseline", "pass", "slower", "differs", "lost", "inconclusive"]
EXIT_STATUSES = {"pass": 0, "regression": 1, "inconclusive": 3}


@dataclass(frozen=True)
class Measured:
    name: str
    row: Row
    finding: Finding

    @property
    def speedup(self) -> Estimate | None:
        return self.row.speedup.ratio if self.row.speedup else None


@dataclass(frozen=True)
class Outcome:
    commands: list[Measured]  # the baseline first
    threshold_percent: float
    summary: Summary

    @property
    def verdict(self) -> str:
        findings = {each.finding for each in self.commands}
        if self.commands[0].row.of.status != "ok":
            return "inconclusive"
        if findings & {"slower", "differs", "lost"}:
            return "regression"
        return "inconclusive" if "inconclusive" in findings else "pass"

    @property
    def exit_status(self) -> int:
        return EXIT_STATUSES[self.verdict]


def outcome_of(summary: Summary, variants: list[Variant], threshold_percent: float) -> Outcome:
    least = 1 / (1 + threshold_percent / 100)
    commands = [
        Measured(name, row, _finding(row, least) if number else "baseline")
        for number, (name, row) in enumerate(rows_of(summary, variants))
    ]
    return Outcome(commands, threshold_percent, summary)


def _finding(row: Row, least: float) -> Finding:
    if row.of.status != "ok":
        return "inconclusive" if row.of.status == "pending" else "lost"
    if row.audit.verdict == "disagrees":
        return "differs"
    ratio = row.speedup.ratio if row.speedup else None
    if ratio is None or ratio.low is None or ratio.high is None:
        return "inconclusive"
    return "pass" if ratio.low >= least else "slower" if ratio.high < least else "inconclusive"
