"""The released Snakefile, profiles, job file and checkpoint, under today's workflow and worker."""

import fcntl
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support.workflows import eventually

from trainmark.data.datasets import prepare
from trainmark.sections import Dataset

HERE = Path(__file__).parent
RULES = {"all", "figures", "replica_rng", "study"}  # those that the manual names
MINE = ("--configfile", "mine.yaml")


def jobs(dry_run, rule):
    return len(re.findall(rf"^(?:local)?rule {rule}:", dry_run, re.MULTILINE))


def losses(record):
    history = record["history"]
    return [*history["loss"], *history["val_loss"], *record["curve"]["loss"]]


def test_the_rules_keep_their_names(here):
    assert set(re.findall(r"^\w+", here.run("snakemake", "--list-rules"), re.MULTILINE)) >= RULES


def test_a_dry_run_plans_only_the_interrupted_run(here):
    assert jobs(here.run("trainmark", "run", "-n", *MINE), "train") == 1


@pytest.mark.slow
def test_the_released_options_and_profile_plan_what_they_did(here):
    planned = here.run("snakemake", "-n", "--profile", "profiles/slurm", *MINE)
    assert jobs(planned, "train_on_slurm") == 10  # a cluster may have the TPU
    assert "runtime=240" in planned
    planned = here.run("trainmark", "run", "-n", "--until", "study", "--forceall", *MINE)
    assert (jobs(planned, "train"), jobs(planned, "report")) == (1, 0)
    planned = here.run("trainmark", "run", "-n", "replica_rng", *MINE)
    assert (jobs(planned, "replica_rng"), jobs(planned, "train")) == (1, 0)


@pytest.mark.slow
def test_figures_waits_for_the_lock_that_the_variable_names(here):
    log, report = here.root / "output.log", here.root / "results/paused/report.html"
    records = here.records()
    with (here.root / "host.lock").open("w") as lock, log.open("w") as output:
        fcntl.flock(lock, fcntl.LOCK_EX)
        command = ["snakemake", "--cores", "all", "figures", *MINE, "--config", "run=paused"]
        process = here.start(*command, stdout=output, stderr=subprocess.STDOUT)
        eventually(lambda: process.poll() is not None or lock.name in log.read_text())
        assert not report.exists()
    assert process.wait() == 0, log.read_text()
    assert report.is_file()
    assert here.records() == records


def run_job_file(here):
    """The record of the job that the release wrote for the interrupted run, from its start."""
    [job] = here.root.glob("results/paused/.work/*/job.json")
    text = job.read_text().replace("/home/user/study", str(here.root))
    entry = Dataset(path=str(here.root / "points.npz"), classes=0)
    assert prepare("points", entry, here.root / ".cache/trainmark") == Path(
        json.loads(text)["data_dir"]
    )
    (here.root / "JOB.json").write_text(text.replace("results/paused/.work", "alone"))
    here.run("trainmark.worker", "JOB.json")
    [draft] = here.root.glob("alone/*/draft.json")
    return json.loads(draft.read_text())


@pytest.mark.slow
def test_the_job_file_runs_and_the_folder_resumes_to_the_released_losses(here):
    released = json.loads((HERE / "resumed.json").read_text())
    alone = run_job_file(here)
    assert (alone["status"], alone["timing"]["resumed_at_steps"]) == ("ok", [])
    assert losses(alone) == pytest.approx(losses(released), rel=1e-3)

    step = here.claim_checkpoints(alone["machine"]["hardware"])
    shutil.rmtree(here.root / ".cache")
    before = here.records()
    here.run("trainmark", "run", *MINE)
    after = here.records()
    [new] = (json.loads(after.pop(path)) for path in after.keys() - before.keys())
    assert after == before
    assert (new["status"], new["spec"]["repeat"]) == ("ok", 1)
    assert new["timing"]["resumed_at_steps"] == [step]
    assert losses(new) == pytest.approx(losses(released), rel=1e-3)
    assert new["history"]["val_accuracy"] == pytest.approx(
        released["history"]["val_accuracy"], abs=0.011
    )

    paused = (*MINE, "--config", "run=paused")
    here.run("trainmark", "run", "--report", "snakemake.html", *paused)
    assert (here.root / "snakemake.html").is_file()
    here.run("trainmark", "run", "--delete-all-output", *paused)
    assert not (here.root / "results/paused/report.html").exists()
    assert len(here.records()) == len(before) + 1


@pytest.mark.slow
def test_a_failed_run_gives_exit_status_1(here):
    (here.root / "model.py").write_text(
        "import os\nos._exit(9)\ndef build(): ...\ndef squared_error(): ...\ndef near(): ...\n"
    )
    (here.root / "once.yaml").write_text("{run: paused, studies: {paused: {repeats: 1}}}")
    before = here.records()
    here.run("trainmark", "run", *MINE, "once.yaml", status=1)
    [new] = here.records().keys() - before.keys()
    assert json.loads(new.read_text())["status"] == "failed"
