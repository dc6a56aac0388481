import re
from dataclasses import replace
from itertools import chain, combinations, product

import numpy as np
import pytest
from matplotlib.text import Text
from support.grids import grid_with_gaps, kernel_grid, small_grid
from support.records import make_entry, make_fingerprint, make_imported, make_record, make_study

from trainmark import load
from trainmark.analysis.load import load_results
from trainmark.analysis.summary import summarise
from trainmark.records.manifest import Layout
from trainmark.records.record import Machine
from trainmark.report.figures import catalogue
from trainmark.report.figures.canvas import (
    COLUMN_IN,
    LOOKS,
    PAGE_IN,
    Drawing,
    new_figure,
    paper_style,
)
from trainmark.report.figures.catalogue import drawings
from trainmark.report.figures.quantities import Quantity
from trainmark.report.outputs import render
from trainmark.spec.run import Shape


def draw(folder, only=None):
    """By name. Figures are drawn on demand, so `only` the first few is quick."""
    with paper_style():
        found = drawings(summarise(load_results(folder)))
        return {d.name: d.figure for _, d in zip(range(only or 99), found, strict=False)}


def texts(figure):
    """Those that are drawn. An axis keeps spare ticks that are not."""
    found = [*figure.texts, *(text for legend in figure.legends for text in legend.get_texts())]
    for ax in figure.axes:
        found += [ax.title, ax.xaxis.label, ax.yaxis.label, *ax.texts]
        found += [*ax.get_xticklabels(), *ax.get_yticklabels()]
    return [text for text in found if isinstance(text, Text) and text.get_text()]


def words(figure):
    return [text.get_text() for text in texts(figure)]


def series(ax):
    return [line for line in ax.lines if line.get_transform() == ax.transData]


def assert_legible(figures):
    for name, figure in figures.items():
        with paper_style():
            figure.draw_without_rendering()
            boxes = [(text.get_text(), text.get_window_extent()) for text in texts(figure)]
        assert figure.get_figwidth() in (COLUMN_IN, PAGE_IN)
        page = figure.bbox.padded(1)
        outside = [t for t, box in boxes if page.count_contains(box.corners()) < 4]
        overlaps = [
            (a, b) for (a, one), (b, other) in combinations(boxes, 2) if one.overlaps(other)
        ]
        assert (name, outside, overlaps) == (name, [], [])


@pytest.fixture(scope="module")
def gaps(tmp_path_factory):
    return draw(grid_with_gaps(tmp_path_factory.mktemp("gaps")))


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return draw(kernel_grid(tmp_path_factory.mktemp("kernels"), rehearsal=True))


def test_only_the_figures_that_the_data_supports_are_drawn(gaps, kernels, tmp_path):
    both = {"throughput", "speedup", "step-time", "compile-time", "memory"}
    by_epoch = {"epoch-time", "accuracy", "learning-curves", "learning-curves-time", "loss-curves"}
    assert set(gaps) == both | by_epoch | {"scaling", "time-to-target"}
    assert set(kernels) == both | {"kernels", "loss-by-step"}
    assert set(draw(make_study(tmp_path, [make_imported([9.0, 1.0])]))) == by_epoch


def test_no_text_overlaps_or_leaves_the_page(gaps, kernels):
    assert_legible(gaps)
    assert_legible(kernels)


def test_gaps_are_marked_and_never_drawn_as_values(gaps):
    figure = gaps["throughput"]
    assert {"out of memory", "failed", "invalid", "not measured yet"} <= set(words(figure))
    values = np.concatenate([line.get_ydata() for ax in figure.axes for line in series(ax)])
    assert (len(values), np.isnan(values).sum()) == (26, 4)
    assert np.nanmin(values) > 100
    assert "Out of memory: wrn-28-10, gpu, batch 512." in " ".join(
        " ".join(words(gaps["learning-curves"])).split()
    )


def test_a_colour_means_the_same_in_every_figure(gaps):
    meanings = {
        (text.get_text(), handle.get_color())
        for figure in gaps.values()
        for legend in figure.legends
        for text, handle in zip(legend.get_texts(), legend.legend_handles, strict=True)
        if text.get_text().endswith("pu")
    }
    assert meanings == {
        (name, LOOKS[n].colour) for n, name in enumerate(["gpu", "multigpu", "tpu"])
    }


def test_a_wide_range_gets_a_log_axis(gaps, kernels):
    assert kernels["step-time"].axes[0].get_xscale() == "log"
    assert gaps["throughput"].axes[0].get_yscale() == "linear"


def test_the_kernel_that_ran_stands_beside_its_step_time(kernels):
    shown = words(kernels["kernels"])
    assert sum(text.endswith("(ran block)") for text in shown) == 3
    assert shown.count("unsupported") == 3


def test_hardware_that_was_skipped_everywhere_is_in_no_figure(kernels):
    assert not re.search("skipped|gpu", " ".join(chain(*map(words, kernels.values()))), re.I)
    assert all("cpu" in " ".join(words(figure)) for figure in kernels.values())


def test_a_device_that_ran_some_cells_keeps_the_marks_of_those_it_skipped(tmp_path):
    records = [make_record(device="gpu", batch=32), make_record(), make_record(batch=64)]
    skipped = make_entry("skipped", "Too old.", device="gpu", batch=64)
    assert "skipped" in words(draw(make_study(tmp_path, records, [skipped]), only=1)["throughput"])


def test_a_kind_of_device_has_one_colour_in_every_study(tmp_path):
    def colour_of_gpu(*devices):
        records = [make_record(device=d, batch=batch) for d in devices for batch in (32, 64)]
        [legend] = draw(make_study(tmp_path / devices[0], records), only=1)["throughput"].legends
        return legend.legend_handles[devices.index("gpu")].get_color()

    assert colour_of_gpu("cpu", "gpu") == colour_of_gpu("gpu", "tpu")


@pytest.mark.parametrize("accuracy", [0.0, 1.0])
def test_an_axis_of_accuracy_stays_between_0_and_1(tmp_path, accuracy):
    history = replace(make_record().history, val_accuracy=[accuracy] * 3)
    folder = make_study(tmp_path, [make_record(batch=b, history=history) for b in (32, 64)])
    for name in "accuracy", "learning-curves":
        low, high = load(folder.root).figure(name).axes[0].get_ylim()
        assert 0 <= low <= accuracy <= high <= 1


def test_a_rehearsals_stand_in_for_a_tpu_lacks_no_baseline(tmp_path):
    def stand_in(device, kind, replicas, **axes):
        record = make_record(device=device, **axes)
        shape = Shape("cpu", replicas, stands_in_for=kind)
        return replace(record, spec=replace(record.spec, shape=shape), machine=Machine("CPU"))

    records = [stand_in("gpu", "gpu", 1), stand_in("multigpu", "gpu", 2)]
    folder = make_study(tmp_path, [*records, stand_in("tpu", "tpu", 2, jit=True)], rehearsal=True)
    assert "no baseline" not in words(load(folder.root).figure("scaling"))


def test_a_panel_that_would_hold_only_baselines_is_not_drawn(tmp_path):
    records = [
        make_record(device=device, batch=batch, jit=jit)
        for device, batch, jit in product(("cpu", "gpu"), (32, 64), (False, True))
    ]
    figure = load(make_study(tmp_path, records, baseline={"jit": False}).root).figure("speedup")
    assert [ax.get_title() for ax in figure.axes] == ["JIT on"]
    assert figure.get_figwidth() == COLUMN_IN


def test_a_dotted_axis_can_take_the_colour_and_be_the_baseline(tmp_path):
    def with_width(record, width):
        cell = record.spec.cell.moved({"args.width": width})
        return replace(record, spec=replace(record.spec, cell=cell))

    records = [with_width(make_record(batch=b), w) for b, w in product((32, 64), (8, 16))]
    folder = make_study(tmp_path, records, baseline={"args.width": 8})
    shown = " ".join(words(load(folder.root).figure("speedup"))).replace("\n", " ")
    assert shown.startswith("width 8 width 16")
    assert "Speed-up over width 8" in shown


def test_every_figure_of_a_rehearsal_says_so_and_no_other_does(gaps, kernels):
    assert all("rehearsal" in " ".join(words(figure)) for figure in kernels.values())
    assert not any("rehearsal" in " ".join(words(figure)) for figure in gaps.values())


def test_a_study_chooses_its_axes_and_its_labels(tmp_path):
    labels = {"device": "Machine", "cpu": "Two cores of a rather old laptop", "32": "_small"}
    folder = small_grid(tmp_path, layout=Layout(x="device", colour="batch"), labels=labels)
    figures = draw(folder, only=1)
    assert {"Machine", "_small", "batch 256", "cpu-x2"} <= set(words(figures["throughput"]))
    assert_legible(figures)


def test_a_cell_that_disagrees_in_the_audit_is_marked(tmp_path):
    records = [make_record(batch=batch) for batch in (32, 64)]
    records.append(make_record(jit=True, fingerprint=make_fingerprint(2)))
    figures = draw(make_study(tmp_path, records, baseline={"jit": False}), only=2)
    assert [words(figures[name]).count("!") for name in ("throughput", "speedup")] == [1, 1]


def test_a_grid_too_large_to_draw_says_so(tmp_path):
    records = [
        replace(make_record(network=f"net{n}", batch=batch, epochs=1), fingerprint=None)
        for n, batch in product(range(101), (32, 64))
    ]
    figures = draw(make_study(tmp_path, records), only=2)
    assert list(figures) == ["throughput", "step-time"]
    assert len(figures["throughput"].axes) == 6
    assert any("too large to draw whole" in text for text in words(figures["throughput"]))


def test_a_new_figure_needs_only_a_line_in_the_registry(tmp_path, monkeypatch):
    def draw_mine(quantity, summary, plan):
        figure = new_figure(COLUMN_IN, 2)
        figure.add_subplot().plot([quantity.value(row).value for row in summary.rows])
        yield Drawing(quantity.name, quantity.caption, figure)

    mine = Quantity("mine", "Time (s)", "A caption of mine.", lambda row: row.compile_s)
    monkeypatch.setattr(catalogue, "FIGURES", [(draw_mine, mine)])
    folder = make_study(tmp_path, [make_record()])
    render(folder)
    assert sorted(path.name for path in folder.figures.iterdir()) == ["mine.pdf", "mine.png"]
    assert "A caption of mine." in folder.report.read_text()
