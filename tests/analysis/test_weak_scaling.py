"""The same batch on each replica, so that the global batch grows with the devices."""

from dataclasses import replace

import pytest
from support.records import make_record, make_study

from trainmark.analysis.load import load_results
from trainmark.analysis.summary import summarise
from trainmark.report.figures.catalogue import drawings

STEP_MS = {("gpu", 16): 10, ("gpu", 32): 18, ("multigpu", 16): 12.5, ("multigpu", 32): 20}


@pytest.fixture
def summary(tmp_path):
    records = []
    for (device, each), step_ms in STEP_MS.items():
        record = make_record(step_ms, device=device, batch=each * (1 + (device == "multigpu")))
        spec = replace(record.spec, cell=record.spec.cell.moved({"replica_batch": each}))
        records.append(replace(record, spec=spec))
    return summarise(load_results(make_study(tmp_path, records, baseline={"device": "gpu"})))


def test_a_cell_is_compared_with_one_replica_that_has_the_same_batch_of_its_own(summary):
    several = {row.of.cell.replica_batch: row for row in summary.rows if row.of.replicas == 2}
    for each, efficiency in {16: 10 / 12.5, 32: 18 / 20}.items():
        assert several[each].scaling.ratio.value == pytest.approx(efficiency)
        assert several[each].speedup.ratio.value == pytest.approx(2 * efficiency)


def test_weak_scaling_has_a_figure_of_its_own(summary):
    [drawing] = drawings(summary, only="weak-scaling")
    [panel] = drawing.figure.axes
    drawn = [list(line.get_ydata()) for line in panel.lines if line.get_linestyle() != "--"]
    assert drawn == [pytest.approx([1, 0.8]), pytest.approx([1, 0.9])]
    assert not list(drawings(summary, only="scaling"))
