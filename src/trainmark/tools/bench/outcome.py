"""What the runs of the commands come to."""

from dataclasses import dataclass
from typing import Literal

from trainmark.analysis.findings import slack_of, slacks
from trainmark.analysis.load import CellRuns
from trainmark.analysis.settling import rounds_for_ratio, rounds_to_settle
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

    @property
    def slacks(self) -> dict[CellRuns, float]:
        """The threshold is one more line that a disturbance could have moved a command across."""
        least = dict(slacks(self.summary))
        for each in self.commands[1:]:
            if each.speedup:
                own = slack_of(self._from_threshold(each.speedup), self.summary.verdicts.resolution)
                for of in (each.row.of, self.commands[0].row.of):
                    least[of] = min(least[of], own)
        return least

    @property
    def rounds_to_settle(self) -> int | None:
        resolution = self.summary.verdicts.resolution
        wanted = [
            rounds_for_ratio(self._from_threshold(each.speedup), resolution)
            for each in self.commands
            if each.finding == "inconclusive" and each.speedup
        ]
        # A lone command has its answer as soon as its interval means something.
        step = self.commands[0].row.step_ms
        if len(self.commands) > 1 or (step and step.is_too_wide):
            wanted.append(rounds_to_settle(self.summary) or 0)
        return max(wanted, default=0) or None

    def _from_threshold(self, speedup: Estimate) -> Estimate:
        return speedup.times(1 + self.threshold_percent / 100)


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
