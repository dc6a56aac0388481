"""The real workflow, from the config to the report, in a folder with a space in its name."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.workflows import Workdir

from trainmark.paths import ASSETS
from trainmark.workflow.starter import start_folder


def jobs(dry_run: str, rule: str) -> int:
    return len(re.findall(rf"^(?:local)?rule {rule}:", dry_run, re.MULTILINE))


def test_a_crash_stops_nothing_else_and_is_all_that_the_next_invocation_trains(tmp_path):
    here = Workdir(tmp_path / "my studies")
    grid = {"network": ["mlp", "flaky"], "device": ["cpu", "gpu"], "batch": 100}
    here.configure({"grid": grid}, networks=here.unreliable_network("crash"))
    hidden = {"CUDA_VISIBLE_DEVICES": "", "PATH": "/usr/bin:/bin"}  # nor is this Python on PATH

    output = here.run(status=1, **hidden)
    crashed, fine = here.records()
    assert (crashed.status, fine.status) == ("failed", "ok")
    assert "SIGABRT" in crashed.reason
    log = here.study.root / crashed.launch.log
    assert re.search(rf"flaky-cpu-b100 repeat 0: failed.*{re.escape(str(log))}\n", output)
    assert log.is_file()
    statuses = {(row["network"], row["device"]): row["status"] for row in here.summary()}
    assert statuses == {
        ("mlp", "cpu"): "ok",
        ("flaky", "cpu"): "failed",
        ("mlp", "gpu"): "skipped",
        ("flaky", "gpu"): "skipped",
    }
    assert here.study.report.is_file()
    assert (fine.launch.runtime, fine.launch.invocation) == ("host", crashed.launch.invocation)

    here.order("behave")
    (here.study.figures / "my-own.png").write_bytes(b"mine")
    output = here.run("--forceall", **hidden)
    new = [record for record in here.records() if record not in (crashed, fine)]
    assert [(r.spec.key, r.status, r.supersedes) for r in new] == [
        (crashed.spec.key, "ok", [crashed.id])
    ]
    assert len(here.records()) == 3
    assert "report.html" in output.rpartition("(100%) done")[2]
    assert (here.study.figures / "my-own.png").read_bytes() == b"mine"
    assert not list(here.study.work.glob("*/job.json"))

    records = here.records()
    assert jobs(here.run("--dry-run", **hidden), "train") == 0
    (here.study.figures / "my-own.png").unlink()
    here.run("--report", "snakemake.html", **hidden)
    assert "Drawn from the stored records" in (here.root / "snakemake.html").read_text()

    here.run("--delete-all-output", **hidden)
    assert not here.study.report.exists()
    assert here.records() == records

    # `figures` needs neither the data, the user's network, a framework nor the GPU library.
    shutil.rmtree(here.root / ".cache")
    (here.root / "flaky.py").unlink()
    for module in ("tensorflow", "keras", "pynvml"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('imported')")
    here.run("figures", PYTHONPATH=str(tmp_path))
    assert here.study.report.is_file()
    assert [row["status"] for row in here.summary()].count("ok") == 2


def test_a_copy_of_the_snakefile_plans_the_same_jobs_from_layered_config(tmp_path):
    here = Workdir(tmp_path).configure()
    shutil.copy(ASSETS / "Snakefile", tmp_path)
    more = "\ufeffstudies:\r\n  tiny:\r\n    grid: {batch: ['50', 1e2]}\r\n    repeats: 2\r\n"
    (tmp_path / "more.yaml").write_bytes(more.encode())
    arguments = ["-n", "--configfile", "more.yaml", "--config", "results=out"]
    output = subprocess.check_output(
        [sys.executable, "-m", "snakemake", *arguments], cwd=here.root, text=True
    )
    assert (jobs(output, "train"), jobs(output, "data"), jobs(output, "report")) == (4, 1, 1)
    assert "out/tiny/report.html" in output
    assert not (tmp_path / "out").exists()


def test_the_default_study_has_a_job_for_each_round_and_none_that_does_nothing(tmp_path):
    start_folder(tmp_path)
    output = Workdir(tmp_path).run("-n", "--config", "runtime=host", CUDA_VISIBLE_DEVICES="")
    counts = dict(re.findall(r"^(\w+) +(\d+)$", output, re.MULTILINE))
    assert counts == {"all": "1", "data": "1", "train_round": "5", "report": "1", "total": "8"}
    assert output.count("\n    mnist-cnn-cpu-x2-b256\n") == 5


@pytest.mark.parametrize("program", ["snakemake", "plan"])
def test_a_mistake_in_the_config_is_one_line_without_a_traceback(tmp_path, program):
    here = Workdir(tmp_path).configure({"epocs": 2})
    plan = [str(Path(sys.executable).with_name("trainmark")), "plan"]
    command = here.command() if program == "snakemake" else plan
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode
    assert ended.stderr.splitlines()[-1] == (
        "trainmark: study 'tiny': unknown key 'epocs'. Did you mean 'epochs'?"
    )
    assert "Traceback" not in ended.stdout + ended.stderr


def test_a_dry_run_for_a_cluster_shows_gpu_requests_on_a_host_without_one(tmp_path):
    slurm = {"partition": "big", "gpu_model": "a100", "mem_mb": 9000}
    devices = {"two": {"kind": "gpu", "replicas": 2, "slurm": slurm}, "cpu": {"kind": "cpu"}}
    grid = {"network": "mlp", "device": ["two", "cpu"], "batch": 100}
    here = Workdir(tmp_path).configure({"grid": grid}, devices=devices)
    output = here.run("-n", "--profile", str(ASSETS / "profiles/slurm"))
    requests = re.findall(r"resources: .*cpus_per_task.*", output)
    cpu, gpu = sorted(requests, key=lambda request: "gres" in request)
    for part in ("slurm_partition=big", "gres=gpu:a100:2", "nodes=1", "mem_mb=9000"):
        assert part in gpu
    assert "runtime=240" in cpu
    assert "mem_mb=0," in cpu


TRAINING = ("train", "train_on_slurm", "train_round", "train_round_on_slurm")
ACCEPTED_LINTS = {
    # The launcher starts the container, as Snakemake has no Podman, Docker or per-rule arguments.
    # The other rules run in trainmark's own locked environment.
    "Specify a conda environment or container for each rule.": {
        *("data", "image", "await_job", "next_wave", "replica_rng", "report", "figures"),
        *TRAINING,
    },
    # A declared log is wiped on each attempt, and its path cannot come from the config. Runs and
    # replica_rng keep their own; the others only print to the terminal.
    "No log directive defined": {*TRAINING, "replica_rng", "await_job", "report", "figures"},
}


def test_snakemake_lint_finds_only_what_is_accepted(tmp_path):
    found: dict[str, set[str]] = {}
    for block in Workdir(tmp_path).run("--lint", status=1).split("Lints for ")[1:]:
        for title in re.findall(r"^\s+\* (.*):$", block, re.MULTILINE):
            found.setdefault(title, set()).add(block.split()[1])
    assert found == ACCEPTED_LINTS


def test_the_launcher_imports_nothing_heavy():
    code = "import sys, trainmark.launch.launcher, trainmark.workflow.script; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not imported & {"pydantic", "pandas", "snakemake", "numpy", "pynvml", "psutil"}
