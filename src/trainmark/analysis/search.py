"""Where a search stands, and its outcome in words. Its policy and its report both read this."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import yaml

from trainmark.analysis.audit import audit_cells
from trainmark.analysis.findings import some_of
from trainmark.analysis.grouping import grouped
from trainmark.analysis.labels import status_words
from trainmark.analysis.load import PENDING, CellRuns
from trainmark.analysis.run import Run
from trainmark.analysis.speedup import (
    Wanted,
    baseline_rows,
    by_way,
    paired_runs,
    target_rate,
    throughput,
    way_of,
)
from trainmark.analysis.summary import Summary
from trainmark.records.manifest import Manifest
from trainmark.records.record import UNFINISHED
from trainmark.spec.cell import AXES, Cell, Level
from trainmark.spec.errors import counted
from trainmark.stats import race, sequential
from trainmark.stats.intervals import ERROR, Estimate, geometric_mean
from trainmark.stats.rounding import ratio_in_words, with_interval

# The repeats from here on time the winner afresh. They have no say in who wins.
FIRST_FRESH = 1000
_MOST_NAMED = 20
_WORDS = {
    "samples_per_s": "it trains {} samples a second",
    "time_to_target_s": "it reaches the target in {} seconds",
    "cost_to_target": "it costs {} to reach the target",
    "cost_per_million_samples": "it costs {} for a million samples",
}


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
    ranking = race.ranking(scores, resolution)
    is_resolved = not wanted and not ranking.racing
    if ranking.leader is None:
        return Search(None, [], barred, wanted, is_resolved)

    winner, tied = rows[ranking.leader], [rows[cell] for cell in ranking.tied]
    over = next(iter(baseline_rows(entered, manifest.baseline)[winner]), None)
    if over and not (rates[over.key] and all(rates[over.key].values())):
        over = None
    sides = {row.key: rates[row.key] for row in (winner, over) if row}
    # Unless the race has shown the baseline to be worse, the gain is one more chance to say so.
    error = race.GAIN_ERROR if over and over.key in {row.key for row in tied} else ERROR
    fresh, rate, gain = _afresh(sides, manifest, error)
    same = [rows[cell] for cell in ranking.same]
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


def outcome_of(summary: Summary) -> Search | None:
    """None if the study is no search."""
    return search_of(summary.results.cells, summary.manifest) if summary.manifest.search else None


def quantity_of(manifest: Manifest) -> str:
    """The column of summary.csv that the search is after."""
    if manifest.search == "cost":
        return "cost_to_target" if aims_at_target(manifest) else "cost_per_million_samples"
    return "time_to_target_s" if aims_at_target(manifest) else "samples_per_s"


def figure_of(search: Search, manifest: Manifest) -> Estimate | None:
    """The winner's value of that quantity, from the fresh rounds."""
    rate, quantity = search.rate, quantity_of(manifest)
    if rate is None or quantity == "samples_per_s":
        return rate
    inverse = Estimate(
        1 / rate.value, rate.high and 1 / rate.high, rate.low and 1 / rate.low, rate.n
    )
    return inverse.times(1e6 if quantity == "cost_per_million_samples" else 1)


def search_paragraphs(summary: Summary) -> list[str]:
    search = outcome_of(summary)
    return list(_paragraphs(search, summary)) if search else []


def winning_yaml(summary: Summary) -> str:
    """A `grid` that holds the winner alone. Empty if there is none."""
    search = outcome_of(summary)
    return grid_yaml(search.winner.cell, summary) if search and search.winner else ""


def grid_yaml(cell: Cell, summary: Summary) -> str:
    defaults = Cell("", "", 0).levels
    stated = {
        axis: _as_written(level) if axis not in AXES else level
        for axis, level in cell.levels.items()
        if axis in summary.labels.axes or axis not in defaults or level != defaults[axis]
        if axis != "batch" or not cell.replica_batch
    }
    return yaml.safe_dump({"grid": stated}, sort_keys=False, allow_unicode=True)


def _as_written(level: Level) -> object:
    """A cell holds a list as text. In a grid, a bare list is several levels and null is none."""
    if isinstance(level, str) and level.startswith(("[", "{")):
        with suppress(ValueError):
            return [json.loads(level)]
    return [None] if level is None else level


def _paragraphs(search: Search, summary: Summary) -> Iterator[str]:
    def listed(rows: list[CellRuns]) -> str:
        return some_of([summary.labels.cell(row) for row in rows], _MOST_NAMED, "; ")

    manifest = summary.manifest
    aim = f"The search for {(manifest.search or '').replace('_', ' ')}"
    if search.winner is None:
        yield f"{aim} has no winner{'' if search.finished else ' yet'}."
    else:
        chose = "chose" if search.is_resolved else "is led by"
        yield f"{aim} {chose} {listed([search.winner])}. {' '.join(_figures(search, summary))}"
        within = f"{100 * (manifest.resolution or 0):g}%"
        if search.same:
            yield f"These tie with it, within {within}: {listed(search.same)}."
        if unsure := [row for row in search.tied if row not in search.same]:
            bound = f" None of them is better by more than {within}." * search.is_resolved
            yield f"The runs cannot tell whether these are worse: {listed(unsure)}.{bound}"
        if not search.tied:
            yield "Every other setting is clearly worse, or cannot win."
    for reason, rows in grouped((why, row) for row, why in search.barred.items()).items():
        yield f"Cannot win, as {reason}: {listed(rows)}."
    if not search.finished:
        raising = "raise budget_minutes and " if manifest.budget_minutes else ""
        can_go_on = search.race_runs or search.fresh_runs
        advice = f"{raising}run the same command again" if can_go_on else "raise resolution"
        yield f"The search is not finished. To finish it, {advice}."


def _figures(search: Search, summary: Summary) -> Iterator[str]:
    manifest = summary.manifest
    if not (figure := figure_of(search, manifest)):
        yield "It has not been timed afresh, so its numbers in the table may flatter it."
        return
    said = _WORDS[quantity_of(manifest)].format(with_interval(figure))
    yield f"Timed afresh in {counted(figure.n, 'run')}, {said}."
    if search.baseline is search.winner:
        yield "It is its own baseline."
    elif search.gain and search.gain.tells_nothing:
        yield "The runs cannot tell how it compares with its baseline."
    elif search.baseline and search.gain:
        yield (
            f"That is {ratio_in_words(search.gain)} times as "
            f"{'cheap' if manifest.search == 'cost' else 'fast'} as its baseline, "
            f"{summary.labels.cell(search.baseline)}."
        )
    elif manifest.baseline:
        yield "Its baseline has no such figure to compare it with."
