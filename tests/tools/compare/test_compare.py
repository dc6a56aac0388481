import json
import random
import shutil
from dataclasses import replace

import pytest
from support.records import (
    add_records,
    make_entry,
    make_fingerprint,
    make_imported,
    make_record,
    make_runs,
    make_study,
    make_untimed,
)
from typer.testing import CliRunner

from trainmark.analysis.load import CellRuns, Results
from trainmark.analysis.run import measure
from trainmark.cli import app
from trainmark.paths import StudyFolder
from trainmark.records.manifest import Manifest
from trainmark.spec.run import NetworkSpec
from trainmark.tools.compare.comparison import compare

QUIET = [10.0, 10.05, 9.95]


def scaled(factor, **changes):
    return make_runs([factor * ms for ms in QUIET], **changes)


def study(*factors):
    return [run for n, factor in enumerate(factors) for run in scaled(factor, batch=32 << n)]


def command(root, *options, old="old", new="new"):
    return CliRunner().invoke(app, ["compare", str(root / old), str(root / new), *options])


@pytest.fixture
def compared(tmp_path):
    def run(old, new, *options, unrun=()):
        make_study(tmp_path / "old", old)
        make_study(tmp_path / "new", new, unrun)
        result = command(tmp_path, "--json", *options)
        answer = json.loads(result.stdout)
        assert answer["exit_status"] == result.exit_code
        return answer | {"text": command(tmp_path, *options).stdout}

    return run


def verdicts(answer):
    return answer["exit_status"], [cell["verdict"] for cell in answer["cells"]]


def test_a_tenth_slower_at_low_noise_is_a_regression(compared):
    answer = compared(study(1, 1, 1), study(1, 1.1, 0.5))
    assert verdicts(answer) == (1, ["pass", "regression", "faster"])
    cell = answer["cells"][1]
    # Welch's interval by hand: t(4) = 2.776, and each side's logarithms deviate by 0.005.
    assert [cell["ratio_low"], cell["ratio"], cell["ratio_high"]] == pytest.approx(
        [1.0876, 1.1, 1.1125], abs=1e-4
    )
    assert (cell["batch"], cell["old"]["runs"], answer["common_shift"]) == (64, 3, None)
    assert "1.100 [1.087, 1.113]  regression" in answer["text"]


def test_an_unchanged_study_passes(compared):
    answer = compared(study(1, 1), study(1.004, 0.998))
    assert verdicts(answer) == (0, ["pass", "pass"])
    assert "No regression" in answer["text"]


def test_the_threshold_says_what_counts(compared):
    assert verdicts(compared(study(1), study(1.1), "--threshold", "20")) == (0, ["pass"])


@pytest.mark.parametrize("new", [[8, 10, 13], [10], [30]], ids=["noisy", "one run", "one slow run"])
def test_noise_or_too_little_data_is_never_a_pass(compared, new):
    answer = compared(study(1, 1), make_runs(new) + scaled(1, batch=64))
    assert verdicts(answer) == (3, ["inconclusive", "pass"])
    assert "Too noisy to tell for 1 of 2" in answer["text"]


def test_nothing_to_compare_is_never_a_pass(compared):
    assert verdicts(compared([make_untimed("failed")], study(1))) == (3, ["new"])


def test_a_cell_that_is_missing_or_no_longer_ok_is_lost(compared):
    new = [*scaled(1), make_untimed("oom", "No room.", batch=64), *scaled(1, batch=7)]
    skipped = [make_entry("skipped", "No GPU.", batch=128), make_entry("skipped", device="tpu")]
    answer = compared(study(1, 1, 1, 1), new, unrun=skipped)
    assert verdicts(answer) == (1, ["pass", "lost", "lost", "lost", "new"])
    for reason in ("out of memory. No room.", "skipped. No GPU.", "b256: It is not in NEW."):
        assert reason in answer["text"]


@pytest.mark.parametrize("factor", [0.5, 1, 2])
def test_a_cell_whose_gradients_changed_fails_however_fast_it_is(compared, factor):
    wrong = scaled(factor, fingerprint=make_fingerprint(2), batch=64)
    answer = compared(study(1, 1), scaled(1, fingerprint=make_fingerprint(1.001)) + wrong)
    assert verdicts(answer) == (1, ["pass", "differs"])
    assert [cell["audit"] for cell in answer["cells"]] == ["agrees", "disagrees"]
    assert "It differs from OLD in its gradients: relative error 1," in answer["text"]


def test_edited_code_is_held_to_the_old_fingerprint_in_any_repeat(compared):
    *right, last = scaled(0.5)
    edited = replace(last.spec, network=replace(last.spec.network, digest="edited"))
    new = [replace(run, spec=replace(edited, repeat=run.spec.repeat)) for run in right]
    new.append(replace(last, spec=edited, fingerprint=make_fingerprint(loss=3.0)))
    assert verdicts(compared(study(1), new)) == (1, ["differs"])


@pytest.mark.parametrize("mark", [None, make_fingerprint(2, batch="other samples")])
def test_fingerprints_that_cannot_be_compared_are_said_to_be_so(compared, mark):
    answer = compared(study(1), scaled(0.5, fingerprint=mark))
    assert (verdicts(answer), answer["cells"][0]["audit"]) == ((0, ["faster"]), "unknown")
    assert "Whether it computes the same is unknown." in answer["text"]


def test_what_changed_is_listed(compared):
    before = make_record(epochs=4)
    machine = replace(before.machine, hardware="Other CPU", software={"keras": "4.0"})
    evidence = replace(before.evidence, rnn_kernel="generic")
    answer = compared(study(1), scaled(2, epochs=4, machine=machine, evidence=evidence))
    assert answer["cells"][0]["changes"] == [
        "software, keras: 3.16.0 -> 4.0",
        "hardware, model: Test CPU -> Other CPU",
        "settings, epochs: 3 -> 4",
        "evidence, rnn_kernel: none -> generic",
    ]
    assert "keras: 3.16.0 -> 4.0" in answer["text"]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ({}, {"lora": {}}, ["lora: none -> {}"]),
        ({"lora": {"r": 8}}, {"lora": {"r": 16}}, ["lora: {'r': 8} -> {'r': 16}"]),
        ({"lora": {"r": 8, "bias": "all"}}, {"lora": {"bias": "all", "r": 8}}, []),
        ({}, {"pretrained": True}, ["pretrained: false -> true"]),
        ({"task": "masked-lm"}, {"task": "causal-lm"}, ["task: masked-lm -> causal-lm"]),
    ],
)
def test_a_change_to_the_networks_definition_is_listed(compared, old, new, said):
    def runs(factor, definition):
        network = NetworkSpec(library="transformers", **definition)
        return [replace(run, spec=replace(run.spec, network=network)) for run in scaled(factor)]

    [cell] = compared(runs(1, old), runs(2, new))["cells"]
    assert cell["changes"] == [f"settings, {each}" for each in said]


def test_cells_that_all_moved_together_are_pointed_out(compared):
    answer = compared(study(1, 1, 1), study(1.19, 1.2, 1.21))
    assert answer["common_shift"] == pytest.approx(1.2, abs=1e-3)
    assert "All cells moved together, taking about 20% longer" in answer["text"]


def test_copies_are_refused_until_they_are_measured_again(tmp_path):
    first = study(1)
    make_study(tmp_path / "old", first)
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    add_records(StudyFolder(tmp_path / "new"), [make_record(10, repeat=3)])
    for result in (command(tmp_path, new="old"), command(tmp_path)):
        assert result.exit_code == 2
        assert "the same records of mlp-cpu-b32" in result.stderr
    again = [replace(new, supersedes=[old.id]) for old, new in zip(first, study(1), strict=True)]
    add_records(StudyFolder(tmp_path / "new"), again)
    assert command(tmp_path).exit_code == 0


def test_imported_histories_are_compared_by_epoch_and_only_with_their_like(compared):
    shared = make_imported([9, 1], device="tpu")
    old, new = ([make_imported([99, factor * s]) for s in QUIET] for factor in (1, 2))
    answer = compared(
        [*old, shared, make_imported([9, 1], batch=64)], [*new, shared, *scaled(1, batch=64)]
    )
    assert verdicts(answer) == (1, ["regression", "inconclusive"])
    assert answer["cells"][0]["measure"] == "epoch_s"
    assert "mlp-tpu-b32 is left out" in answer["text"]


def test_a_wrong_folder_or_threshold_exits_with_2(tmp_path):
    make_study(tmp_path / "old", study(1))
    make_study(tmp_path / "new", study(1), rehearsal=True)
    for cause, result in {
        "no study.json": command(tmp_path, new="absent"),
        "above 0": command(tmp_path, "--threshold", "nan"),
        "rehearsal": command(tmp_path),
    }.items():
        assert (result.exit_code, cause in result.stderr) == (2, True)


def test_many_noisy_cells_of_an_unchanged_study_rarely_raise_an_alarm():
    noise, run = random.Random(0), measure(make_record())
    spec = run.record.spec

    def side(name):
        named = replace(run, record=replace(run.record, id=name))
        rows = [
            CellRuns(
                replace(spec.cell, batch=batch),
                spec.key,
                spec.shape,
                "ok",
                runs=tuple(replace(named, step_ms=noise.lognormvariate(0, 0.3)) for _ in range(2)),
            )
            for batch in range(1, 41)
        ]
        return Results(Manifest(name=name), rows, [], [], [])

    # With no allowance for 40 cells, about one comparison in three would.
    alarms = sum(compare(side("old"), side("new"), 0.1).exit_status == 1 for _ in range(40))
    assert alarms <= 3


def test_rows_of_one_cell_are_matched_by_hardware_and_the_rest_in_order():
    def side(*models):
        rows = []
        for model in models:
            runs = tuple(map(measure, scaled(1)))
            spec = runs[0].record.spec
            rows.append(CellRuns(spec.cell, spec.key, spec.shape, "ok", "", model, runs))
        return Results(Manifest(name="study"), rows, [], [], [])

    cells = compare(side("a", "b", "c", "d"), side("e", "c", "b"), 5).cells
    pairs = [(cell.old.hardware, cell.new and cell.new.hardware) for cell in cells]
    assert pairs == [("b", "b"), ("c", "c"), ("a", "e"), ("d", None)]
