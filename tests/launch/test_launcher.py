"""The launcher on tickets from real planning."""

import subprocess
import sys
from dataclasses import replace

import pytest
from support.workflows import Workdir

from trainmark.data.datasets import prepare
from trainmark.launch import node
from trainmark.launch.filing import note_launch, record_of
from trainmark.launch.launcher import launch
from trainmark.launch.node import Outcome
from trainmark.launch.plan import make_plan
from trainmark.launch.queue import Queue
from trainmark.machine.gpus import Driver, Gpu
from trainmark.records.record import CUT_OFF, Launch, Record, Timing
from trainmark.records.write import store, to_json
from trainmark.spec.errors import UserError
from trainmark.spec.paths import ASSETS
from trainmark.study.load import load_config
from trainmark.workflow.script import plain_failure
from trainmark.workflow.slurm_jobs import file_if_out_of_memory


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRAINMARK_LOCK", str(tmp_path / "host.lock"))
    return Workdir(tmp_path).configure()


def tickets(here):
    config = load_config()
    # As for a cluster, so that hardware which is absent here gets a ticket too.
    (planned,) = make_plan(config, cluster=True).studies
    queue = Queue(here.root / "queue", config, "host", None)
    for run in planned.pending():
        queue.add_run(planned.study, run)
    return list(queue.tickets.values())


def leave_draft(ticket):
    draft = Record(status="ok", spec=ticket.job.spec)
    note_launch(ticket, Launch(invocation="earlier"))
    ticket.run.draft.write_text(to_json(draft))
    ticket.run.checkpoint(5).touch()
    return draft


def flaky(here, order, **study):
    grid = {"network": "flaky", "device": "cpu", "batch": 100}
    here.configure({"grid": grid, **study}, networks=here.unreliable_network(order))
    return tickets(here)[0]


def test_a_draft_whose_launcher_was_killed_is_stored_without_training_again(here):
    (ticket,) = tickets(here)
    draft = leave_draft(ticket)
    assert launch(ticket, 1) == 0
    assert here.records() == [replace(draft, launch=Launch(invocation="earlier"))]
    assert not ticket.run.root.exists()


def test_a_draft_survives_a_full_disk_and_is_stored_later(here):
    (ticket,) = tickets(here)
    draft = leave_draft(ticket)
    ticket.write(here.root / "ticket.json")
    launcher = [sys.executable, ASSETS / "workflow/scripts/launch.py", "ticket.json", "1"]
    no_room = ["sh", "-c", 'ulimit -f 0; exec "$@"', "sh"]
    ended = subprocess.run([*no_room, *launcher], capture_output=True, text=True)
    assert (ended.returncode, len(ended.stderr.splitlines())) == (1, 1)
    assert "run the same command again" in ended.stderr
    assert here.records() == []
    subprocess.run(launcher, check=True)
    assert [record.id for record in here.records()] == [draft.id]


def test_a_run_that_was_finished_while_it_waited_is_not_repeated(here):
    (ticket,) = tickets(here)
    store(here.study, Record(status="ok", spec=ticket.job.spec))
    assert (launch(ticket, 1), len(here.records())) == (0, 1)
    assert not ticket.log.exists()


def test_a_worker_that_stops_making_progress_is_a_timeout(here):
    ticket = flaky(here, "hang", stall_seconds=1)
    prepare("fashion-mnist-sample", None, here.root / ".cache/trainmark")
    assert launch(ticket, 1) == 1
    (record,) = here.records()
    assert (record.status, "stall_seconds" in record.reason) == ("timeout", True)
    assert here.processes("train.py") == []


def test_a_network_edited_after_planning_is_not_stored_under_the_old_hash(here):
    ticket = flaky(here, "behave")
    (here.root / "flaky.py").write_text("def build(input_shape, classes, orders): ...")
    with pytest.raises(UserError, match="was edited after this run was planned"):
        launch(ticket, 1)
    assert here.records() == []


@pytest.mark.parametrize(
    ("device", "words"),
    [
        ({"kind": "cpu", "threads": 2}, "asks for 2 CPU cores, and the job was given 1"),
        ({"kind": "gpu", "replicas": 2}, "Needs 2 GPUs of one model, and found Tesla T4"),
        ({"kind": "gpu", "slurm": {"gpu_model": "a100"}}, "Needs 1 a100 GPU, and found Tesla T4"),
    ],
)
def test_a_job_given_less_than_it_asked_for_fails_untimed(here, monkeypatch, device, words):
    monkeypatch.setattr(node, "find_gpus", lambda: Driver((Gpu("GPU-1", "Tesla T4"),)))
    here.configure(devices={"cpu": device})
    assert launch(tickets(here)[0], 1) == 1
    (record,) = here.records()
    assert (record.status, record.timing.window_s) == ("failed", [])
    assert words in record.reason


@pytest.mark.parametrize(
    ("state", "statuses"), [("OUT_OF_MEMORY", ["oom"]), ("CANCELLED by 0", [])]
)
def test_a_job_that_slurm_killed_whole_is_oom_only_if_slurm_says_so(
    here, monkeypatch, state, statuses
):
    (here.root / "sacct").write_text(f"#!/bin/sh\necho {state}\n")
    (here.root / "sacct").chmod(0o755)
    (ticket,) = tickets(here)
    note_launch(ticket, Launch(slurm_job="7"))
    monkeypatch.setenv("PATH", str(here.root))
    file_if_out_of_memory(ticket)
    assert [record.status for record in here.records()] == statuses


def test_a_failure_on_old_hardware_names_that_first(here):
    outcome = Outcome(reason="The worker died.", diagnosis="The driver is too old.")
    record = record_of(tickets(here)[0], outcome, None)
    assert record.reason == "The driver is too old. The worker died."


def test_only_the_first_repeat_is_traced(here):
    here.configure({"repeats": 2}, trace=True)
    assert [ticket.job.trace for ticket in tickets(here)] == [True, False]


def test_an_error_that_the_user_cannot_fix_keeps_its_traceback(tmp_path):
    with pytest.raises(FileNotFoundError), plain_failure():
        (tmp_path / "absent").read_text()


def leave_cut_off_draft(ticket):
    timing = Timing(window_steps=[5], window_s=[1.0])
    draft = Record(status="failed", reason=CUT_OFF, spec=ticket.job.spec, timing=timing)
    note_launch(ticket, Launch(invocation="earlier"))
    ticket.run.draft.write_text(to_json(draft))
    return draft


def test_a_killed_workers_record_keeps_its_windows_and_takes_the_cause(here):
    (ticket,) = tickets(here)
    draft = leave_cut_off_draft(ticket)
    record = record_of(ticket, Outcome("oom", "The kernel killed it."), None)
    assert (record.status, record.reason) == ("oom", "The kernel killed it.")
    assert record.timing == draft.timing


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_cut_off_draft_is_stored_unless_a_checkpoint_holds_the_run(
    here, monkeypatch, has_checkpoint
):
    (ticket,) = tickets(here)
    draft = leave_cut_off_draft(ticket)
    if has_checkpoint:
        ticket.run.checkpoint(5).touch()
    monkeypatch.setattr("trainmark.launch.launcher.attempt", lambda *_: "attempted")
    assert launch(ticket, 1) == "attempted"
    assert [record.id for record in here.records()] == ([] if has_checkpoint else [draft.id])
