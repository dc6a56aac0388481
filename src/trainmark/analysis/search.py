"""Where a search stands. Its policy and its report both read this, so they cannot differ."""

import math
from dataclasses import dataclass, field

import numpy as np

from trainmark.analysis.audit import audit_cells
from trainmark.analysis.grouping import grouped
from trainmark.analysis.labels import status_words
from trainmark.analysis.load import PENDING, CellRuns
from trainmark.analysis.rounds import Wanted, paired_runs
from trainmark.analysis.run import Run
from trainmark.analysis.speedup import baseline_rows
from trainmark.records.manifest import Manifest
from trainmark.records.record import UNFINISHED
from trainmark.stats import race, sequential
from trainmark.stats.intervals import Estimate, geometric_mean

# The repeats from here on time the winner afresh. They have no say in who wins.
FIRST_FRESH = 1000


@dataclass(frozen=True)
class Search:
    """Its figures are rates, of which more is better: see `rate_of`."""

    winner: CellRuns | None
    tied: list[CellRuns]
    barred: dict[CellRuns, str]  # why each cannot win
    race_runs: Wanted  # that the race needs next
    is_resolved: bool  # no other cell may beat the winner by more than the resolution
    fresh_runs: Wanted = field(default_factory=list)  # that the winner's figures still need
    rate: Estimate | None = None  # from the fresh rounds alone
    baseline: CellRuns | None = None  # None too if it has no rate
    gain: Estimate | None = None

    @property
    def finished(self) -> bool:
        return self.is_resolved and not self.fresh_runs


def rate_of(run: Run, manifest: Manifest) -> float | None:
    """Samples, or arrivals at the target, for a second or for a unit of money."""
    to_target = run.time_to_target_s and 1 / run.time_to_target_s
    per_s = to_target if aims_at_target(manifest) else run.samples_per_s
    if run.record.status != "ok" or not per_s:
        return None
    if manifest.search != "cost":
        return per_s
    price = manifest.price_per_hour.get(run.record.spec.cell.device)
    return per_s * 3600 / price if price else None


def aims_at_target(manifest: Manifest) -> bool:
    return manifest.search != "throughput" and manifest.goal is not None


def search_of(cells: list[CellRuns], manifest: Manifest) -> Search:
    entered = [row for row in cells if not row.imported and (row.runs or row.status == PENDING)]
    alike = grouped((row.key, row) for row in entered)
    rows = [max(split, key=lambda row: len(row.runs)) for split in alike.values()]
    rates = {key: _rates(split, manifest) for key, split in alike.items()}
    audits = audit_cells(entered)
    unequal = {row.key for row in entered if audits[row].verdict == "disagrees"}
    reasons = {row: _why_barred(alike[row.key], row.key in unequal, manifest) for row in rows}
    barred = {row: reason for row, reason in reasons.items() if reason}

    scores = _scores([rates[row.key] for row in rows], [row in barred for row in rows])
    resolution = manifest.resolution or 0.0
    wanted = [(rows[cell].key, round_) for cell, round_ in race.next_runs(scores, resolution)]
    standing = race.standing(scores, resolution)
    is_resolved = not wanted and not standing.racing
    if standing.leader is None:
        return Search(None, [], barred, wanted, is_resolved)

    winner, tied = rows[standing.leader], [rows[cell] for cell in standing.tied]
    over = next(iter(baseline_rows(entered, manifest.baseline)[winner]), None)
    if over and not (rates[over.key] and all(rates[over.key].values())):
        over = None
    sides = {row.key: rates[row.key] for row in (winner, over) if row}
    fresh, rate, gain = _afresh(sides, manifest)
    return Search(winner, tied, barred, wanted, is_resolved, fresh, rate, over, gain)


def _rates(split: list[CellRuns], manifest: Manifest) -> dict[int, float | None]:
    """By repeat. A crash is no result: that run is still to be made."""
    runs = (run for row in split for run in row.runs if run.record.status not in UNFINISHED)
    return {run.record.spec.repeat: rate_of(run, manifest) for run in runs}


def _why_barred(split: list[CellRuns], is_unequal: bool, manifest: Manifest) -> str | None:
    for run in (run for row in split for run in row.runs):
        if (status := run.record.status) not in ("ok", *UNFINISHED):
            return f"a run ended as {status_words(status)}"
        if status == "ok" and rate_of(run, manifest) is None:
            missed = aims_at_target(manifest) and not run.reached_target
            return "a run did not reach the target" if missed else "a run has no timing"
    return "it disagrees in the equivalence audit" if is_unequal else None


def _scores(rates: list[dict[int, float | None]], barred: list[bool]) -> np.ndarray:
    raced = [{n: rate for n, rate in own.items() if n < FIRST_FRESH} for own in rates]
    rounds = 1 + max((n for own in raced for n in own), default=0)
    scores = np.full((len(raced), rounds), np.nan)
    for cell, own in enumerate(raced):
        for round_, rate in own.items():
            scores[cell, round_] = math.log(rate) if rate else race.OUT
        if barred[cell]:  # from its last round, so that the rounds before stay as they were planned
            scores[cell, max(own, default=0)] = race.OUT
    return scores


def _afresh(
    sides: dict[str, dict[int, float | None]], manifest: Manifest
) -> tuple[Wanted, Estimate | None, Estimate | None]:
    """The runs still needed, the winner's rate and its gain. `sides` has the winner first."""
    fresh = [{n: r for n, r in own.items() if n >= FIRST_FRESH and r} for own in sides.values()]
    mine, theirs = fresh[0], fresh[-1]
    mean = sequential.estimate if manifest.auto_repeats else geometric_mean
    rate = mean(list(mine.values())) if mine else None
    paired = sorted(mine.keys() & theirs.keys())
    gain = mean([mine[n] / theirs[n] for n in paired]) if paired and len(sides) > 1 else None
    if gain and manifest.auto_repeats:
        count = sequential.more_rounds_for(gain, manifest.resolution or 0.0)
    else:
        count = manifest.repeats - len(paired)
    taken = {key: own.keys() for key, own in zip(sides, fresh, strict=True)}
    return paired_runs(taken, count, FIRST_FRESH), rate, gain
