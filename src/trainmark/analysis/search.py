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
from trainmark.analysis.speedup import baseline_rows, target_rate, throughput
from trainmark.analysis.timed_alike import by_way, way_of
from trainmark.records.manifest import Manifest
from trainmark.records.record import UNFINISHED
from trainmark.stats import race, sequential
from trainmark.stats.intervals import ERROR, Estimate, geometric_mean

# The repeats from here on time the winner afresh. They have no say in who wins.
FIRST_FRESH = 1000


@dataclass(frozen=True)
class Search:
    """Its figures are rates, of which more is better: see `rate_of`."""

    winner: CellRuns | None
    tied: list[CellRuns]  # not shown to be worse
    barred: dict[CellRuns, str]  # why each cannot win
    race_runs: Wanted  # that the race needs next
    is_resolved: bool  # no other cell may beat the winner by more than the resolution
    fresh_runs: Wanted = field(default_factory=list)  # that the winner's figures still need
    rate: Estimate | None = None  # from the fresh rounds alone
    baseline: CellRuns | None = None  # None too if it has no rate
    gain: Estimate | None = None
    same: list[CellRuns] = field(default_factory=list)  # of the tied, within the resolution

    @property
    def finished(self) -> bool:
        return self.is_resolved and not self.fresh_runs


def rate_of(run: Run, manifest: Manifest) -> float | None:
    """Samples, or arrivals at the target, for a second or for a unit of money."""
    per_s = target_rate(run) if aims_at_target(manifest) else run.samples_per_s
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
    entered, unlike = _timed_alike(entered)
    alike = grouped((row.key, row) for row in entered)
    rows = [max(split, key=lambda row: len(row.runs)) for split in alike.values()]
    rates = {key: _rates(split, manifest) for key, split in alike.items()}
    audits = audit_cells(entered)
    unequal = {row.key for row in entered if audits[row].verdict == "disagrees"}
    reasons = {row: _why_barred(alike[row.key], row.key in unequal, manifest) for row in rows}
    barred = {row: reason for row, reason in reasons.items() if reason}

    scores = _scores([rates[row.key] for row in rows], [row in barred for row in rows])
    barred |= unlike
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
    # Unless the race has shown the baseline to be worse, the gain is one more chance to say so.
    error = race.GAIN_ERROR if over and over.key in {row.key for row in tied} else ERROR
    fresh, rate, gain = _afresh(sides, manifest, error)
    same = [rows[cell] for cell in standing.same]
    return Search(winner, tied, barred, wanted, is_resolved, fresh, rate, over, gain, same)


def _timed_alike(rows: list[CellRuns]) -> tuple[list[CellRuns], dict[CellRuns, str]]:
    """The rows that were timed as most runs were, and why the cells with no such row cannot win."""
    groups = by_way(rows, lambda row: row)
    most = max(groups, key=lambda group: sum(len(row.runs) for row in group), default=[])
    kept = {row for row in rows if not any(map(throughput, row.counted))}.union(most)
    keys, usual = {row.key for row in kept}, way_of(*most)
    unlike = {
        row: f"it was timed {way_of(row)}, and the others {usual}"
        for row in rows
        if row.key not in keys
    }
    return [row for row in rows if row in kept], unlike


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
    sides: dict[str, dict[int, float | None]], manifest: Manifest, gain_error: float
) -> tuple[Wanted, Estimate | None, Estimate | None]:
    """The runs still needed, the winner's rate and its gain. `sides` has the winner first."""
    fresh = [{n: r for n, r in own.items() if n >= FIRST_FRESH and r} for own in sides.values()]
    mine, theirs = fresh[0], fresh[-1]

    def mean(values: list[float], error: float) -> Estimate:
        if manifest.auto_repeats:
            return sequential.estimate(values, error)
        return geometric_mean(values, 1 - error)

    rate = mean(list(mine.values()), ERROR) if mine else None
    paired = sorted(mine.keys() & theirs.keys())
    ratios = [mine[n] / theirs[n] for n in paired]
    gain = mean(ratios, gain_error) if paired and len(sides) > 1 else None
    if gain and manifest.auto_repeats:
        count = sequential.more_rounds_for(gain, manifest.resolution or 0.0)
    else:
        count = manifest.repeats - len(paired)
    taken = {key: own.keys() for key, own in zip(sides, fresh, strict=True)}
    return paired_runs(taken, count, FIRST_FRESH), rate, gain
