"""A quantity along one axis of the grid, with a series a colour and a panel for the rest."""

import math
from collections.abc import Sequence
from itertools import pairwise

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trainmark.analysis.grouping import grouped
from trainmark.analysis.labels import level
from trainmark.analysis.summary import UNLIKE, Row
from trainmark.report.figures import canvas
from trainmark.report.figures.arrangement import Arrangement, group
from trainmark.report.figures.canvas import Look, Scale
from trainmark.report.figures.quantities import CUT, UNEQUAL, Quantity

Point = tuple[float, Row]  # with its place along x
# Gaps are marked in a shaded strip under the scale, where they cannot be read as values.
_STRIP = 0.1
_GAP_MARKERS = {
    "out of memory": "x",
    "skipped": "o",
    "not measured yet": "s",
    "unsupported": "_",
    "invalid": "+",
    "diverged": "^",
    "failed": "*",
    "timed out": "d",
    "not reached": ">",
    "no baseline": "|",
    UNLIKE: "v",
}


def draw_along_axis(
    panels: Sequence[list[Row]], quantity: Quantity, plan: Arrangement, x: str, notes: list[str]
) -> Figure:
    rows = [row for panel in panels for row in panel]
    panel_axes = [axis for axis in plan.others if axis != x]
    titles = [plan.labels.phrase(panel[0].of, panel_axes) for panel in panels]
    columns = canvas.columns_for(len(panels), len(group(rows, panel_axes[-1:])), most=3)
    figure, axes = canvas.new_panels(titles, columns, plan.labels.axis(x), quantity.label)
    values = [[value for row in panel if (value := quantity.value(row))] for panel in panels]
    gaps = dict.fromkeys(filter(None, map(quantity.gap, rows)))
    coloured = plan.colour not in (None, x)
    legend = plan.legend(rows) if coloured else {}
    places = _places(rows, x)
    names = [plan.labels.value(alike[0].of, x) for alike in group(rows, [x])]
    offsets = _offsets(list(legend) or [canvas.NEUTRAL], places)
    line = "-" if x == "batch" else ""
    cut = False
    for ax, panel, found, scale in zip(axes, panels, values, quantity.scales(values), strict=True):
        scale.apply(ax, "y", most_ticks=6, spare=_STRIP if gaps else 0)
        cut |= any(map(scale.cuts, found))
        if not found:
            ax.set_yticks([])
        if gaps:
            ax.axhspan(ax.get_ylim()[0], scale.low, color=canvas.PALE, linewidth=0, zorder=0)
        if quantity.reference and found:
            ax.axhline(quantity.reference, color=canvas.GREY, linewidth=0.6, linestyle="--")
        _label_x(ax, x, list(places.values()), names, figure.get_figwidth() / columns - 0.7)
        for series in group(panel, [plan.colour] if plan.colour and coloured else []):
            look = plan.look(series[0]) if coloured else canvas.NEUTRAL
            points = [(places[level(row.of, x)] + offsets[look], row) for row in series]
            points.sort(key=lambda point: point[0])
            _draw_series(ax, points, quantity, scale, look, line)
    if slanted := [text for text in axes[0].get_xticklabels() if text.get_rotation()]:
        drop_in = max(len(text.get_text()) for text in slanted) * canvas.CHARACTER_IN * 0.65
        figure.set_figheight(figure.get_figheight() + drop_in * math.ceil(len(axes) / columns))
    keys = [canvas.key(name, look, line) for look, name in legend.items()]
    keys += [canvas.key(gap, Look(canvas.GREY, _GAP_MARKERS[gap]), hollow=True) for gap in gaps]
    unequal = any(quantity.unequal(row) and quantity.value(row) for row in rows)
    return canvas.finish(figure, keys, notes + [UNEQUAL] * unequal + [CUT] * cut)


def _draw_series(
    ax: Axes, points: list[Point], quantity: Quantity, scale: Scale, look: Look, line: str
) -> None:
    values = [(place, quantity.value(row)) for place, row in points]
    heights = [value.value if value else math.nan for _, value in values]
    along = [place for place, _ in values]
    ax.plot(along, heights, linestyle=line, clip_on=False, **canvas.marker_style(look))
    if whiskers := [(place, *scale.whisker(e)) for place, e in values if e and e.low is not None]:
        places, lows, highs = zip(*whiskers, strict=True)
        ax.vlines(places, lows, highs, color=look.colour, linewidth=0.8)
    for place, row in points:
        if quantity.unequal(row) and (value := quantity.value(row)):
            at = place, value.value
            ax.annotate("!", at, (3, 2), textcoords="offset points", weight="bold")
    for gap, at_x in grouped((gap, x) for x, row in points if (gap := quantity.gap(row))).items():
        style = canvas.marker_style(Look(look.colour, _GAP_MARKERS[gap]), hollow=True)
        strip = [_STRIP / 2] * len(at_x)
        ax.plot(at_x, strip, linestyle="", transform=ax.get_xaxis_transform(), **style)


def _places(rows: list[Row], x: str) -> dict[object, float]:
    """At least 1 apart. Batch sizes lie on a log scale, unless that would crowd their labels."""
    firsts = [alike[0] for alike in group(rows, [x])]
    places = [float(n) for n in range(len(firsts))]
    if x == "batch" and len(firsts) > 1:
        logs = [math.log2(max(row.of.cell.batch, 1)) for row in firsts]
        nearest = min(b - a for a, b in pairwise(logs))
        if nearest * 8 > logs[-1] - logs[0]:
            places = [(log - logs[0]) / nearest for log in logs]
    return {level(row.of, x): place for row, place in zip(firsts, places, strict=True)}


def _offsets(looks: list[Look], places: dict[object, float]) -> dict[Look, float]:
    """Series stand a little apart, so that their whiskers do not hide one another."""
    step = min(0.03 * (max(places.values()) + 1), 0.6 / len(looks))
    return {look: (n - (len(looks) - 1) / 2) * step for n, look in enumerate(looks)}


def _label_x(ax: Axes, x: str, ticks: list[float], names: list[str], width_in: float) -> None:
    span = max(ticks) + 1
    room = width_in / span / canvas.CHARACTER_IN
    if x == "batch":
        crowding = math.ceil((max(map(len, names)) + 1) / room)
        ax.set_xticks(ticks[::crowding], names[::crowding])
    elif all(len(a) + len(b) + 2 <= 2 * room for a, b in pairwise(["", *names])):
        ax.set_xticks(ticks, names)
    else:
        short = [canvas.wrapped(name, 22, most_lines=1) for name in names]
        ax.set_xticks(ticks, short, rotation=40, ha="right", rotation_mode="anchor")
    ax.set_xlim(-0.5, span - 0.5)
