"""A search's outcome in sentences, and as the lines of YAML that set its winner."""

import json
from collections.abc import Iterator
from contextlib import suppress

import yaml

from trainmark.analysis.findings import some_of
from trainmark.analysis.grouping import grouped
from trainmark.analysis.load import CellRuns
from trainmark.analysis.search import Search, aims_at_target, search_of
from trainmark.analysis.summary import Summary
from trainmark.records.manifest import Manifest
from trainmark.spec.cell import Cell, Level
from trainmark.spec.errors import counted
from trainmark.stats.intervals import Estimate
from trainmark.stats.rounding import with_interval

_MOST_NAMED = 20
_WORDS = {
    "samples_per_s": "it trains {} samples a second",
    "time_to_target_s": "it reaches the target in {} seconds",
    "cost_to_target": "it costs {} to reach the target",
    "cost_per_million_samples": "it costs {} for a million samples",
}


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
        axis: _as_written(level) if "." in axis else level
        for axis, level in cell.levels.items()
        if axis in summary.labels.axes or axis not in defaults or level != defaults[axis]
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
    elif search.baseline and search.gain:
        yield (
            f"That is {with_interval(search.gain)} times as "
            f"{'cheap' if manifest.search == 'cost' else 'fast'} as its baseline, "
            f"{summary.labels.cell(search.baseline)}."
        )
    elif manifest.baseline:
        yield "Its baseline has no such figure to compare it with."
