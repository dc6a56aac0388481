"""Real processes under the supervisor, and the locks around them."""

import os
import resource
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from support.records import make_record
from support.workflows import eventually

from trainmark.job import Job
from trainmark.launch import process
from trainmark.launch.attempt import Watchdog
from trainmark.launch.node import outcome_of
from trainmark.launch.process import supervise
from trainmark.launch.runtimes import runtime_named
from trainmark.launch.runtimes.task import Task
from trainmark.paths import StudyFolder
from trainmark.spec.errors import UserError
from trainmark.workflow.ownership import SNAKEMAKE_LOCKS, take_study

LAUNCHER = """
import signal, sys
from pathlib import Path
from trainmark.machine.locks import host_lock
from trainmark.launch.process import supervise
from trainmark.launch.runtimes import runtime_named
from trainmark.launch.runtimes.task import Task

signal.signal(signal.SIGINT, signal.SIG_DFL)  # ignored if the tests are a background job
with host_lock(exclusive=sys.argv[2] == "exclusive"):
    ending = supervise(runtime_named("host"), Task(Path(sys.argv[1])), None, None)
print(ending.exit_status, ending.stopped_for)
"""
WAITS = "import os, time; print(os.getpid()); time.sleep(600)"


def outcome(tmp_path, code, watch=lambda: None):
    (tmp_path / "task.py").write_text(code)
    task = Task(tmp_path / "task.py")
    return outcome_of(supervise(runtime_named("host"), task, None, None, watch), 1)


@pytest.fixture
def launcher(tmp_path):
    started = []

    def start(code, lock="exclusive"):
        task = tmp_path / f"task-{len(started)}.py"
        task.write_text(code)
        started.append(
            subprocess.Popen(
                [sys.executable, "-c", LAUNCHER, task, lock],
                env=os.environ | {"TRAINMARK_LOCK": str(tmp_path / "lock")},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
        return started[-1]

    yield start
    for each in started:
        each.kill()
        each.wait()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_sigkill_is_out_of_memory_only_if_the_cgroup_counted_one(tmp_path, monkeypatch):
    dies = "import os; os.kill(os.getpid(), 9)"
    monkeypatch.setattr(process, "oom_kills", iter([4, 4, 4, 5]).__next__)
    assert outcome(tmp_path, dies).status == "failed"
    proven = outcome(tmp_path, dies)
    assert (proven.status, "host memory" in proven.reason) == ("oom", True)


def test_a_task_that_hangs_and_ignores_sigterm_is_a_timeout(tmp_path, monkeypatch):
    monkeypatch.setitem(process.GRACE_S, "stall", 0.5)
    ready = tmp_path / "ready"
    code = f"import signal, time; signal.signal(15, signal.SIG_IGN); open('{ready}', 'w'); "
    code += "time.sleep(600)"
    ended = outcome(tmp_path, code, lambda: "stall" if ready.exists() else None)
    assert (ended.status, ended.exit_status) == ("timeout", -signal.SIGKILL)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts by thread")
def test_the_supervisor_sleeps_between_its_ticks(tmp_path):
    """Each waiting run has one, and each time that one wakes it interrupts the run being timed."""
    sleeps = []

    def count_sleeps():
        sleeps.append(resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw)

    outcome(tmp_path, "import time; time.sleep(2)", count_sleeps)
    assert len(sleeps) > 3
    assert (sleeps[-1] - sleeps[0]) / (len(sleeps) - 1) < 3


def test_each_heartbeat_starts_the_wait_anew(tmp_path):
    beat = tmp_path / "heartbeat"
    watch = Watchdog(Job(make_record().spec, "", str(tmp_path), stall_s=3 * process.TICK_S), None)
    assert [watch() for _ in range(3)] == [None] * 3
    beat.touch()
    assert [watch() for _ in range(5)] == [None] * 4 + ["stall"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_request_to_stop_reaches_the_task_as_sigterm(launcher, number):
    running = launcher("import signal, sys; signal.signal(15, lambda *_: sys.exit(75)); " + WAITS)
    running.stdout.readline()
    running.send_signal(number)
    assert running.communicate()[0] == "75 signal\n"


def test_neither_a_stubborn_task_nor_its_child_outlives_a_killed_launcher(launcher):
    running = launcher(
        "import signal, subprocess; signal.signal(15, signal.SIG_IGN); "
        "print(subprocess.Popen(['sleep', '600']).pid); " + WAITS
    )
    pids = [int(running.stdout.readline()) for _ in range(2)]
    running.kill()
    eventually(lambda: all(map(is_gone, pids)), 30)


@pytest.mark.parametrize(
    ("first", "second", "waits"),
    [("exclusive", "exclusive", True), ("shared", "exclusive", True), ("shared", "shared", False)],
)
def test_a_timed_run_overlaps_no_other_job(launcher, first, second, waits):
    holder = launcher(WAITS, first)
    holder.stdout.readline()
    other = launcher("print('started')", second)
    assert other.stdout.readline().startswith("Waiting" if waits else "started")
    holder.kill()
    assert other.communicate()[0].endswith("0 None\n")


def test_a_second_invocation_of_a_study_is_told_who_runs_it(tmp_path):
    take_study(StudyFolder(tmp_path), "")
    with pytest.raises(UserError, match=f"another invocation .process {os.getpid()} on"):
        take_study(StudyFolder(tmp_path), "")


def test_a_dead_invocations_lock_is_cleared_unless_it_ran_on_another_host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = StudyFolder(tmp_path / "tiny")
    folder.work.mkdir(parents=True)
    SNAKEMAKE_LOCKS.mkdir(parents=True)
    (SNAKEMAKE_LOCKS / "0.output.lock").write_text("another/report.html\n")
    (SNAKEMAKE_LOCKS / "1.output.lock").write_text(f"{folder.report}\n")
    (folder.work / "owner").write_text("login2 41\n")
    with pytest.raises(UserError, match=r"on login2\. .* with: snakemake --unlock"):
        take_study(folder, "snakemake --unlock")
    (folder.work / "owner").write_text(f"{socket.gethostname()} 41\n")
    take_study(folder, "snakemake --unlock")
    assert [path.name for path in SNAKEMAKE_LOCKS.iterdir()] == ["0.output.lock"]
