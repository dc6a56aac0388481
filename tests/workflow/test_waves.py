"""Snakemake runs a policy's waves until it gives none."""

import fcntl
import re
import subprocess
import sys

import pytest
from support import two_waves
from support.workflows import Workdir, eventually


def test_a_second_wave_follows_from_the_records_of_the_first(tmp_path):
    here = Workdir(tmp_path / "my studies").configure(two_waves.GRID)
    output = here.run(*two_waves.arguments(here))
    *first, second = two_waves.runs_in_order(here)
    assert (sorted(first), second) == ([(100, 0), (1000, 0)], (100, 1))
    assert len(re.findall(r"^localcheckpoint next_wave:", output, re.MULTILINE)) == 2
    assert {row["batch"]: row["runs"] for row in here.summary()} == {"100": "2", "1000": "1"}
    assert "rule train:" not in here.run("-n", *two_waves.arguments(here))


def test_a_dry_run_shows_the_grid_and_writes_nothing(tmp_path):
    grid = {"network": "mlp", "device": "cpu", "batch": 50, "jit": True}
    here = Workdir(tmp_path).configure({"grid": grid})
    wildcards = "study=tiny, network=mlp, device=cpu, batch=50, variant=jit-[0-9a-f]{12}, repeat=0"
    assert re.search(wildcards, here.run("-n"))
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".log"]
    snakemakes_own = tmp_path / ".snakemake/iocache/latest.pkl"
    assert set(files) - {snakemakes_own} == {tmp_path / "config/config.yaml"}
    assert not (tmp_path / "results").exists()


def test_a_dotted_key_reaches_the_workflow_and_jobs_are_written_without_hooks(tmp_path):
    here = Workdir(tmp_path).configure({"repeats": 3})
    arguments = ["--no-hooks", "--until", "study", "--config", "studies.tiny.repeats=1"]
    command = [sys.executable, "-m", "trainmark", "run", *here.command(*arguments)[3:]]
    subprocess.run(command, env=here.environment, check=True)
    assert [record.status for record in here.records()] == ["ok"]


@pytest.mark.parametrize(
    "arguments",
    [("report", "x"), ("compare", "x", "y"), ("import", "x.csv", "--into", "y"), ("run",)],
    ids=lambda arguments: arguments[0],
)
def test_whatever_loads_the_machine_waits_for_a_timed_run(tmp_path, arguments):
    here = Workdir(tmp_path).configure({"dataset": "absent"})
    rest = here.command()[3:] if arguments == ("run",) else []
    command, log = [sys.executable, "-m", "trainmark", *arguments, *rest], tmp_path / "errors"
    with (tmp_path / "host.lock").open("w") as lock, log.open("w") as errors:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = subprocess.Popen(command, cwd=tmp_path, env=here.environment, stderr=errors)
        eventually(lambda: process.poll() is not None or "Waiting for" in log.read_text())
        assert process.poll() is None
        assert "trainmark: " not in log.read_text()
    assert process.wait() != 0  # only now has it looked, and found its input missing
    assert "trainmark: " in log.read_text()
