"""The workflow on a real SLURM cluster with accounting, so that statuses come from sacct."""

import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest
from support import engines, two_waves
from support.clusters import ON_SLURM, empty_queue, jobs_of, queued, running_cluster, slurm
from support.workflows import Workdir, eventually

pytestmark = pytest.mark.cluster

# Minutes while the network dawdles, and seconds once it is told to behave.
LONG = {
    "grid": {"network": "flaky", "device": "cpu", "batch": 100},
    "epochs": 60,
    "checkpoint_seconds": 1,
}
TWO_GPUS = {"kind": "gpu", "replicas": 2, "python": sys.executable}  # or CUDA would be fetched
TWO_NODES = {"kind": "cpu", "nodes": 2, "slurm": {"cpus": 1}}


@pytest.fixture(scope="module")
def cluster():
    with running_cluster():
        yield


@pytest.fixture
def here(cluster, tmp_path):
    yield Workdir(tmp_path / "on cluster")
    empty_queue()


def accounted(job, *options):
    """The job's states, as sacct has them."""
    columns = ("--noheader", "--parsable2", "--allocations", "--format=State")
    return slurm("sacct", *columns, "--jobs", job, *options).splitlines()


@contextmanager
def limit_on_queued_jobs(count):
    def set_limit(value, shown):
        slurm("sacctmgr", "--immediate", "modify", "qos", "normal", "set", f"MaxSubmitJobs={value}")
        eventually(lambda: f"MaxSubmitJobsPU={shown}(" in slurm("scontrol", "show", "assoc_mgr"))

    slurm("srun", "true")  # the controller lists a user's limits only once they have had a job
    set_limit(count, count)
    try:
        yield
    finally:
        set_limit(-1, "N")


def is_pending(job):
    return slurm("squeue", "--noheader", "--jobs", job, "--format=%T") == "PENDING"


def launched_jobs(here):
    files = here.study.work.glob("*/job.json")
    return [json.loads(file.read_text())["launch"]["slurm_job"] for file in files]


def release(job):
    """SLURM holds a requeued job for two minutes."""
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now", "TimeLimit=30")


def test_a_study_runs_in_containers_and_two_nodes_match_one_device(here, apptainer_settings):
    devices = {"cpu": {"kind": "cpu", "slurm": {"exclusive": True}}, "pair": TWO_NODES}
    grid = {"network": "mlp", "device": ["cpu", "pair"], "batch": 100}
    here.configure({"grid": grid}, devices=devices, **apptainer_settings).run(*ON_SLURM)
    one, two = here.records()
    for record in (one, two):
        assert (record.status, record.launch.runtime) == ("ok", "apptainer")
        assert record.launch.image_digest
    assert (one.launch.exclusive, two.launch.exclusive) == (True, False)
    assert (two.launch.nodes, two.evidence.replicas) == (["n1", "n2"], 2)
    assert two.history.val_loss == pytest.approx(one.history.val_loss, abs=1e-4)
    assert len(jobs_of(here)) == 2
    assert list(here.study.figures.glob("*.pdf"))


def test_two_gpus_are_granted_on_one_node_and_stand_ins_give_no_timing(here):
    devices = {
        "any": TWO_GPUS,
        "typed": TWO_GPUS | {"slurm": {"gpu_model": "stand-in"}},
    }
    grid = {"network": "mlp", "device": list(devices), "batch": 100}
    here.configure({"grid": grid}, devices=devices).run(*ON_SLURM, status=1)
    untyped, typed = here.records()
    for record in (untyped, typed):
        assert (record.status, record.timing.window_s) == ("failed", [])
        assert "SLURM granted devices 0,1, which are not the GPUs asked for" in record.reason
        assert (here.study.root / record.launch.log).read_text().count("attempt started") == 1
    assert typed.launch.nodes == ["n2"]
    assert ["NumNodes=1 " in job for job in jobs_of(here)] == [True, True]


def test_an_unknown_partition_is_named_before_anything_is_queued(here):
    here.configure(devices={"cpu": {"kind": "cpu", "slurm": {"partition": "mian"}}})
    assert here.run(*ON_SLURM, status=1).splitlines()[-1] == (
        "trainmark: device 'cpu', slurm.partition: this cluster has no partition 'mian'. "
        "Did you mean 'main'?"
    )
    assert jobs_of(here) == []


def test_a_requeued_job_resumes_and_trains_as_if_it_had_never_stopped(here, tmp_path):
    here.configure(LONG, networks=here.unreliable_network("dawdle"))
    running = here.start(*ON_SLURM, "--until", "study")
    running.until(here.checkpoints)
    (job,) = queued()
    slurm("scontrol", "requeue", job)
    running.until(lambda: is_pending(job))
    here.order("behave")
    release(job)
    calm = Workdir(tmp_path / "calm")
    calm.configure(LONG, networks=calm.unreliable_network("behave")).run("--until", "study")
    running.finish()
    (resumed,) = here.records()
    assert (resumed.status, len(resumed.timing.resumed_at_steps)) == ("ok", 1)
    assert resumed.history.loss == calm.records()[0].history.loss
    assert len(jobs_of(here)) == 1
    eventually(lambda: accounted(job, "--duplicates") == ["REQUEUED", "COMPLETED"], 60)


def test_one_job_outlasts_its_time_limit_and_its_submitter(here):
    # Training must begin within the limit, and a busy machine is slow to import TensorFlow.
    minutes = math.ceil(os.getloadavg()[0] / os.cpu_count() / 2) or 1
    devices = {"cpu": {"kind": "cpu", "slurm": {"minutes": minutes}}}
    here.configure(LONG, devices=devices, networks=here.unreliable_network("dawdle"))
    first = here.start(*ON_SLURM)
    first.until(here.checkpoints)
    (job,) = queued()
    first.until(lambda: is_pending(job))  # it requeued itself before its time was up
    first.process.kill()
    first.process.wait()
    second = here.start(*ON_SLURM, "--until", "study")
    second.until(lambda: f"waiting for SLURM job {job}" in second.log.read_text())
    here.order("behave")
    release(job)
    second.finish()
    (resumed,) = here.records()
    assert (resumed.status, len(resumed.timing.resumed_at_steps)) == ("ok", 1)
    assert len(jobs_of(here)) == 1
    eventually(lambda: accounted(job, "--duplicates") == ["REQUEUED", "COMPLETED"], 60)


def test_a_job_cancelled_from_outside_ends_the_invocation_and_the_next_resumes_it(here):
    here.configure(LONG, networks=here.unreliable_network("dawdle"))
    running = here.start(*ON_SLURM)
    running.until(here.checkpoints)
    (job,) = queued()
    slurm("scancel", job)
    assert "CANCELLED" in running.finish(status=1)
    eventually(lambda: accounted(job) == ["CANCELLED by 0"], 60)
    eventually(lambda: not here.processes(), 60)
    assert (here.records(), queued(), len(jobs_of(here))) == ([], [], 1)

    here.order("behave")
    here.run(*ON_SLURM, "--until", "study")
    (resumed,) = here.records()
    assert (resumed.status, len(resumed.timing.resumed_at_steps)) == ("ok", 1)


def test_no_way_for_a_job_to_end_is_waited_on_for_ever(here):
    devices = {"cpu": {"kind": "cpu", "slurm": {"exclusive": True}}}
    here.configure(
        {**LONG, "repeats": 5}, devices=devices, networks=here.unreliable_network("hang")
    )
    running = here.start(*ON_SLURM)
    running.until(lambda: len(queued()) == 5)

    def running_on(node):
        (job,) = running.until(lambda: queued("--states=R", "--partition=main", "--nodelist", node))
        return job

    # Twice, as the plugin treats its first preemption apart.
    ends = {running_on("n1"): "PREEMPTED", running_on("n2"): "PREEMPTED"}
    slurm("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")
    lost, late = running_on("n1"), running_on("n2")
    (waiting,) = queued("--states=PD")
    ends |= {lost: "NODE_FAIL", late: "TIMEOUT", waiting: "CANCELLED by 0"}
    slurm("scancel", waiting)
    slurm("scontrol", "update", f"JobId={lost}", "Requeue=0")
    slurm("scontrol", "update", "NodeName=n1", "State=DOWN", "Reason=test")
    # This fails if the node has already come back by itself.
    subprocess.run(["scontrol", "update", "NodeName=n1", "State=RESUME"], check=False)
    # Once its launcher has read the old limit, or the run would stop itself in time.
    running.until(lambda: late in launched_jobs(here))
    slurm("scontrol", "update", f"JobId={late}", "TimeLimit=1")
    output = running.finish(status=1)
    for job, state in ends.items():
        eventually(lambda job=job, state=state: accounted(job) == [state], 60)
        assert re.search(rf"job '?{job}\b.*{state.split()[0]}", output)
    assert here.records() == []  # so the next invocation submits all five again


def test_runs_beyond_a_limit_on_queued_jobs_wait_their_turn(here):
    with limit_on_queued_jobs(1):
        output = here.configure({"repeats": 3}).run(*ON_SLURM, "--until", "study")
    assert "queue is full (QOSMaxSubmitJobPerUserLimit)" in output
    records = sorted(here.records(), key=lambda record: int(record.launch.slurm_job))
    assert [(each.spec.repeat, each.status) for each in records] == [(n, "ok") for n in range(3)]
    assert len(jobs_of(here)) == 3
    for record in records:
        eventually(lambda job=record.launch.slurm_job: accounted(job) == ["COMPLETED"], 60)


def test_a_limit_of_no_jobs_is_an_error_and_not_a_wait(here):
    with limit_on_queued_jobs(0):
        output = here.configure({"repeats": 2}).run(*ON_SLURM, status=1)
    assert output.count("sbatch: error: QOSMaxSubmitJobPerUserLimit") >= 2
    assert jobs_of(here) == []


def test_a_job_that_cannot_start_is_named_and_ctrl_c_takes_it_out_of_the_queue(here):
    devices = {"cpu": {"kind": "cpu", "slurm": {"partition": "urgent", "minutes": 6}}}
    running = here.configure(devices=devices).start(
        *ON_SLURM, "--default-resources", "clusters=test"
    )
    running.until(lambda: "as it stands (PartitionTimeLimit)" in running.log.read_text())
    os.killpg(running.process.pid, signal.SIGINT)
    running.finish(status=1)
    assert queued() == []


def test_a_study_is_submitted_from_inside_an_allocation(here):
    here.configure(devices={"cpu": {"kind": "cpu", "slurm": {"cpus": 2, "mem_mb": 3000}}})
    command = shlex.join(here.command(*ON_SLURM, "--until", "study"))
    request = ["sbatch", "--parsable", "--cpus-per-task=1", "--mem-per-cpu=700", "--wrap", command]
    outer = subprocess.check_output(request, cwd=here.root, env=here.environment, text=True).strip()
    eventually(lambda: not queued())
    assert "Finished jobid" in (here.root / f"slurm-{outer}.out").read_text()
    eventually(lambda: accounted(outer) == ["COMPLETED"], 60)
    (record,) = here.records()
    assert (record.status, record.machine.threads) == ("ok", 2)
    assert record.launch.slurm_job not in (None, outer)
    assert record.launch.exclusive is False  # which only squeue, on the node, could say


def test_the_death_of_one_rank_ends_the_others(here):
    here = replace(here, framework=True)
    here.configure(LONG, devices={"cpu": TWO_NODES}, networks=here.unreliable_network("dawdle"))
    running = here.start(*ON_SLURM)
    running.until(here.checkpoints)
    workers = here.processes("worker.py")
    next(each for each in workers if '"rank": 1' in each.environ()["TRAINMARK_WORLD"]).kill()
    running.finish(status=1)
    (record,) = here.records()
    assert record.status == "failed"
    assert record.reason.startswith("Rank 1: The worker was killed by SIGKILL")
    assert here.processes() == []


@pytest.mark.parametrize("program", ["sbatch", "salloc"])
def test_inside_an_allocation_the_local_command_uses_only_what_was_granted(here, program):
    command = here.configure().command("--until", "study")
    request = [program, "--cpus-per-task=1", "--mem=3000"]
    rest = ["--wrap", shlex.join(command)] if program == "sbatch" else command
    subprocess.run([*request, *rest], cwd=here.root, env=here.environment, check=True, timeout=600)
    eventually(lambda: not queued())
    (record,) = here.records()
    assert (record.status, record.machine.threads) == ("ok", 1)
    assert record.launch.memory_request_mb == 3000
    assert jobs_of(here)[0].startswith(f"JobId={record.launch.slurm_job} ")
    # salloc's shell is on the login node, so there the worker must be a step that srun started.
    labelled = "\n0: ok" in (here.study.root / record.launch.log).read_text()
    assert labelled == (program == "salloc")


@pytest.mark.parametrize("runtime", ["host", "podman"])
def test_ctrl_c_leaves_no_process_no_container_and_no_record(tmp_path, container_engines, runtime):
    here = Workdir(tmp_path)
    settings = {} if runtime == "host" else engines.settings(runtime)
    here.configure({"epochs": 100_000, "checkpoint_seconds": 1, "repeats": 2}, **settings)
    before = set(engines.containers())
    running = here.start()
    running.until(here.checkpoints)
    os.killpg(running.process.pid, signal.SIGINT)
    assert "Traceback" not in running.finish(status=1)
    assert (here.processes(), here.records()) == ([], [])
    assert set(engines.containers()) <= before
    assert here.checkpoints()


def test_a_policys_second_wave_is_submitted_once_the_first_has_its_records(here):
    here.configure(two_waves.GRID)
    here.run(*ON_SLURM, *two_waves.arguments(here), "--until", "study")
    *first, second = two_waves.runs_in_order(here)
    assert (sorted(first), second) == ([(100, 0), (1000, 0)], (100, 1))
    assert len(jobs_of(here)) == 3
