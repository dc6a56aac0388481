"""Finished runs that do not settle their cell, though their hash is unchanged."""

from dataclasses import replace

import pytest
from support.made_up_runs import MadeUpRuns
from support.records import make_record, make_study

from trainmark.analysis.load import load_results
from trainmark.records.record import Evidence, Launch, Timing
from trainmark.records.timing_method import timed_alike, timed_as
from trainmark.study.load import load_config
from trainmark.workflow.planning import make_plan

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


PLAIN = "import keras\n\ndef build(input_shape, classes):\n    return keras.Sequential()\n"
MODULE = "import torch\n\ndef build(input_shape, classes):\n    return torch.nn.Linear(1, 1)\n"
SECOND = {"evidence": Evidence(transport="none"), "launch": Launch(runtime="host")}
FIRST = {"evidence": Evidence()}
TURNS = SECOND | {"launch": Launch(turns="round"), "timing": Timing(window_steps=[1], window_s=[1])}


@pytest.mark.parametrize(
    ("axes", "source", "stored", "fault"),
    [
        ({}, None, SECOND, None),
        ({}, None, FIRST, None),
        ({}, None, TURNS, "taking turns"),
        ({"framework": "torch"}, None, TURNS, None),
        ({"framework": "torch"}, None, SECOND, None),
        ({"framework": "torch"}, None, FIRST, "through Keras"),
        ({"framework": "torch", "jit": True}, None, SECOND, "compiled step"),
        ({}, PLAIN, FIRST, None),
        ({}, PLAIN + "# Embedding", SECOND, None),
        ({}, PLAIN + "# Embedding", FIRST, "than Keras would"),
        ({}, PLAIN + "    model.compile(loss='mae')", SECOND, "than Keras would"),
        ({}, "import keras_hub\n" + PLAIN, SECOND, "than Keras would"),
        ({}, MODULE, SECOND, "than its author would"),
    ],
)
def test_only_the_runs_that_a_release_may_have_got_wrong_are_measured_again(
    study, tmp_path, axes, source, stored, fault
):
    if source:
        (tmp_path / "model.py").write_text(source)
        axes = axes | {"network": "own"}
    networks = {"own": {"source": "model.py:build"}} if source else {}
    study(axes, repeats=2, networks=networks, interleave=stored is TURNS)
    MadeUpRuns(changes=lambda spec: stored | {"revision": 0}).invoke()
    (cell,) = make_plan(load_config()).studies[0].cells
    assert cell.action == ("run" if fault else "done")
    assert (fault or "stored") in cell.reason

    runs = MadeUpRuns()
    summary = runs.invoke()
    assert len(runs.made) == (2 if fault else 0)
    assert len(summary.results.stored) == 2 + len(runs.made)
    assert {run.record.revision for run in summary.rows[0].of.runs} == {int(bool(fault))}
