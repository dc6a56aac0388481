"""A quantity with a line for each cell: its name, a dot with whiskers, and the number."""

from collections.abc import Callable, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trainmark.analysis.summary import Row
from trainmark.report.figures import canvas
from trainmark.report.figures.arrangement import Arrangement, group
from trainmark.report.figures.quantities import CUT, UNEQUAL, Quantity
from trainmark.stats.rounding import rounded_estimate

MOST_LINES = 40
_PITCH_IN = 0.16
_LEAST_PLOT_IN = 1.2
_LONGEST_NAME = 64


def draw_listed(
    rows: Sequence[Row],
    quantity: Quantity,
    plan: Arrangement,
    notes: list[str],
    remark: Callable[[Row], str] = lambda row: "",
    with_compile_time: bool = False,
) -> Figure:
    lines = _lines(rows, plan)
    texts = {row: _text(row, quantity, remark) for row in rows}
    measured = {row: value for row in rows if (value := quantity.value(row))}
    compiled = {row: row.compile_s for row in measured if with_compile_time and row.compile_s}
    texts |= {row: f"{rounded_estimate(time)[0]} + {texts[row]}" for row, time in compiled.items()}
    characters = max(len(name) for name, _ in lines) + max(map(len, texts.values()))
    narrow = characters * canvas.CHARACTER_IN + _LEAST_PLOT_IN < canvas.COLUMN_IN
    width = canvas.COLUMN_IN if narrow else canvas.PAGE_IN
    figure = canvas.new_figure(width, len(lines) * _PITCH_IN + 0.55)
    ax = figure.add_subplot()

    values = [*measured.values(), *compiled.values()]
    (scale,) = quantity.scales([values])
    plot_in = width - characters * canvas.CHARACTER_IN
    scale.apply(ax, "x", most_ticks=min(max(int(plot_in / 0.45), 3), 8))
    ax.set(
        ylim=(len(lines) - 0.4, -0.6),
        yticks=[],
        xlabel=canvas.wrapped(quantity.label, 28 if narrow else 60),
    )
    ax.grid(axis="x")
    ax.spines["left"].set_visible(False)
    if quantity.reference:
        ax.axvline(quantity.reference, color=canvas.GREY, linewidth=0.6, linestyle="--")

    for y, (name, row) in enumerate(lines):
        _write(ax, name, 0, y, weight="normal" if row else "bold")
        if row is None:
            continue
        ax.axhline(y, color=canvas.PALE, linewidth=0.5, zorder=0)
        _write(ax, texts[row], 1, y, grey=quantity.gap(row) is not None)
        look = plan.look(row)
        for value, hollow in (measured.get(row), False), (compiled.get(row), True):
            if value:
                ax.plot(scale.whisker(value), (y, y), color=look.colour, linewidth=0.8)
                ax.plot(value.value, y, clip_on=False, **canvas.marker_style(look, hollow))
    kinds = {"compilation": True, "training": False} if with_compile_time else {}
    keys = [canvas.key(name, canvas.NEUTRAL, hollow=hollow) for name, hollow in kinds.items()]
    unequal = any(map(quantity.unequal, measured))
    cut = any(map(scale.cuts, values))
    return canvas.finish(figure, keys, notes + [UNEQUAL] * unequal + [CUT] * cut)


def in_listed_order(rows: Sequence[Row], plan: Arrangement) -> list[Row]:
    axes = [*plan.others, *filter(None, [plan.colour])]
    return [row for alike in group(rows, axes) for row in alike]


def _lines(rows: Sequence[Row], plan: Arrangement) -> list[tuple[str, Row | None]]:
    """Headings have no row. Under one, a name holds only what tells its cells apart."""
    heading = plan.others[:1] if len(group(rows, plan.others[:1])) < len(rows) else []
    axes = [axis for axis in (*plan.others, plan.colour) if axis and axis not in heading]
    # A study of several devices must say which it shows, even if only one is left.
    alone = "device" in axes and plan.colour != "device" and len(group(rows, ["device"])) == 1
    lines: list[tuple[str, Row | None]] = []
    for section in group(rows, heading):
        if heading or alone:
            lines.append((plan.labels.phrase(section[0].of, heading + ["device"] * alone), None))
        telling = [
            axis
            for axis in axes
            if axis == plan.colour or len(group(section, [axis])) > 1 or len(section) == 1
        ]
        lines += [(plan.labels.phrase(row.of, telling or plan.labels.axes), row) for row in section]
    return [(_shortened(name), row) for name, row in lines]


def _shortened(name: str) -> str:
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"


def _text(row: Row, quantity: Quantity, remark: Callable[[Row], str]) -> str:
    value = quantity.value(row)
    text = quantity.gap(row) or ""
    if value:
        text = rounded_estimate(value)[0] + " !" * quantity.unequal(row)
    return _shortened(f"{text}  {remark(row)}".strip())


def _write(
    ax: Axes, text: str, side: int, y: int, weight: str = "normal", grey: bool = False
) -> None:
    """In the left margin (0) or the right one (1)."""
    ax.annotate(
        text,
        (side, y),
        (5 if side else -5, 0),
        xycoords=("axes fraction", "data"),
        textcoords="offset points",
        ha="left" if side else "right",
        va="center",
        size=canvas.SMALL_PT,
        weight=weight,
        style="italic" if grey else "normal",
        color=canvas.GREY if grey else "black",
    )
