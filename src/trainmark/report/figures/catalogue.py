"""Every kind of figure, and which of them a study's data supports."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from matplotlib.figure import Figure

from trainmark.analysis.answer import absent_hardware
from trainmark.analysis.findings import some_of
from trainmark.analysis.labels import status_words
from trainmark.analysis.run import observed
from trainmark.analysis.summary import Row, Summary
from trainmark.machine.limits import usable_cpus
from trainmark.machine.programs import die_with_parent
from trainmark.report.figures import curves, quantities
from trainmark.report.figures.along_axis import draw_along_axis
from trainmark.report.figures.arrangement import Arrangement, arrange, group
from trainmark.report.figures.canvas import Drawing, encode, paper_style
from trainmark.report.figures.curves import Curves, draw_curves
from trainmark.report.figures.listed import MOST_LINES, draw_listed, in_listed_order
from trainmark.report.figures.quantities import Quantity
from trainmark.report.page import Picture
from trainmark.spec.cell import axes_of

# A figure continues over a few pages. A large grid is read from its tables, and gets one page of
# a few panels, so the time to draw stays bounded.
_LIMITS, _LIMITS_OF_A_LARGE_GRID = (3, 15), (1, 6)  # pages, and panels on each
_LARGE_GRID = 200
_REHEARSAL = "A rehearsal: shrunken and run on the CPU."
_MOST_HELPERS = 4
Kind = tuple[Callable[..., Iterator[Drawing]], Quantity | Curves]  # how it is drawn, and what of
_draw: Callable[[list[Kind]], list[Picture]]  # in a helper


@contextmanager
def drawing_aside(summary: Summary, suffixes: Sequence[str]) -> Iterator[Iterator[Picture]]:
    """The pictures in order. Other processes draw them where they can, while this one goes on."""
    helpers = min(len(usable_cpus()), _MOST_HELPERS)
    # Forking spares them the imports and the reading, and is safe only without other threads.
    if helpers < 2 or sys.platform != "linux" or threading.active_count() > 1:
        yield iter(_pictures(summary, suffixes, FIGURES))
        return
    forking = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(helpers, forking, _help_with, (summary, suffixes)) as pool:
        yield chain.from_iterable(pool.map(_pictures_of_kind, range(len(FIGURES))))


def _help_with(summary: Summary, suffixes: Sequence[str]) -> None:
    global _draw
    die_with_parent(signal.SIGKILL)
    os.nice(10)  # in a large study the parent has the most to do
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _draw = partial(_pictures, summary, suffixes)


def _pictures_of_kind(number: int) -> list[Picture]:
    return _draw([FIGURES[number]])


def _pictures(summary: Summary, suffixes: Sequence[str], kinds: list[Kind]) -> list[Picture]:
    with paper_style():
        return [
            Picture(
                drawing.name,
                drawing.caption,
                float(drawing.figure.get_figwidth()),
                {suffix: encode(drawing.figure, suffix) for suffix in suffixes},
            )
            for drawing in _drawings(summary, kinds)
        ]


def drawings(summary: Summary, only: str | None = None) -> Iterator[Drawing]:
    """`only` saves the time to draw the figures that cannot have this name."""
    kinds = [kind for kind in FIGURES if only is None or only.startswith(kind[1].name)]
    return _drawings(summary, kinds)


def _drawings(summary: Summary, kinds: list[Kind]) -> Iterator[Drawing]:
    absent = {row for rows in absent_hardware(summary) for row in rows}
    summary = replace(summary, rows=[row for row in summary.rows if row not in absent])
    plan = arrange(summary)
    for draw, subject in kinds:
        yield from draw(_named(subject, summary.metric_words), summary, plan)


def _named(subject: Any, metric: str) -> Any:
    """A figure of accuracy shows whatever the networks' metric is."""
    texts = {name: getattr(subject, name, "") for name in ("label", "y_label", "caption")}
    named = replace(subject, **{n: t.replace("accuracy", metric) for n, t in texts.items() if t})
    return named if "accuracy" in metric else replace(named, is_share=False)


def possible_names() -> list[str]:
    pages = range(1, _LIMITS[0] + 1)
    return [_page_name(subject.name, page) for _, subject in FIGURES for page in pages]


def _by_grid(quantity: Quantity, summary: Summary, plan: Arrangement) -> Iterator[Drawing]:
    if plan.x is None:
        return _by_cell(quantity, summary, plan)
    panels = group(quantity.rows(summary.rows), [axis for axis in plan.others if axis != plan.x])
    panels = [panel for panel in panels if any(map(quantity.tells, panel))]
    draw = partial(draw_along_axis, quantity=quantity, plan=plan, x=plan.x)
    return _pages(quantity, summary, panels, draw)


def _by_cell(
    quantity: Quantity, summary: Summary, plan: Arrangement, **options: Any
) -> Iterator[Drawing]:
    rows = in_listed_order(quantity.rows(summary.rows), plan)
    draw = partial(draw_listed, quantity=quantity, plan=plan, **options)
    return _pages(quantity, summary, rows, draw, in_a_page=MOST_LINES)


def _speedups(quantity: Quantity, summary: Summary, plan: Arrangement) -> Iterator[Drawing]:
    if any(row.verdict not in (None, "baseline") for row in summary.rows):
        over = next(row.speedup.over for row in summary.rows if row.speedup)
        axes = [axis for axis in axes_of([over.cell]) if axis in summary.manifest.baseline]
        baseline = summary.labels.phrase(replace(over, variant=""), axes)
        label = f"Speed-up over {baseline}"
        yield from _by_grid(replace(quantity, label=label), summary, plan)


def _weak_scaling(quantity: Quantity, summary: Summary, _: Arrangement) -> Iterator[Drawing]:
    """Along the devices, from the fewest replicas to the most."""
    if any(row.scaling and row.of.cell.replica_batch for row in summary.rows):
        rows = sorted(summary.rows, key=lambda row: (row.of.shape.meant_kind, row.of.replicas or 0))
        layout = replace(summary.manifest.layout, x="device", colour=None, panel=None)
        summary = replace(summary, rows=rows)
        yield from _by_grid(quantity, summary, arrange(summary, layout))


def _kernels(quantity: Quantity, summary: Summary, plan: Arrangement) -> Iterator[Drawing]:
    def remark(row: Row) -> str:
        kernel = observed(row.of.counted, "ran_rnn_kernel")
        return {"": "", "none": "", "unknown": "(kernel unknown)"}.get(kernel, f"(ran {kernel})")

    if any(remark(row).startswith("(ran") for row in summary.rows):
        yield from _by_cell(quantity, summary, plan, remark=remark)


def _curves(subject: Curves, summary: Summary, plan: Arrangement) -> Iterator[Drawing]:
    panels = group(filter(subject.supports, summary.rows), plan.others)
    goal = summary.manifest.goal
    target = goal.metric if goal and subject.y_label.startswith("Test ") else None
    draw = partial(draw_curves, curves=subject, plan=plan, target=target)
    return _pages(subject, summary, panels, draw, _absences(summary))


def _absences(summary: Summary) -> list[str]:
    """A curve has no place to mark a gap, so a footnote names them."""
    absent = defaultdict(list)
    for rows in group(summary.rows, ["device"]):
        alike = len({row.of.status for row in rows}) == 1
        for of in (row.of for row in (rows[:1] if alike else rows) if row.of.status != "ok"):
            name = summary.labels.phrase(of, ["device"] if alike else summary.labels.varying)
            absent[status_words(of.status)].append(name)
    return [f"{why.capitalize()}: {some_of(names, 3, '; ')}." for why, names in absent.items()]


def _pages(
    subject: Quantity | Curves,
    summary: Summary,
    parts: Sequence[Any],
    draw: Callable[..., Figure],
    notes: Sequence[str] = (),
    in_a_page: int | None = None,
) -> Iterator[Drawing]:
    most, panels = _LIMITS if len(summary.rows) <= _LARGE_GRID else _LIMITS_OF_A_LARGE_GRID
    in_a_page = in_a_page or panels
    starts = range(0, len(parts), in_a_page)
    for page, start in enumerate(starts[:most], start=1):
        said = [_REHEARSAL] if summary.manifest.rehearsal else []
        if len(starts) > 1:
            said.append(f"Part {page} of {len(starts)}.")
        if page == most < len(starts):
            said.append("The grid is too large to draw whole: the tables hold the rest.")
        figure = draw(parts[start : start + in_a_page], notes=[*said, *notes])
        yield Drawing(_page_name(subject.name, page), " ".join([subject.caption, *said]), figure)


def _page_name(name: str, page: int) -> str:
    return name if page == 1 else f"{name}-{page}"


# The report shows them in this order.
FIGURES: list[Kind] = [
    (_by_grid, quantities.THROUGHPUT),
    (_by_grid, quantities.TOKENS),
    (_speedups, quantities.SPEEDUP),
    (_by_grid, quantities.STEP_TIME),
    (_kernels, quantities.KERNELS),
    (_by_grid, quantities.EPOCH_TIME),
    (_by_grid, quantities.SCALING),
    (_weak_scaling, quantities.WEAK_SCALING),
    (_by_grid, quantities.ACCURACY),
    (_by_grid, quantities.TIME_TO_TARGET),
    (_curves, curves.ACCURACY_BY_EPOCH),
    (_curves, curves.ACCURACY_BY_TIME),
    (_curves, curves.LOSS_BY_EPOCH),
    (_curves, curves.LOSS_BY_STEP),
    (partial(_by_cell, with_compile_time=True), quantities.COMPILE_TIME),
    (_by_grid, quantities.MEMORY),
    (_by_grid, quantities.ENERGY),
]
