"""Finished runs that do not settle their cell, though their hash is unchanged."""

from dataclasses import replace

import pytest
from support.made_up_runs import MadeUpRuns
from support.records import make_record, make_study

from trainmark.analysis.load import load_results
from trainmark.records.record import Launch, Timing
from trainmark.records.timing_method import timed_alike, timed_as

# The made-up training lasts 9 s.
CHANGES = [
    ({}, {"timed_seconds": 60}, True),
    ({"timed_seconds": 60}, {}, True),
    ({"timed_seconds": 60}, {"timed_seconds": 120}, True),
    ({}, {"interleave": True}, True),
    ({"interleave": True}, {}, True),
    ({}, {"timed_seconds": 2}, False),
    ({"timed_seconds": 2}, {}, False),
    ({"timed_seconds": 60, "interleave": True}, {"timed_seconds": 60, "interleave": True}, False),
]


@pytest.mark.parametrize(("first", "second", "again"), CHANGES)
def test_runs_that_were_timed_in_another_way_are_measured_again(study, first, second, again):
    runs = MadeUpRuns()
    study({"env.DUMMY": ["a"]}, repeats=2, **first)
    runs.invoke()
    study({"env.DUMMY": ["a", "b"]}, repeats=2, baseline={"env.DUMMY": "a"}, **second)
    summary = runs.invoke()
    assert len(runs.made) == (6 if again else 4)
    assert len(summary.results.stored) == len(runs.made)
    assert summary.rows[1].speedup.ratio.value == pytest.approx(1, abs=0.02)
    runs.invoke()
    assert len(runs.made) == (6 if again else 4)


def test_unlike_runs_of_one_cell_are_not_pooled(tmp_path):
    plain = make_record(10, 0)
    in_turns = make_record(20, 1, launch=Launch(turns="round"))
    longer = make_record(30, 2, timing=Timing(window_steps=[500] * 2, window_s=[15.0] * 2))
    crashed = replace(make_record(repeat=3), status="failed", timing=Timing())
    rows = load_results(make_study(tmp_path, [plain, in_turns, longer, crashed])).cells
    assert [(row.variant, len(row.runs)) for row in rows] == [
        ("timed alone", 2),
        ("timed in turns", 1),
        ("timed alone, with timed_seconds", 1),
    ]


def test_older_runs_with_further_steps_are_alike_wherever_their_last_window_ended():
    def extended(*window_s):
        return make_record(
            1, timing=Timing(window_steps=[900] * len(window_s), window_s=[*window_s])
        )

    assert timed_as(extended(1.0, 1.1)) == "alone, with timed_seconds"
    assert timed_alike(extended(1.0, 1.1), extended(1.0, 0.9, 0.4))
    assert not timed_alike(extended(1.0, 1.1), make_record(1))
