"""Runs that were timed in different ways are never set against one another."""

from dataclasses import replace

import pytest
from support.records import make_runs, make_study

from trainmark.analysis.answer import answers
from trainmark.analysis.load import load_results
from trainmark.analysis.search import search_of
from trainmark.analysis.summary import summarise
from trainmark.records.record import Launch
from trainmark.report.figures.catalogue import drawings
from trainmark.report.tables.display import summary_table
from trainmark.tools.compare.comparison import compare
from trainmark.tools.history.series import as_folder, trace

OTHER_WAYS = pytest.mark.parametrize(
    ("way", "words"),
    [({"in_turns": True}, "in turns"), ({"least_s": 60.0}, "alone, with timed_seconds")],
)


def timed(step_ms, way=None, **changes):
    runs = make_runs([step_ms, 1.001 * step_ms, 0.999 * step_ms], **changes)
    return [replace(r, timing=replace(r.timing, **{"in_turns": False} | (way or {}))) for r in runs]


@OTHER_WAYS
def test_a_report_has_no_ratio_between_them_and_says_why(tmp_path, way, words):
    records = timed(20) + timed(10, device="gpu") + timed(5, way, device="multigpu")
    summary = summarise(load_results(make_study(tmp_path, records, baseline={"device": "cpu"})))
    _, alike, unlike = summary.rows
    assert alike.verdict == "faster"
    assert (unlike.speedup, unlike.scaling, unlike.verdict) == (None, None, None)
    why = f"It was timed {words}, and its baseline alone."
    assert unlike.speedup_notes == [why] == [caution.finding for caution in unlike.cautions]
    assert "timed differently" in [field.text for field in summary_table(summary).lines[2]]
    assert len(list(drawings(summary, "speedup"))) == 1

    apart, first, second = answers(summary)[0].paragraphs
    assert "timed in different ways" in apart
    assert (first.startswith("Timed alone: "), "multigpu" in first) == (True, False)
    assert (second.startswith(f"Timed {words}: "), "\u00d7" in second) == (True, False)


def test_a_training_that_outlasts_timed_seconds_is_compared_with_one_that_had_none(tmp_path):
    records = timed(20) + timed(10, {"least_s": 1.0}, device="gpu")
    summary = summarise(load_results(make_study(tmp_path, records, baseline={"device": "cpu"})))
    assert summary.rows[1].verdict == "faster"


@OTHER_WAYS
def test_a_search_is_not_won_by_the_way_of_timing(tmp_path, way, words):
    records = timed(20) + timed(10, device="gpu") + timed(5, way, device="multigpu")
    results = load_results(make_study(tmp_path, records, search="throughput", resolution=0.02))
    search = search_of(results.cells, results.manifest)
    assert search.winner.cell.device == "gpu"
    assert list(search.barred.values()) == [f"it was timed {words}, and the others alone"]


def test_a_fault_that_trainmark_has_mended_is_no_change_in_speed(tmp_path):
    costly = make_runs([12, 12.01, 11.99], revision=0, launch=Launch(turns="shared"))
    old = load_results(make_study(tmp_path / "old", costly))
    new = load_results(make_study(tmp_path / "new", timed(10, {"in_turns": True})))
    (cell,) = compare(old, new, 5).cells
    assert (cell.verdict, cell.ratio) == ("inconclusive", None)
    assert cell.reason.startswith("Measure OLD again. An earlier trainmark")
    assert trace([as_folder("old", old), as_folder("new", new)], 3).exit_status == 3


@OTHER_WAYS
@pytest.mark.parametrize("step_ms", [5, 10, 20])
def test_two_folders_neither_pass_nor_fail(tmp_path, way, words, step_ms):
    old = load_results(make_study(tmp_path / "old", timed(10)))
    new = load_results(make_study(tmp_path / "new", timed(step_ms, way)))
    comparison = compare(old, new, 5)
    (cell,) = comparison.cells
    assert (comparison.exit_status, cell.ratio) == (3, None)
    assert cell.reason == f"In OLD it was timed alone. In NEW it was timed {words}."
    history = trace([as_folder("old", old), as_folder("new", new)], 3)
    assert (history.exit_status, [cell.trend for cell in history.cells]) == (3, [None, None])
