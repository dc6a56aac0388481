"""A history as text and a figure for people, and as JSON for scripts."""

from collections import Counter
from pathlib import Path, PurePath

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from trainmark.analysis.findings import some_of
from trainmark.analysis.labels import one_line
from trainmark.report.figures import canvas
from trainmark.stats.intervals import Estimate
from trainmark.stats.rounding import CANNOT_TELL, rounded
from trainmark.tools.compare.comparison import PASS, REGRESSION, TOO_NOISY
from trainmark.tools.conventions import marked_json, ratio_fields, write_folder
from trainmark.tools.history.change_points import FEWEST_POINTS, Step
from trainmark.tools.history.series import Folder, History, Traced

_OUTCOMES = {PASS: "pass", REGRESSION: "regression", TOO_NOISY: "inconclusive"}
_MOST_PANELS, _MOST_LABELS = 12, 3
_DATA, _FIT = canvas.LOOKS[0], canvas.Look(canvas.LOOKS[4].colour, "")
_FIRST = ("regression", "lost", "inconclusive", "faster", "pass", "dropped", "new")


def show_history(history: History, into: Path, as_json: bool) -> None:
    content = history_json(history)
    files = {"history.json": content.encode(), "history.png": history_figure(history)}
    write_folder(into, "history", files)
    if as_json:
        print(content, end="")
    else:
        print(history_text(history), f"Figure: {into / 'history.png'}", sep="\n")


def history_json(history: History) -> str:
    content = {
        "verdict": _OUTCOMES[history.exit_status],
        "exit_status": history.exit_status,
        "threshold_percent": history.threshold_percent,
        "folders": [folder.name for folder in history.folders],
        "notes": _notes(history),
        "cells": [_cell(cell) for cell in history.cells],
    }
    return marked_json("history", content)


def _cell(cell: Traced) -> dict[str, object]:
    trend, folders = cell.trend, [point.folder for point in cell.points]
    drift = trend.drift if trend else None
    return {
        "cell": cell.name,
        **cell.points[-1].row.cell.levels,
        "verdict": cell.verdict,
        "reason": cell.reason,
        **ratio_fields(trend.now if trend else None),
        "steps": [
            {
                "folder": folders[step.at].name,
                "index": cell.points[step.at].place,
                "date": folders[step.at].started_at,
                "earliest": folders[step.earliest].name,
                "latest": folders[step.latest].name,
                **ratio_fields(step.ratio),
                "changes": changes,
            }
            for step, changes in _steps(cell)
        ],
        "drift": ratio_fields(drift) | {"changes": cell.drift_changes} if drift else None,
        "one_offs": _one_offs(cell),
    }


def history_text(history: History) -> str:
    lines = []
    for cell in history.cells:
        level = f", last at {rounded(cell.trend.levels[-1])} ms a step" if cell.trend else ""
        lines.append(one_line(f"{cell.name}: {cell.verdict}{level}. {cell.reason}"))
        for event, changes in _events(cell):
            lines.append(f"  {one_line(event)}")
            lines += [f"    {one_line(change)}" for change in changes]
    return "\n".join([*lines, "", *map(one_line, _notes(history)), _conclusion(history)])


def percent(ratio: float) -> str:
    return f"{ratio - 1:+.1%}"


def _change(ratio: Estimate) -> str:
    if ratio.low is None or ratio.high is None:
        return percent(ratio.value)
    if ratio.tells_nothing:
        return CANNOT_TELL
    return f"{percent(ratio.value)} [{percent(ratio.low)}, {percent(ratio.high)}]"


def _steps(cell: Traced) -> list[tuple[Step, list[str]]]:
    return list(zip(cell.trend.steps, cell.step_changes, strict=True)) if cell.trend else []


def _one_offs(cell: Traced) -> list[str]:
    return [cell.points[n].folder.name for n in cell.trend.one_offs] if cell.trend else []


def _events(cell: Traced) -> list[tuple[str, list[str]]]:
    names = [point.folder.name for point in cell.points]
    nothing = ["Nothing that the records hold changed with it."]
    events = []
    for step, changes in _steps(cell):
        said = f"Step time changed by {_change(step.ratio)} at {names[step.at]}."
        if step.earliest < step.latest:
            said += f" It may lie from {names[step.earliest]} to {names[step.latest]}."
        events.append((said, changes or nothing))
    if cell.trend and cell.trend.drift:
        said = f"Step time drifted by {_change(cell.trend.drift)} over {len(names)} folders."
        events.append((said, cell.drift_changes or nothing))
    if one_offs := _one_offs(cell):
        events.append((f"Far from their neighbours, and left out: {some_of(one_offs)}.", []))
    return events


def _notes(history: History) -> list[str]:
    if len(history.folders) >= FEWEST_POINTS:
        return history.notes
    few = (
        f"With fewer than {FEWEST_POINTS} folders, the noise is judged from the runs within each. "
        "A machine that varies from day to day can then look like a change."
    )
    return [*history.notes, few]


def _conclusion(history: History) -> str:
    counts = Counter(cell.verdict for cell in history.cells)
    over = f"over {history.threshold_percent:g}% slower than before"
    if history.exit_status == PASS:
        return f"No regression in {len(history.folders)} folders: no cell is clearly {over}."
    if history.exit_status == REGRESSION:
        return (
            f"Regression. Cells {over}: {counts['regression']}; lost: {counts['lost']}; "
            f"too noisy to tell: {counts['inconclusive']}."
        )
    if not counts["inconclusive"]:
        return "Too little data to tell: no current cell is ok in two folders."
    if unmatched := sum(c.verdict == "inconclusive" and not c.trend for c in history.cells):
        return (
            f"Cannot tell: {unmatched} of {len(history.cells)} cells have nothing to compare with."
        )
    return (
        f"Too noisy to tell for {counts['inconclusive']} of {len(history.cells)} cells. "
        "Add folders, raise repeats, or raise --threshold."
    )


def history_figure(history: History) -> bytes:
    cells = sorted(history.cells, key=lambda cell: _FIRST.index(cell.verdict))[:_MOST_PANELS]
    titles = [one_line(f"{cell.name}: {cell.verdict}") for cell in cells] or ["No cell is ok"]
    columns = 1 if len(cells) < 4 else 2
    with canvas.paper_style():
        figure, panels = canvas.new_panels(titles, columns, "", "Step time (ms)")
        figure.set_figwidth(canvas.PAGE_IN)
        names, last = _short_names(history.folders), len(history.folders) - 1
        ticks = sorted({round(last * n / (6 // columns - 1)) for n in range(6 // columns)})
        for panel, cell in zip(panels, cells, strict=False):
            panel.set_xlim(-0.5 - last / 50, last * 1.02 + 0.5)
            panel.set_xticks(ticks, [names[tick] for tick in ticks])
            _draw(panel, cell, last)
        notes = ["A shaded band holds the folders in which a step may lie."]
        if rest := len(history.cells) - len(cells):
            notes.append(f"Cells that are not drawn, and are no worse than these: {rest}.")
        if history.folders[0].rehearsal:
            notes.append("These are rehearsals on the CPU.")
        return canvas.encode(canvas.finish(figure, _keys(cells), notes), "png")


def _keys(cells: list[Traced]) -> list[tuple[Line2D, str]]:
    keys = [canvas.key("Mean of a folder's runs", _DATA), canvas.key("Fit", _FIT, "-")]
    if any(cell.trend and cell.trend.one_offs for cell in cells):
        keys.append(canvas.key("Left out of the fit", _DATA, hollow=True))
    return keys


def _short_names(folders: list[Folder]) -> list[str]:
    """Dates, unless two folders share one. Then the part of the path that differs."""
    dates = [(folder.started_at or "")[:10] for folder in folders]
    if all(dates) and len(set(dates)) == len(dates):
        return dates
    parts = [PurePath(folder.name).parts for folder in folders]
    common = set(parts[0]).intersection(*parts)
    return [one_line("/".join(p for p in own if p not in common))[-18:] for own in parts]


def _draw(panel: Axes, cell: Traced, last: int) -> None:
    places, trend = [point.place for point in cell.points], cell.trend
    size = 3.5 if last < 100 else 1.8
    if trend is None:
        times = cell.points[0].times
        panel.plot(places * len(times), times, ls="", **canvas.marker_style(_DATA))
        return
    for hollow in (False, True):
        chosen = [n for n in range(len(places)) if (n in trend.one_offs) == hollow]
        points = [places[n] for n in chosen], [trend.levels[n] for n in chosen]
        panel.plot(*points, ls="", markersize=size, **canvas.marker_style(_DATA, hollow))
    starts = [0, *(step.at for step in trend.steps)]
    for start, end in zip(starts, [*starts[1:], len(places)], strict=True):
        ends = [places[start] - 0.5, places[end - 1] + 0.5]
        panel.plot(ends, [trend.fitted[start], trend.fitted[end - 1]], color=_FIT.colour)
    labels = [f"Drift {percent(trend.drift.value)}"] if trend.drift else []
    for step, changes in zip(trend.steps, cell.step_changes, strict=True):
        panel.axvspan(places[step.earliest - 1], places[step.latest], color=canvas.PALE, zorder=0)
        panel.axvline(places[step.at] - 0.5, color=canvas.GREY, linewidth=0.6, linestyle=":")
        causes = [one_line(change.partition(", ")[2])[:44] for change in changes[:1]]
        causes += [f"and {len(changes) - 1} more"] if changes[1:] else []
        labels.append(" ".join([f"Step {percent(step.ratio.value)}" + "," * bool(causes), *causes]))
    if len(labels) > _MOST_LABELS:
        labels = [f"{len(trend.steps)} steps, ending with:", *labels[1 - _MOST_LABELS :]]
    # Room above the data, so that the words cover no point.
    low, high = panel.get_ylim()
    panel.set_ylim(low, high + (high - low) * 0.13 * len(labels))
    panel.ticklabel_format(axis="y", useOffset=False)
    if labels:
        box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        text = panel.text(0.015, 0.985, "\n".join(labels), transform=panel.transAxes, va="top")
        text.set(size=canvas.SMALL_PT, bbox=box, in_layout=False)
