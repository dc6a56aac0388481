import json
import shutil
from dataclasses import replace

import pytest
from support.records import (
    add_records,
    make_entry,
    make_imported,
    make_record,
    make_runs,
    make_study,
    make_untimed,
)

from trainmark.analysis.load import load_results
from trainmark.paths import StudyFolder
from trainmark.records.record import Machine
from trainmark.spec.errors import UserError


def outline(folder):
    return [(of.name, of.status, len(of.counted)) for of in load_results(folder).cells]


def at_another_rate(record):
    optimizer = replace(record.spec.training.optimizer, learning_rate=0.5)
    training = replace(record.spec.training, optimizer=optimizer)
    return replace(record, spec=replace(record.spec, training=training))


def test_a_half_finished_study_shows_every_cell(tmp_path):
    unrun = [make_entry(batch=64), make_entry("skipped", "No GPU.", device="gpu")]
    assert outline(make_study(tmp_path, [make_record()], unrun)) == [
        ("mlp-cpu-b32", "ok", 1),
        ("mlp-cpu-b64", "pending", 0),
        ("mlp-gpu-b32", "skipped", 0),
    ]


def test_records_from_another_machine_fill_a_cell_that_was_skipped_here(tmp_path):
    folder = make_study(tmp_path, [], [make_entry("skipped", "No GPU.", device="gpu")])
    add_records(folder, make_runs([1, 2], device="gpu"))
    assert outline(folder) == [("mlp-gpu-b32", "ok", 2)]


def test_replaced_records_and_earlier_settings_are_left_out_and_counted(tmp_path):
    first = make_record(10)
    folder = make_study(tmp_path, [first, make_record(20, supersedes=[first.id])])
    add_records(folder, map(at_another_rate, make_runs([30, 30])))
    results = load_results(folder)
    assert [run.step_ms for of in results.cells for run in of.runs] == [pytest.approx(20)]
    assert [note[-2:] for note in results.notes] == ["1.", "2."]


def test_without_a_study_file_every_record_counts_and_settings_are_not_pooled(tmp_path):
    folder = StudyFolder(tmp_path / "archive")
    add_records(folder, [make_record(batch=128), make_record(), at_another_rate(make_record())])
    results = load_results(folder)
    assert results.manifest.name == "archive"
    assert [of.cell.batch for of in results.cells] == [32, 32, 128]
    assert len({of.name for of in results.cells}) == 3


def test_models_of_hardware_are_never_pooled(tmp_path):
    machines = [Machine("A100", "Xeon"), Machine("V100", "Xeon"), Machine("A100", "EPYC")]
    records = [make_record(device="gpu", machine=machine) for machine in machines]
    cells = load_results(make_study(tmp_path, records)).cells
    assert [of.hardware for of in cells] == ["A100 with EPYC", "A100 with Xeon", "V100"]


def test_a_crash_that_saw_no_hardware_stays_with_its_cell(tmp_path):
    crash = make_untimed("failed", repeat=1, machine=Machine())
    (of,) = load_results(make_study(tmp_path, [make_record(), crash])).cells
    assert (of.status, len(of.counted), len(of.runs)) == ("ok", 1, 2)


def test_an_imported_history_joins_a_study_as_a_row_of_its_own(tmp_path):
    folder = make_study(tmp_path, [make_record()])
    add_records(folder, [make_imported([9.0, 1.0])])
    assert [name for name, *_ in outline(folder)] == [
        "mlp-cpu-b32 (Test CPU)",
        "mlp-cpu-b32 (imported)",
    ]


def test_imported_histories_from_two_cards_have_two_names(tmp_path):
    cards = [replace(make_imported([9.0, 1.0]), machine=Machine(card)) for card in ("T4", "V100")]
    assert [name for name, *_ in outline(make_study(tmp_path, cards))] == [
        "mlp-cpu-b32 (T4, imported)",
        "mlp-cpu-b32 (V100, imported)",
    ]


def test_damaged_and_newer_records_are_named_and_the_rest_are_used(tmp_path):
    folder = make_study(tmp_path, make_runs([1, 2, 3]))
    cut, newer, whole = sorted(folder.runs.glob("*/*.json"))
    cut.write_text(cut.read_text()[:200])
    newer.write_text(json.dumps({"format": 99}))
    shutil.copy(whole, whole.with_name("copy.json"))
    results = load_results(folder)
    assert len(results.cells[0].runs) == 1
    assert results.problems[0].startswith(f"{cut.relative_to(tmp_path)} is damaged")
    assert newer.name in results.problems[1]
    assert "Upgrade trainmark" in results.problems[1]


def test_a_damaged_study_file_is_named_and_the_records_still_show(tmp_path):
    folder = make_study(tmp_path, [make_record()])
    folder.manifest.write_text("{")
    results = load_results(folder)
    assert results.problems[0].startswith("study.json is damaged")
    assert len(results.cells) == 1


def test_the_folder_above_a_study_gets_a_pointer_to_it(tmp_path):
    make_study(tmp_path / "quick", [make_record()])
    with pytest.raises(UserError, match=r"no study\.json.*Did you mean .*quick\?"):
        load_results(StudyFolder(tmp_path))
