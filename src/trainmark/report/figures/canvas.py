"""What all figures share: sizes for a paper's columns, fonts, colours, scales and legends."""

import io
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator

from trainmark.paths import ASSETS
from trainmark.stats.intervals import Estimate

COLUMN_IN, PAGE_IN = 3.4, 7.0
FONT_PT, SMALL_PT = 8.0, 7.0
CHARACTER_IN = 0.062  # a generous mean for the small font
LINE_IN = 0.125
DPI, SCREEN_DPI = 200, 140
_MOST_STACKED = 3
GREY, PALE = "#555555", "#eeeeee"
_LOG_FROM_RATIO = 15
# An interval from two runs can span decades. Showing all of it would flatten the values.
_WHISKER_REACH = 2
_MARGIN = 0.06
# Of an accuracy. A tighter scale would make a few test samples look like a difference.
_LEAST_SPAN = 0.04
_PERCENT_FROM = 1.1


@dataclass(frozen=True)
class Drawing:
    name: str
    caption: str
    figure: Figure


class Look(NamedTuple):
    colour: str
    marker: str
    dashes: tuple[float, ...] = ()  # for curves, which often coincide


# Markers differ too, for print in grey. The colours are seaborn's for the colour-blind.
LOOKS = [
    Look("#0173b2", "o"),
    Look("#de8f05", "s", (4, 2)),
    Look("#029e73", "^", (1, 1.5)),
    Look("#cc78bc", "D", (5, 2, 1, 2)),
    Look("#d55e00", "v", (2, 3)),
    Look("#56b4e9", "P", (7, 3)),
    Look("#ca9161", "X", (3, 1, 1, 1, 1, 1)),
    Look("#949494", "p", (1, 3)),
]
NEUTRAL = Look("#333333", "o")

_SETTINGS = {
    # Both are shipped, so every machine draws alike. The first is small, and quick to embed.
    "font.family": ["DejaVu Sans Latin", "DejaVu Sans"],
    **dict.fromkeys(("text.color", "xtick.color", "ytick.color"), ".15"),
    **dict.fromkeys(("axes.labelcolor", "axes.edgecolor"), ".15"),
    "axes.axisbelow": True,
    "lines.solid_capstyle": "round",
    "font.size": FONT_PT,
    "axes.labelsize": FONT_PT,
    "axes.titlesize": FONT_PT,
    "xtick.labelsize": SMALL_PT,
    "ytick.labelsize": SMALL_PT,
    "legend.fontsize": SMALL_PT,
    "axes.linewidth": 0.6,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.1,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # embedded TrueType: publishers refuse Type 3
    "text.parse_math": False,  # a label with dollar signs is still text
}


for _font in sorted(ASSETS.glob("resources/fonts/*.ttf")):
    fontManager.addfont(_font)


@contextmanager
def paper_style() -> Iterator[None]:
    """From matplotlib's defaults, so that a user's matplotlibrc changes nothing."""
    with matplotlib.style.context(["default", _SETTINGS]):
        yield


class PaperFigure(Figure):
    """It keeps its style wherever it is saved, and shows in a notebook without pyplot."""

    def savefig(self, *args: Any, **options: Any) -> None:
        with paper_style():
            super().savefig(*args, **options)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return encode(self, "png"), {"width": round(self.get_figwidth() * SCREEN_DPI)}


def new_figure(width: float, height: float) -> Figure:
    figure = PaperFigure(figsize=(width, height), dpi=DPI)
    FigureCanvasAgg(figure)
    return figure


def new_panels(
    titles: Sequence[str], columns: int, x_label: str, y_label: str, narrow: bool = False
) -> tuple[Figure, list[Axes]]:
    lines = math.ceil(len(titles) / columns)
    width = COLUMN_IN if columns == 1 or narrow else PAGE_IN
    room = int((width / columns - 0.3) / CHARACTER_IN / 1.1)
    if max(map(len, titles)) > room and max(title.count(", ") for title in titles) == 1:
        parts = [title.split(", ") for title in titles]  # all alike, rather than only the long
        titles = ["\n".join(wrapped(part, room, most_lines=2) for part in two) for two in parts]
    else:
        titles = [wrapped(title, room) for title in titles]
    title_in = LINE_IN * max(title.count("\n") + 1 for title in titles)
    is_low = columns >= 4 or (width == COLUMN_IN and len(titles) > 1)
    figure = new_figure(width, lines * ((1.4 if is_low else 1.9) + title_in) + 0.2)
    grid = figure.add_gridspec(lines, columns)
    panels = [figure.add_subplot(grid[n]) for n in range(len(titles))]
    for n, (panel, title) in enumerate(zip(panels, titles, strict=True)):
        panel.set_title(title, y=1.0, pad=4)
        panel.grid(axis="y")
        if n + columns >= len(panels):
            panel.set_xlabel(wrapped(x_label, room + 4))
        if n % columns == 0:
            panel.set_ylabel(wrapped(y_label, 18 if is_low else 23))
    return figure, panels


def columns_for(panels: int, in_a_line: int, most: int) -> int:
    """A few panels stand in one column. Of more, `in_a_line` belong side by side, if they fit."""
    if panels <= _MOST_STACKED:
        return 1
    if 1 < in_a_line <= most and panels % in_a_line == 0 and panels / in_a_line <= 4:
        return in_a_line
    return math.ceil(panels / math.ceil(panels / most))


def wrapped(text: str, width: int, most_lines: int = 4) -> str:
    """Broken after commas where that is enough, so that "batch 32" stays on one line."""
    parts = text.split(", ")
    if max(map(len, parts)) < width:
        text = ", ".join(part.replace(" ", "\N{NO-BREAK SPACE}") for part in parts)
    lines = textwrap.wrap(
        text, width, max_lines=most_lines, placeholder="…", break_on_hyphens=False
    )
    return "\n".join(lines).replace("\N{NO-BREAK SPACE}", " ")


def key(label: str, look: Look, line: Any = "", hollow: bool = False) -> tuple[Line2D, str]:
    """An entry of the legend."""
    return Line2D([], [], linestyle=line, **marker_style(look, hollow)), label


def marker_style(look: Look, hollow: bool = False) -> dict[str, Any]:
    return {
        "color": look.colour,
        "marker": look.marker,
        "markerfacecolor": "none" if hollow else look.colour,
        "markeredgewidth": 0.9 if hollow else 0.5,
    }


def finish(figure: Figure, keys: Sequence[tuple[Line2D, str]], notes: Sequence[str]) -> Figure:
    """The legend goes above the panels and the notes below, each in room of its own."""
    width, height = figure.get_size_inches()
    above = below = 0.0
    if keys:
        names = [wrapped(label, 40) for _, label in keys]
        longest = max(len(line) for name in names for line in name.split("\n"))
        lines = math.ceil(len(keys) / max(int(width / (longest * CHARACTER_IN + 0.3)), 1))
        legend = figure.legend(
            [handle for handle, _ in keys],
            names,
            loc="upper center",
            ncols=math.ceil(len(keys) / lines),
            frameon=False,
            borderaxespad=0.1,
            handlelength=2.2,
            handletextpad=0.4,
            columnspacing=1.2,
        )
        above = legend.get_window_extent().height / DPI
    if notes:
        text = textwrap.fill(" ".join(notes), int(width / CHARACTER_IN * 1.05))
        footnote = figure.text(0.05 / width, 0.008, text, size=SMALL_PT, color=GREY, va="bottom")
        below = footnote.get_window_extent().height / DPI + 0.08
    total = height + above + below
    figure.set_size_inches(width, total)
    # Run once here, rather than again for each format that is saved.
    ConstrainedLayoutEngine(rect=(0, below / total, 1, height / total)).execute(figure)
    return figure


def encode(figure: Figure, suffix: str) -> bytes:
    """Without the date, which would make each rendering differ."""
    stream = io.BytesIO()
    figure.savefig(
        stream, format=suffix, metadata={"CreationDate": None} if suffix == "pdf" else {}
    )
    return stream.getvalue()


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    log: bool

    def at(self, share: float) -> float:
        """The value so far along the axis."""
        if self.log:
            return float(self.low * (self.high / self.low) ** share)
        return self.low + (self.high - self.low) * share

    def up_to_one(self) -> "Scale":
        """For a share. One that was stored as a percentage is left alone."""
        return replace(self, high=1.0) if self.low < 1 < self.high < _PERCENT_FROM else self

    def whisker(self, estimate: Estimate) -> tuple[float, float]:
        if estimate.low is None or estimate.high is None:
            return estimate.value, estimate.value
        return max(estimate.low, self.low), min(estimate.high, self.high)

    def cuts(self, estimate: Estimate) -> bool:
        return estimate.low is not None and self.whisker(estimate) != (estimate.low, estimate.high)

    def apply(self, panel: Axes, name: str, most_ticks: int = 6, spare: float = 0.0) -> None:
        """To the "x" or "y" axis, leaving a `spare` share of it free below the range."""
        if self.log:
            panel.set(**{f"{name}scale": "log"})
        axis = panel.xaxis if name == "x" else panel.yaxis
        ticks = self.ticks(most_ticks)
        axis.set_ticks(ticks, _tick_texts(ticks, self.log))
        axis.set_minor_locator(NullLocator())
        panel.set(**{f"{name}lim": (self.at(-spare / (1 - spare)), self.high)})
        panel.spines["bottom" if name == "x" else "left"].set_bounds(self.low, self.high)

    def ticks(self, most: int) -> list[float]:
        """The finest round ones that fit."""
        for candidates in self._ever_coarser_ticks(most):
            ticks = [float(tick) for tick in candidates if self.low <= tick <= self.high]
            if len(ticks) <= most:
                break
        return ticks[:: math.ceil(len(ticks) / most) or 1]

    def _ever_coarser_ticks(self, most: int) -> Iterator[Iterable[float]]:
        if not self.log or self.high / self.low < 3:
            for bins in range(most + 2, 1, -1):
                yield MaxNLocator(bins, steps=[1, 2, 5, 10]).tick_values(self.low, self.high)
            return
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        for steps in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
            yield [step * 10.0**power for power in powers for step in steps]


def needs_log(values: Iterable[float]) -> bool:
    ordered = sorted(values)
    return bool(ordered) and ordered[0] > 0 and ordered[-1] / ordered[0] > _LOG_FROM_RATIO


def scale_between(low: float, high: float, log: bool, from_zero: bool = False) -> Scale:
    if from_zero and not log:
        return Scale(0, high * (1 + _MARGIN) or 1, log)
    floor = 0.0 if low >= 0 else -math.inf
    if high - low <= 1e-3 * abs(high):
        low, high = (low / 1.2, high * 1.2) if log else (low - _step(low), high + _step(high))
    tight = Scale(low, high, log)
    return Scale(max(tight.at(-_MARGIN), floor), tight.at(1 + _MARGIN), log)


def scale_for(estimates: Sequence[Estimate], log: bool, from_zero: bool) -> Scale:
    values = [estimate.value for estimate in estimates]
    low = min(e.value if e.low is None else e.low for e in estimates)
    high = max(e.value if e.high is None else e.high for e in estimates)
    if log or from_zero:
        low, high = max(low, min(values) / _WHISKER_REACH), min(high, max(values) * _WHISKER_REACH)
    elif (lacking := _LEAST_SPAN - (high - low)) > 0:
        low = max(low - lacking / 2, 0) if low >= 0 else low - lacking / 2
        high = low + _LEAST_SPAN
    return scale_between(low, high, log, from_zero)


def _step(value: float) -> float:
    return abs(value) * 0.02 or 0.02


def _tick_texts(ticks: list[float], log: bool) -> list[str]:
    if not all(tick == 0 or 1e-4 <= abs(tick) < 1e7 for tick in ticks):
        return [f"{tick:.3g}" for tick in ticks]
    if log:
        return [f"{tick:,.8g}" for tick in ticks]
    decimals = max((len(f"{tick:.8f}".rstrip("0").partition(".")[2]) for tick in ticks), default=0)
    return [f"{tick + 0.0:,.{decimals}f}" for tick in ticks]
