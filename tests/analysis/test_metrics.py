"""A metric has its own name and direction."""

from dataclasses import replace

import pytest
from support.records import make_record, make_study
from support.tables import read_table

from trainmark.records.record import History
from trainmark.report.outputs import render, write_tables
from trainmark.spec.metrics import Target
from trainmark.spec.run import NetworkSpec


def scored(metric, values):
    record, blank = make_record(), [None] * len(values)
    history = History([10] * len(values), [2.0] * len(values), blank, blank, blank, blank, values)
    spec = replace(record.spec, network=NetworkSpec(metric=metric))
    return replace(record, spec=spec, history=history)


def row(tmp_path, metric, values, **manifest):
    folder = make_study(tmp_path, [scored(metric, values)], **manifest)
    write_tables(folder)
    return read_table(folder, "summary")[0]


@pytest.mark.parametrize("metric", ["mean_absolute_error", "mse", "wordErrorRate", "perplexity"])
def test_an_error_that_stays_above_its_target_has_not_reached_it(tmp_path, metric):
    found = row(tmp_path, metric, [1.53, 0.8, 0.54], target_accuracy=0.5)
    assert (found["reached_target"], found["time_to_target_s"]) == ("not reached", "")
    assert (found["accuracy"], found["metric"], found["metric_name"]) == ("", "0.54", metric)
    assert "0.5 or below" in found["warnings"]


@pytest.mark.parametrize(
    ("metric", "target", "seconds"),
    [
        ("mae", Target(0.8), "4"),
        ("misses", Target(0.6, "below"), "6"),
        ("mae", Target(0.8, "above"), "2"),
        ("top_k_accuracy", Target(0.8), "2"),
    ],
)
def test_a_target_is_reached_from_its_own_side(tmp_path, metric, target, seconds):
    assert row(tmp_path, metric, [1.53, 0.8, 0.54], target=target)["time_to_target_s"] == seconds


def test_no_page_or_table_calls_an_error_accuracy(tmp_path):
    folder = make_study(tmp_path, [scored("mean_absolute_error", [3.0, 2.0])], target=Target(2.5))
    render(folder)
    assert "Mean absolute error" in (folder.tables / "summary.md").read_text()
    page = folder.report.read_text()
    assert "2.5 test mean absolute error" in page
    assert "est accuracy" not in page
