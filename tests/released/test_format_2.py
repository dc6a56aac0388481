"""The folder that commit 4a21fea wrote opens whole, and its studies go on."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from support.workflows import WITHOUT_A_FRAMEWORK

from trainmark.paths import StudyFolder
from trainmark.report.outputs import write_tables

STORED = Path(__file__).with_name("format-2")
# A report's verdicts now hold together, and an earlier release's faults are named.
JUDGED_ANEW = {"warnings", "speedup_verdict", "speedup_notes", "ran_parameter_type"}


@pytest.fixture
def folder():
    return STORED


def rows(path):
    with path.open(newline="") as table:
        return list(csv.DictReader(table))


@pytest.mark.parametrize("study", ["alone", "turns", "paused"])
def test_its_records_give_the_stored_tables(tmp_path, study):
    copy = shutil.copytree(STORED / "results" / study, tmp_path / study)
    shutil.rmtree(copy / "tables")
    write_tables(StudyFolder(copy))
    for name in ("summary.csv", "runs.csv", "history.csv"):
        before = rows(STORED / "results" / study / "tables" / name)
        for old, new in zip(before, rows(copy / "tables" / name), strict=True):
            kept = old.keys() - JUDGED_ANEW
            assert {key: new[key] for key in kept} == {key: old[key] for key in kept}


def test_its_studies_go_on_and_only_what_was_wrong_is_measured_again(here, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", WITHOUT_A_FRAMEWORK["PYTHONPATH"])
    cells = json.loads(here.run("trainmark", "plan", "--json"))
    assert [(cell["study"], cell["pending_runs"]) for cell in cells] == [
        *[("alone", 0)] * 2,
        *[("turns", 1)] * 2,
        *[("paused", 2)] * 2,
    ]
    assert "counted the cost of taking turns" in cells[2]["reason"]
    assert "requests for batches, and not its updates" in cells[4]["reason"]

    before = here.records()
    here.run("trainmark", "run", "--until", "study", "--config", "run=[alone,turns]")
    measured = json.loads(min(here.records().keys() - before.keys()).read_text())
    here.claim_checkpoints(measured["machine"]["hardware"])
    here.run("trainmark", "run", "--until", "study")
    after = here.records()
    new = {path: json.loads(after.pop(path)) for path in after.keys() - before.keys()}
    assert after == before
    assert [record["status"] for record in new.values()] == ["ok"] * 6
    # The steps in a script's checkpoints were timed in the same wrong way.
    assert not any(record["timing"]["resumed_at_steps"] for record in new.values())
