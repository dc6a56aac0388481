"""Runs that take turns. They are scripts that only note the time, so they start at once."""

import itertools
import os
import signal
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import psutil
import pytest
from support.scripts import launched, queued
from support.workflows import eventually

from trainmark.launch import turns
from trainmark.launch.launcher import STOPPED
from trainmark.launch.turns import TurnOrder
from trainmark.paths import ASSETS
from trainmark.records.read import read_records
from trainmark.spec.cell import Cell
from trainmark.spec.errors import UserError
from trainmark.spec.run import NO_DATA, RunSpec, Shape, Training

NOTING = """
import itertools, os, sys, time
from trainmark.timing import timed

name = sys.argv[1]
for step in timed(itertools.count()):
    if name == "fragile" and len(os.listdir("results/own/.work")) > 1 and step == 20:
        os.kill(os.getppid(), 9)
    began = time.time()
    time.sleep(0.01)
    with open("steps", "a") as notes:
        print(name, began, time.time(), file=notes)
"""
COMMAND = "python train.py {name}"


def study(*names, **settings):
    return {"grid": {"args.name": list(names)}, "steps": 60, "interleave": True, **settings}


def steps_in(folder):
    rows = map(str.split, (folder / "steps").read_text().splitlines())
    return sorted((float(began), float(ended), name) for name, began, ended in rows)


def test_runs_alternate_and_never_overlap_and_waiting_is_not_training(tmp_path):
    records, _ = launched(tmp_path, NOTING, COMMAND, **study("a", "b", "c", steps=130))
    steps = steps_in(tmp_path)
    assert all(before[1] <= after[0] for before, after in itertools.pairwise(steps))
    taken = Counter(name for name, _ in itertools.groupby(name for *_, name in steps))
    assert min(taken.values()) >= 5
    assert [record.status for record in records] == ["ok"] * 3
    assert len({record.launch.turns for record in records} - {None}) == 1
    for record in records:
        assert sum(record.timing.window_steps) == 130
    assert sum(sum(record.timing.window_s) for record in records) < steps[-1][1] - steps[0][0]


@pytest.mark.parametrize(
    "free", [[2**30] * 9, [2**40, 2**40, 2**30, 2**30]], ids=["idle", "loaded"]
)
def test_runs_that_do_not_fit_together_go_in_sequence(tmp_path, monkeypatch, free):
    readings = itertools.chain(free, itertools.repeat(2**30))
    monkeypatch.setattr(turns, "_free_bytes", lambda: next(readings))
    records, _ = launched(tmp_path, NOTING, COMMAND, **study("a", "b"))
    assert [(record.status, record.launch.turns) for record in records] == [("ok", None)] * 2
    assert len(list(itertools.groupby(name for *_, name in steps_in(tmp_path)))) == 2


@pytest.mark.parametrize(("free_mb", "together"), [(4000, 5), (7000, 8), (500, 1)])
def test_a_small_machine_has_room_for_several_idle_runs(tmp_path, monkeypatch, free_mb, together):
    jobs = list(queued(tmp_path, NOTING, COMMAND, **study(*"abcdefgh")).jobs)
    monkeypatch.setattr(turns, "_free_bytes", lambda: free_mb * 2**20)
    assert turns.that_fit(jobs) == jobs[:together]


@pytest.mark.parametrize(
    ("framework", "kind", "free_gb", "together"),
    [
        ("tensorflow", "cpu", 64, 4),
        ("tensorflow", "cpu", 3, 2),
        ("tensorflow", "cpu", 0, 1),
        ("tensorflow", "gpu", 64, 1),
        ("torch", "cpu", 64, 1),
    ],
)
def test_audits_overlap_only_where_that_is_safe(monkeypatch, framework, kind, free_gb, together):
    spec = RunSpec(Cell("net", kind, 8, framework), Shape(kind), NO_DATA, Training())
    changes = []
    member = SimpleNamespace(
        spec=spec,
        let_go=lambda: changes.append(1),
        listen=lambda: changes.append(-1),
    )
    monkeypatch.setattr(turns, "_free_bytes", lambda: free_gb * 2**30)
    turns._audit([member] * 6, 2**30)
    auditing = list(itertools.accumulate(changes))
    assert (len(changes), max(auditing), auditing[-1]) == (12, together, 0)


def test_a_run_that_is_killed_beside_others_runs_again_alone(tmp_path):
    (other, fragile), _ = launched(tmp_path, NOTING, COMMAND, **study("a", "fragile"))
    assert (other.status, fragile.status, fragile.launch.turns) == ("ok", "ok", None)


def test_a_script_that_was_edited_during_a_round_is_not_run_again_alone(tmp_path):
    editing = NOTING.replace("os.kill(", "open('train.py', 'a', 1).write('x = 1\\n'); os.kill(")
    with pytest.raises(UserError, match="was edited after this run was planned"):
        launched(tmp_path, editing, COMMAND, **study("a", "fragile"))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_round_survives_the_end_of_its_launcher(tmp_path, ending):
    settings = study("a", "b", steps=200, checkpoint_seconds=0.1)
    queue = queued(tmp_path, NOTING, COMMAND, **settings)
    [name], job = queue.groups, next(queue.jobs)
    script = ASSETS / "workflow/scripts/launch.py"
    launcher = subprocess.Popen(
        [sys.executable, script, queue.output_of(name), "1"],
        cwd=tmp_path,
        env=os.environ | {"TRAINMARK_LOCK": str(tmp_path / "lock")},
    )
    eventually(lambda: all(each.run.checkpoints() for each in queue.jobs))
    family = psutil.Process(launcher.pid).children(recursive=True)
    launcher.send_signal(ending)
    assert launcher.wait(120) == (STOPPED if ending == signal.SIGINT else -ending)
    eventually(lambda: not any(p.is_running() and p.status() != "zombie" for p in family))
    records, _ = launched(tmp_path, NOTING, COMMAND, **settings)
    assert [(each.status, len(each.timing.resumed_at_steps)) for each in records] == [("ok", 1)] * 2
    assert sum(map(len, read_records(job.study).records.values())) == 2


def test_on_a_cluster_a_round_is_one_job(tmp_path):
    queue = queued(tmp_path, NOTING, COMMAND, site={}, **study("a", "b", "c", repeats=2))
    assert [len(group.jobs) for group in queue.groups.values()] == [3, 3]
    assert all(queue.output_of(name).endswith(".submitted") for name in queue.groups)


def test_runs_keep_pace_whatever_the_length_of_their_turns_and_none_always_goes_first():
    strides = {"a": 0.02, "b": 0.02, "short": 0.25, "long": 0.004}
    cells = {
        name: Cell("net", name, 8 if stride == 0.02 else len(name))
        for name, stride in strides.items()
    }
    order = TurnOrder(
        {name: RunSpec(cell, Shape("cpu"), NO_DATA, Training()) for name, cell in cells.items()}
    )
    progress, firsts = dict.fromkeys(strides, 0.0), Counter()
    while training := {name: done for name, done in progress.items() if done < 1}:
        due = order.next_turns(training)
        firsts[due[0]] += 1
        for name in due:
            progress[name] += strides[name]
        assert abs(progress["a"] - progress["b"]) < 0.03
        assert max(progress.values()) - min(progress.values()) < 0.3
    assert min(firsts["a"], firsts["b"]) > 15
