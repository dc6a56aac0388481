import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from support.strategies import records

from trainmark.paths import StudyFolder
from trainmark.records.manifest import read_manifest
from trainmark.records.read import current, read_record, read_records
from trainmark.records.write import store
from trainmark.spec.files import atomic_file

FORMAT_1 = StudyFolder(Path(__file__).parent / "format-1")


@pytest.fixture
def record():
    return read_record(min(FORMAT_1.runs.glob("*/*.json")))


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items())
    return whole == part


def test_records_of_format_1_open_whole():
    """These files never change: every later version must read all that they hold."""
    paths = sorted(FORMAT_1.runs.glob("*/*.json"))
    assert len(paths) >= 3
    for path in paths:
        record = read_record(path)
        assert holds(json.loads(json.dumps(asdict(record))), json.loads(path.read_text()))
        assert record.spec.key == path.parent.name
    assert {path.parent.name for path in paths} <= {c.key for c in read_manifest(FORMAT_1).cells}


@settings(derandomize=True, deadline=None, max_examples=50)
@given(record=records)
def test_a_record_comes_back_as_it_was_stored(tmp_path_factory, record):
    assert read_record(store(StudyFolder(tmp_path_factory.getbasetemp()), record)) == record


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[: len(text) // 2], "is damaged"),
        (lambda text: "", "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: text.replace('"window_s": [', '"window_s": [1.0, '), "its windows"),
        (lambda text: text.replace('"format": 1', '"format": 99'), "Upgrade trainmark"),
    ],
)
def test_an_unusable_record_is_named_and_the_rest_are_read(tmp_path, record, spoil, message):
    folder = StudyFolder(tmp_path)
    store(folder, record)
    bad = store(folder, replace(record, id="bad"))
    bad.write_text(spoil(bad.read_text()))
    on_disk = read_records(folder)
    assert on_disk.records == {record.spec.key: [record]}
    [problem] = on_disk.problems
    assert str(bad) in problem
    assert message in problem


def test_a_copy_of_a_record_counts_once(tmp_path, record):
    path = store(StudyFolder(tmp_path), record)
    shutil.copy(path, path.with_stem(f"{path.stem} (copy)"))
    assert read_records(StudyFolder(tmp_path)).records == {record.spec.key: [record]}


def test_a_resumed_run_comes_after_the_attempt_that_it_continues(tmp_path, record):
    killed = replace(record, id="b", status="failed", ended_at="2030-01-01T00:00:00+00:00")
    resumed = replace(record, id="a", ended_at="2030-01-02T00:00:00+00:00")
    for each in (killed, resumed):
        store(StudyFolder(tmp_path), each)
    assert read_records(StudyFolder(tmp_path)).records == {record.spec.key: [killed, resumed]}


def test_a_measurement_is_replaced_by_a_later_one_but_never_by_a_crash(record):
    crash = replace(record, id="crash", status="failed", supersedes=[record.id])
    again = replace(record, id="again", supersedes=[record.id, "crash"])
    assert current([record, crash]) == [record, crash]
    assert current([record, crash, again]) == [again]


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")

    def fail_halfway():
        with atomic_file(path) as stream:
            stream.write(b"ne")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        fail_halfway()
    assert [(entry, entry.read_text()) for entry in tmp_path.iterdir()] == [(path, "old")]
