"""history.png: each cell's step time by folder, with its steps and drift."""

from pathlib import PurePath

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from trainmark.analysis.history import Folder, History, Traced
from trainmark.analysis.labels import one_line
from trainmark.report.figures import canvas
from trainmark.report.history.view import percent

_MOST_PANELS, _MOST_LABELS = 12, 3
_DATA, _FIT = canvas.LOOKS[0], canvas.Look(canvas.LOOKS[4].colour, "")
_FIRST = ("regression", "lost", "inconclusive", "faster", "pass", "dropped", "new")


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
    if any(cell.course and cell.course.one_offs for cell in cells):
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
    places, course = [point.place for point in cell.points], cell.course
    size = 3.5 if last < 100 else 1.8
    if course is None:
        times = cell.points[0].times
        panel.plot(places * len(times), times, ls="", **canvas.marker_style(_DATA))
        return
    for hollow in (False, True):
        chosen = [n for n in range(len(places)) if (n in course.one_offs) == hollow]
        points = [places[n] for n in chosen], [course.levels[n] for n in chosen]
        panel.plot(*points, ls="", markersize=size, **canvas.marker_style(_DATA, hollow))
    starts = [0, *(step.at for step in course.steps)]
    for start, end in zip(starts, [*starts[1:], len(places)], strict=True):
        ends = [places[start] - 0.5, places[end - 1] + 0.5]
        panel.plot(ends, [course.fitted[start], course.fitted[end - 1]], color=_FIT.colour)
    labels = [f"Drift {percent(course.drift.value)}"] if course.drift else []
    for step, changes in zip(course.steps, cell.step_changes, strict=True):
        panel.axvspan(places[step.earliest - 1], places[step.latest], color=canvas.PALE, zorder=0)
        panel.axvline(places[step.at] - 0.5, color=canvas.GREY, linewidth=0.6, linestyle=":")
        causes = [one_line(change.partition(", ")[2])[:44] for change in changes[:1]]
        causes += [f"and {len(changes) - 1} more"] if changes[1:] else []
        labels.append(" ".join([f"Step {percent(step.ratio.value)}" + "," * bool(causes), *causes]))
    if len(labels) > _MOST_LABELS:
        labels = [f"{len(course.steps)} steps, ending with:", *labels[1 - _MOST_LABELS :]]
    # Room above the data, so that the words cover no point.
    low, high = panel.get_ylim()
    panel.set_ylim(low, high + (high - low) * 0.13 * len(labels))
    panel.ticklabel_format(axis="y", useOffset=False)
    if labels:
        box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        text = panel.text(0.015, 0.985, "\n".join(labels), transform=panel.transAxes, va="top")
        text.set(size=canvas.SMALL_PT, bbox=box, in_layout=False)
