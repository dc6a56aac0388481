import json
import random
import shutil
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

import pytest
from PIL import Image
from support.records import (
    make_entry,
    make_imported,
    make_record,
    make_runs,
    make_study,
    make_untimed,
)
from typer.testing import CliRunner

from trainmark.analysis.load import load_results
from trainmark.cli import app
from trainmark.paths import StudyFolder
from trainmark.records.record import Launch, Machine
from trainmark.tools.history.series import as_folder, trace


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def night(day, factor=1.0, noise=0.007, **changes):
    draw = random.Random(f"{day}{changes.get('batch')}")
    level = 10 * factor * draw.lognormvariate(0, noise)
    started = f"{date(2026, 1, 1) + timedelta(day)}T02:00:00.000+00:00"
    times = [level * draw.lognormvariate(0, 0.003) for _ in range(2)]
    return make_runs(times, started_at=started, **changes)


def folders(nights):
    return [str(make_study(Path(f"night-{day}"), runs).root) for day, runs in enumerate(nights)]


def traced(paths, threshold=3):
    return trace([as_folder(p, load_results(StudyFolder(Path(p)))) for p in paths], threshold)


def verdicts(factors, **options):
    history = traced(folders(night(day, f, **options) for day, f in enumerate(factors)))
    return history.exit_status, [cell.verdict for cell in history.cells]


def command(*arguments):
    return CliRunner().invoke(app, ["history", *arguments])


def test_a_step_is_dated_with_the_version_that_changed():
    def runs(day):
        software = {"keras": "3.17.0" if day >= 18 else "3.16.0", "numpy": f"2.{day >= 5:d}"}
        machine = Machine("Test CPU", software=software)
        slowed = night(day, 1.05 if day >= 18 else 1, machine=machine)
        return [*slowed, *night(day, batch=64, machine=machine)]

    # As a shell sorts them, night-10 comes before night-2.
    paths = sorted(folders(map(runs, range(30))))
    done = command(*paths, "--json")
    slowed, steady = json.loads(done.stdout)["cells"]
    [step] = slowed["steps"]
    assert (done.exit_code, slowed["verdict"], steady["verdict"]) == (1, "regression", "pass")
    assert (step["folder"], step["index"], step["date"][:10]) == ("night-18", 18, "2026-01-19")
    assert step["ratio_low"] < 1.05 < step["ratio_high"] < 1.07
    assert step["changes"] == ["software, keras: 3.16.0 -> 3.17.0"]
    assert steady["steps"] == []
    assert Image.open("trainmark-history/history.png").width == 1400
    assert "at night-18.\n    software, keras: 3.16.0 -> 3.17.0\n" in command(*paths).stdout


def test_drift_is_a_regression_with_what_changed_over_it():
    nights = (night(d, 1 + d / 200, launch=Launch(commit=f"c{d}")) for d in range(20))
    done = command(*folders(nights))
    assert done.exit_code == 1
    assert "drifted by +" in done.stdout
    assert "software, commit: c0 -> c19" in done.stdout


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ([1] * 12, (0, ["pass"])),
        ([1] * 6 + [0.8] * 6, (0, ["faster"])),
        ([1] * 5 + [1.3] * 4 + [1] * 5, (0, ["pass"])),
        ([1] * 5 + [1.5] + [1] * 6, (0, ["pass"])),
        ([1] * 11 + [1.3], (1, ["regression"])),
        ([1] * 5 + [1.3] + [1] * 5 + [1.3], (3, ["inconclusive"])),
        ([1, 1.5], (1, ["regression"])),
    ],
    ids=["steady", "faster", "mended", "one-off", "last night", "another one-off", "two folders"],
)
def test_the_exit_status_is_about_the_present(factors, expected):
    assert verdicts(factors) == expected


def test_noisy_nights_cannot_tell():
    assert verdicts([1] * 8, noise=0.2) == (3, ["inconclusive"])


def test_a_step_below_the_threshold_is_shown_and_passes():
    paths = folders(night(day, 1.1 if day > 5 else 1) for day in range(12))
    history = traced(paths, threshold=15)
    assert (history.exit_status, len(history.cells[0].trend.steps)) == (0, 1)


def test_a_cell_that_stops_working_is_lost():
    paths = folders([*night(day), *night(day, batch=64)] for day in range(6))
    make_study(Path("last"), night(6), [make_entry("skipped", "No GPU.", batch=64)])
    history = traced([*paths, "last"])
    assert (history.exit_status, history.cells[1].verdict) == (1, "lost")
    assert "No GPU." in history.cells[1].reason


@pytest.mark.filterwarnings("error")
def test_a_cell_of_one_folder_is_drawn_and_decides_nothing():
    done = command(*folders([night(0), [*night(1), *night(1, batch=64)]]), "--threshold", "10")
    assert (done.exit_code, "mlp-cpu-b64: new." in done.stdout) == (0, True)


def test_a_cell_that_left_the_study_is_lost_only_once():
    paths = folders([*night(day), *night(day, batch=64) * (day < 7)] for day in range(9))
    assert [traced(paths[:end]).cells[1].verdict for end in (8, 9)] == ["lost", "dropped"]
    assert traced(paths).exit_status == 0


def test_copies_and_imported_histories_are_left_out_aloud():
    paths = folders([*night(day), make_imported([2, 1], batch=64)] for day in range(6))
    shutil.copytree(paths[-1], "copy")
    history = traced([*paths, "copy"])
    [cell] = history.cells
    assert (len(cell.points), cell.verdict) == (6, "inconclusive")
    assert [note.split()[0] for note in history.notes] == ["Imported", "Copies"]


def test_two_models_in_one_folder_are_followed_apart():
    def runs(day):
        other = night(day, 3, machine=Machine("Other CPU"))
        return [*night(day), *(replace(r, spec=replace(r.spec, repeat=5)) for r in other)]

    history = traced(folders(map(runs, range(6))))
    assert [cell.verdict for cell in history.cells] == ["pass", "pass"]


@pytest.mark.parametrize("factor", [0.5, 1, 2])
@pytest.mark.parametrize(
    "other", [{"hardware": "Other CPU"}, {"cpu": "Other CPU"}, {"host": "node2"}], ids=str
)
def test_a_new_machine_is_not_judged_against_the_old_one(other, factor):
    moved = replace(night(0)[0].machine, **other)
    nights = [night(day) for day in range(6)] + [
        night(d, factor, machine=moved) for d in range(6, 12)
    ]
    paths = folders(nights)
    first, later = traced(paths[:7]), traced(paths)
    assert (first.exit_status, [c.verdict for c in first.cells]) == (3, ["dropped", "inconclusive"])
    assert (later.exit_status, [c.verdict for c in later.cells]) == (0, ["dropped", "pass"])
    assert later.cells[1].name == f"mlp-cpu-b32 ({next(iter(other.values()))})"


def test_machines_that_are_measured_in_turn_each_have_their_verdict():
    def runs(day):
        slowed = 1.3 if day >= 10 and day % 2 == 0 else 1
        return night(day, (1 + day % 2) * slowed, machine=Machine("CPU", host=f"node{day % 2}"))

    history = traced(folders(map(runs, range(16))))
    assert (history.exit_status, [c.verdict for c in history.cells]) == (1, ["regression", "pass"])


def test_a_cell_that_fails_on_one_of_two_models_is_lost_there():
    other = {"machine": Machine("Other CPU"), "repeat": 5}
    nights = [[*night(day), make_record(**other)] for day in range(6)]
    history = traced(folders([*nights, [*night(6), make_untimed("oom", **other)]]))
    assert (history.exit_status, [c.verdict for c in history.cells].count("lost")) == (1, 1)


def test_hosts_are_one_machine_only_on_the_users_word():
    paths = folders(
        night(day, 1.2 if day > 4 else 1, machine=Machine("CPU", host=f"node{day}"))
        for day in range(9)
    )
    apart = command(*paths)
    assert (apart.exit_code, "--alike-hosts" in apart.stdout) == (3, True)
    assert command(*paths, "--alike-hosts").exit_code == 1


def test_bad_input_names_its_cause():
    paths = folders(night(day) for day in range(2))
    make_study(Path("rehearsed"), night(3), rehearsal=True)
    Path("trainmark-history").mkdir()
    Path("trainmark-history/history.png").write_text("mine")
    for arguments, message in [
        (paths[:1], "two study folders or more"),
        ([*paths, "nowhere"], "nowhere has no study.json"),
        ([*paths, "rehearsed"], "only some folders are rehearsals: rehearsed"),
        ([*paths, "--threshold", "0"], "above 0"),
        (paths, "history.png would be overwritten"),
    ]:
        done = command(*arguments)
        assert (done.exit_code, message in done.stderr) == (2, True), done.stderr
    assert Path("trainmark-history/history.png").read_text() == "mine"
