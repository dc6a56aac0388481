"""Learning curves: the mean of a cell's runs, in a band over their range."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from trainmark.analysis.run import bounded
from trainmark.analysis.summary import Row
from trainmark.records.record import Record
from trainmark.report.figures import canvas
from trainmark.report.figures.arrangement import Arrangement, group
from trainmark.report.figures.canvas import needs_log, scale_between

Column = Callable[[Record], Iterable[float | None]]
Array = NDArray[np.float64]
_MOST_POINTS = 400
_MOST_IN_A_COLUMN = 6
_BANDS = "Lines are means over the runs, as far as all of them went; bands span their range."


@dataclass(frozen=True)
class Line:
    x: Array
    mean: Array
    low: Array
    high: Array


@dataclass(frozen=True)
class Curves:
    name: str
    x_label: str
    y_label: str
    caption: str
    x: Column
    y: Column
    x_may_be_log: bool = False
    y_may_be_log: bool = False
    is_share: bool = False  # y cannot pass 1

    def supports(self, row: Row) -> bool:
        """One point makes no curve."""
        if row.of.status != "ok":
            return False
        record = row.of.counted[0].record
        pairs = zip(map(bounded, self.x(record)), map(bounded, self.y(record)), strict=False)
        return len(list(islice((pair for pair in pairs if None not in pair), 2))) > 1

    def line(self, row: Row) -> Line:
        records = [run.record for run in row.of.counted]
        columns = [[list(column(record)) for record in records] for column in (self.x, self.y)]
        length = min(map(len, columns[1]))
        kept = np.linspace(0, length - 1, min(length, _MOST_POINTS)).round().astype(int).tolist()
        xs, ys = (
            np.array([[bounded(run[n]) for n in kept] for run in runs], float) for runs in columns
        )
        whole = ~(np.isnan(xs) | np.isnan(ys)).any(axis=0)
        xs, ys = xs[:, whole], ys[:, whole]
        return Line(xs.mean(axis=0), ys.mean(axis=0), ys.min(axis=0), ys.max(axis=0))


def _epochs(record: Record) -> Iterator[float]:
    """A last epoch that was cut short counts for its share."""
    whole = record.spec.steps_per_epoch
    shares = (n / whole if n and 0 < n < whole else 1.0 for n in record.history.steps)
    return accumulate(shares)


def _elapsed_s(record: Record) -> Iterator[float]:
    """Unknown from the first epoch that has no time."""
    return accumulate(np.nan if seconds is None else seconds for seconds in record.history.epoch_s)


ACCURACY_BY_EPOCH = Curves(
    "learning-curves",
    "Epoch",
    "Test accuracy",
    f"Test accuracy after each epoch. {_BANDS}",
    _epochs,
    lambda record: record.history.val_accuracy,
    is_share=True,
)
ACCURACY_BY_TIME = Curves(
    "learning-curves-time",
    "Training time (s)",
    "Test accuracy",
    f"Test accuracy against the time spent training. {_BANDS}",
    _elapsed_s,
    lambda record: record.history.val_accuracy,
    x_may_be_log=True,
    is_share=True,
)
LOSS_BY_EPOCH = Curves(
    "loss-curves",
    "Epoch",
    "Training loss",
    f"Mean training loss in each epoch. {_BANDS}",
    _epochs,
    lambda record: record.history.loss,
    y_may_be_log=True,
)
LOSS_BY_STEP = Curves(
    "loss-by-step",
    "Step",
    "Training loss",
    "Training loss by step. Cells that compute the same thing coincide, unless they draw different "
    f"dropout masks. {_BANDS}",
    lambda record: record.curve.step,
    lambda record: record.curve.loss,
    y_may_be_log=True,
)


def draw_curves(
    panels: Sequence[list[Row]],
    curves: Curves,
    plan: Arrangement,
    notes: list[str],
    target: float | None,
) -> Figure:
    rows = [row for panel in panels for row in panel]
    titles = [plan.labels.phrase(panel[0].of, plan.others) for panel in panels]
    columns = canvas.columns_for(len(panels), len(group(rows, plan.others[-1:])), most=5)
    # As they share their y axis, two panels fit side by side in one column.
    narrow = columns <= 2 and len(panels) <= _MOST_IN_A_COLUMN
    figure, axes = canvas.new_panels(titles, columns, curves.x_label, curves.y_label, narrow)
    crowded = figure.get_figwidth() / columns < 2
    lines = {row: line for row in rows if (line := curves.line(row)).x.size}
    targets = [target] if target is not None and bounded(target) is not None else []
    heights = [float(y) for line in lines.values() for y in (line.low.min(), line.high.max())]
    heights = [*heights, *targets] or [0.0]
    y_scale = scale_between(min(heights), max(heights), curves.y_may_be_log and needs_log(heights))
    y_scale = y_scale.up_to_one() if curves.is_share else y_scale
    x_log = curves.x_may_be_log and any(
        needs_log(lines[row].x[-1] for row in panel if row in lines) for panel in panels
    )
    for n, (ax, panel) in enumerate(zip(axes, panels, strict=True)):
        drawn = [(plan.look(row), lines[row]) for row in panel if row in lines]
        for order, (look, line) in enumerate(drawn):
            _draw_line(ax, line, look, order / len(drawn))
        ends = [float(x) for _, line in drawn for x in (line.x.min(), line.x.max())] or [0.0]
        x_scale = scale_between(min(ends), max(ends), x_log and min(ends) > 0, curves.x_may_be_log)
        x_scale.apply(ax, "x", most_ticks=4 if crowded else 7)
        if not curves.x_may_be_log and max(ends) >= 2:
            ax.set_xticks(whole := [tick for tick in ax.get_xticks() if tick % 1 == 0])
            ax.set_xticklabels(f"{tick:,.0f}" for tick in whole)
        y_scale.apply(ax, "y", most_ticks=7)
        ax.tick_params(labelleft=n % columns == 0)
        for height in targets:
            ax.axhline(height, color=canvas.GREY, linewidth=0.6, linestyle="--")
    keys = [canvas.key(name, look, (0, look.dashes)) for look, name in plan.legend(rows).items()]
    return canvas.finish(figure, keys, notes + ["The dashed line is the target."] * len(targets))


def _draw_line(ax: Axes, line: Line, look: canvas.Look, phase: float) -> None:
    """Markers are staggered or shrunk by `phase`, so that lines which coincide can all be seen."""
    every = max(len(line.x) // 4, 1)
    ax.fill_between(line.x, line.low, line.high, color=look.colour, alpha=0.2, linewidth=0)
    ax.plot(
        line.x,
        line.mean,
        clip_on=False,
        linestyle=(0, look.dashes),
        markevery=(int(phase * every), every),
        markersize=4.5 - 3 * phase if every == 1 else 3,
        **canvas.marker_style(look),
    )
