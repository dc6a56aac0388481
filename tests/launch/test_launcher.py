"""The launcher on jobs from real planning."""

import subprocess
import sys
from dataclasses import replace

import pytest
from support.workflows import Workdir

from trainmark.data.datasets import prepare
from trainmark.launch import node
from trainmark.launch.launcher import RunGroup, launch
from trainmark.launch.node import Outcome
from trainmark.launch.store import final_record, record_of
from trainmark.machine.gpus import Driver, Gpu
from trainmark.paths import ASSETS
from trainmark.records.record import CUT_OFF, Launch, Record, Timing
from trainmark.records.write import store, to_json
from trainmark.spec.errors import UserError
from trainmark.spec.files import write_atomically
from trainmark.study.load import load_config
from trainmark.workflow.planning import make_plan
from trainmark.workflow.queue import Queue
from trainmark.workflow.script import plain_failure
from trainmark.workflow.slurm_jobs import store_if_out_of_memory


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("TRAINMARK_LOCK", "PYTHONPATH"):
        monkeypatch.setenv(name, Workdir(tmp_path).environment[name])
    return Workdir(tmp_path).configure()


def jobs(here):
    config = load_config()
    # As for a cluster, so that hardware which is absent here gets a job too.
    (planned,) = make_plan(config, cluster=True).studies
    queue = Queue(here.root / "queue", config, "host", None)
    queue.add_wave(planned, 1)
    return list(queue.jobs)


def note_launch(job, launch):
    write_atomically(job.run.job, replace(job, launch=replace(launch, runtime="host")).to_json())


def leave_draft(job):
    draft = Record(status="ok", spec=job.spec)
    note_launch(job, Launch(invocation="earlier"))
    job.run.draft.write_text(to_json(draft))
    job.run.checkpoint(5).touch()
    return draft


def flaky(here, order, **study):
    grid = {"network": "flaky", "device": "cpu", "batch": 100}
    here.configure({"grid": grid, **study}, networks=here.unreliable_network(order))
    return jobs(here)[0]


def test_a_draft_whose_launcher_was_killed_is_stored_without_training_again(here):
    (job,) = jobs(here)
    draft = leave_draft(job)
    assert launch([job], 1) == 0
    assert here.records() == [replace(draft, launch=Launch(invocation="earlier", runtime="host"))]
    assert not job.run.root.exists()


def test_a_draft_survives_a_full_disk_and_is_stored_later(here):
    (job,) = jobs(here)
    draft = leave_draft(job)
    RunGroup([job], []).write(here.root / "group.json")
    launcher = [sys.executable, ASSETS / "workflow/scripts/launch.py", "group.json", "1"]
    no_room = ["sh", "-c", 'ulimit -f 0; exec "$@"', "sh"]
    ended = subprocess.run([*no_room, *launcher], capture_output=True, text=True)
    assert (ended.returncode, len(ended.stderr.splitlines())) == (1, 1)
    assert "run the same command again" in ended.stderr
    assert here.records() == []
    subprocess.run(launcher, check=True)
    assert [record.id for record in here.records()] == [draft.id]


def test_a_run_that_was_finished_while_it_waited_is_not_repeated(here):
    (job,) = jobs(here)
    store(here.study, Record(status="ok", spec=job.spec))
    assert (launch([job], 1), len(here.records())) == (0, 1)
    assert not job.log.exists()


def test_a_worker_that_stops_making_progress_is_a_timeout(here):
    job = flaky(here, "hang", stall_seconds=1)
    prepare("fashion-mnist-sample", None, here.root / ".cache/trainmark")
    assert launch([job], 1) == 1
    (record,) = here.records()
    assert (record.status, "stall_seconds" in record.reason) == ("timeout", True)
    assert here.processes("worker.py") == []


def test_a_network_edited_after_planning_is_not_stored_under_the_old_hash(here):
    job = flaky(here, "behave")
    (here.root / "flaky.py").write_text("def build(input_shape, classes, orders): ...")
    with pytest.raises(UserError, match="was edited after this run was planned"):
        launch([job], 1)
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
    assert launch([replace(jobs(here)[0], image=None)], 1) == 1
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
    (job,) = jobs(here)
    note_launch(job, Launch(slurm_job="7"))
    monkeypatch.setenv("PATH", str(here.root))
    store_if_out_of_memory(job)
    assert [record.status for record in here.records()] == statuses


def test_a_failure_on_old_hardware_names_that_first(here):
    outcome = Outcome(reason="The worker died.", diagnosis="The driver is too old.")
    record = record_of(jobs(here)[0], outcome, None)
    assert record.reason == "The driver is too old. The worker died."


def test_only_the_first_repeat_is_traced(here):
    here.configure({"repeats": 2}, trace=True)
    assert [job.trace for job in jobs(here)] == [True, False]


def test_an_error_that_the_user_cannot_fix_keeps_its_traceback(tmp_path):
    with pytest.raises(FileNotFoundError), plain_failure():
        (tmp_path / "absent").read_text()


def leave_cut_off_draft(job):
    timing = Timing(window_steps=[5], window_s=[1.0])
    draft = Record(status="failed", reason=CUT_OFF, spec=job.spec, timing=timing)
    note_launch(job, Launch(invocation="earlier"))
    job.run.draft.write_text(to_json(draft))
    return draft


def test_a_killed_workers_record_keeps_its_windows_and_takes_the_cause(here):
    (job,) = jobs(here)
    draft = leave_cut_off_draft(job)
    record = record_of(job, Outcome("oom", "The kernel killed it."), None)
    assert (record.status, record.reason) == ("oom", "The kernel killed it.")
    assert record.timing == draft.timing


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_cut_off_draft_is_stored_unless_a_checkpoint_holds_the_run(
    here, monkeypatch, has_checkpoint
):
    (job,) = jobs(here)
    draft = leave_cut_off_draft(job)
    if has_checkpoint:
        job.run.checkpoint(5).touch()
    monkeypatch.setattr("trainmark.launch.launcher._measure", lambda *_: {job.run_dir: "failed"})
    assert launch([job], 1) == 1
    assert [record.id for record in here.records()] == ([] if has_checkpoint else [draft.id])


def test_a_run_ends_with_any_new_measurement_or_with_a_failure_of_this_invocation(here):
    old = Record(status="ok", spec=jobs(here)[0].spec)
    job = replace(jobs(here)[0], supersedes=[old.id])
    theirs, ours = (
        Record(status="failed", spec=job.spec, launch=launch)
        for launch in (Launch(invocation="earlier"), job.launch)
    )
    measured = Record(status="oom", spec=job.spec, launch=theirs.launch)
    for record, final in [(old, None), (theirs, None), (ours, ours), (measured, measured)]:
        store(here.study, record)
        assert final_record(job) == final


def test_a_draft_from_a_release_with_a_launch_file_keeps_what_that_says(here):
    (job,) = jobs(here)
    write_atomically(job.run.draft, to_json(Record(status="ok", spec=job.spec)))
    job.run.job.write_text(replace(job, launch=Launch()).to_json())
    (job.run.root / "launch.json").write_text('{"invocation": "old", "turns": "abc"}')
    assert launch([job], 1) == 0
    assert here.records()[0].launch == Launch(invocation="old", turns="abc")
