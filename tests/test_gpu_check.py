"""benchmarks/gpu_check.py, mostly in an environment that has JAX and NumPy and not even pip."""

import csv
import json
import os
import runpy
import subprocess
import sys
import sysconfig
import tarfile
import venv
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest

from trainmark.paths import ASSETS
from trainmark.records.record import Cost, Evidence, Timing

SCRIPT = ASSETS / "benchmarks/gpu_check.py"
JAX_AND_ITS_NEEDS = ("jax", "numpy", "scipy", "ml_dtypes", "opt_einsum")
PYTORCH_AND_ITS_NEEDS = (
    *("torch", "torch-*", "torchgen", "functorch", "nvidia", "numpy*", "typing_extensions.py"),
    *("sympy", "mpmath", "networkx", "jinja2", "markupsafe", "filelock", "fsspec"),
)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """Runs the script offline, and gives its exit status, its output and its archive's folder."""
    root = tmp_path_factory.mktemp("bare")
    venv.create(root / "venv", symlinks=True)
    (site,) = root.glob("venv/lib/*/site-packages")
    for name in JAX_AND_ITS_NEEDS:
        for part in Path(sysconfig.get_path("purelib")).glob(f"{name}*"):
            (site / part.name).symlink_to(part)
    subprocess.run([sys.executable, SCRIPT, "--save-wheels", root / "wheels"], check=True)
    before = sorted(site.iterdir())

    def run(folder, *arguments):
        command = [root / "venv/bin/python", SCRIPT, "--cpu", "--wheels", root / "wheels"]
        done = subprocess.run(
            [*command, *arguments],
            cwd=folder,
            env={"PATH": os.environ["PATH"], "HOME": str(root)},
            capture_output=True,
            text=True,
        )
        assert sorted(site.iterdir()) == before
        assert (folder / "gpu-check.tar.gz").exists(), done.stderr
        with tarfile.open(folder / "gpu-check.tar.gz") as archive:
            archive.extractall(folder, filter="data")
        return done.returncode, done.stdout + done.stderr, folder / "gpu-check"

    return run


@pytest.mark.slow
def test_the_check_runs_on_a_bare_machine_and_its_archive_can_be_reported(bare, tmp_path):
    status, output, study = bare(tmp_path, "--paths", "oom", "streamed", "jit", "block-lstm")
    assert status == 0, output
    assert "block-lstm, jax: does not apply" in output
    subprocess.run([sys.executable, "-m", "trainmark", "report", study], check=True)
    with (study / "tables/summary.csv").open() as table:
        assert sorted(row["status"] for row in csv.DictReader(table)) == ["ok", "ok", "oom"]
    assert list(study.glob("figures/*.png"))


@pytest.mark.slow
def test_the_native_paths_need_nothing_but_pytorch_and_numpy(tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    for name in PYTORCH_AND_ITS_NEEDS:
        for part in Path(sysconfig.get_path("purelib")).glob(name):
            (site / part.name).symlink_to(part)
    command = [tmp_path / "venv/bin/python", SCRIPT, "--cpu", "--paths", "native-fsdp", "script"]
    done = subprocess.run(
        command, cwd=tmp_path, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True
    )
    assert (done.returncode, "2 of 2 paths passed" in done.stdout) == (0, True), (
        done.stdout + done.stderr
    )


@pytest.mark.slow
def test_paths_that_were_not_reached_are_named_and_fail_the_check(bare, tmp_path):
    status, output, study = bare(tmp_path, "--seconds", "1")
    assert status == 1
    assert "fit, jax: not reached" in output
    assert json.loads((study / "paths.json").read_text())["fit, jax"] == "not reached"


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({}, None),
        ({"to_host_bytes": None}, "evidence: to_host_bytes is unknown"),
        ({"transport": "none"}, "replicas: no all-reduce was seen"),
        ({"replica_batches": [256, 256]}, "replicas: they got [256, 256] rows of 256"),
        ({"feed": "streamed"}, "feed: it was streamed"),
    ],
)
def test_an_ok_record_from_gpus_passes_only_with_all_its_evidence(change, problem):
    paths = runpy.run_path(SCRIPT.with_name("gpu_check_paths.py"))
    trial = paths["PATHS"]["replicas"]
    seen = Evidence(["GPU:0", "GPU:1"], compiled=True, compute_type="float32", rnn_kernel="none")
    traffic = {"to_device_bytes": 0, "to_host_bytes": 8, "transport": "nccl"}
    record = {
        "status": "ok",
        "evidence": asdict(seen) | traffic | {"replica_batches": [128, 128]} | change,
        "cost": asdict(Cost(1000, 10**6, 1e13, device_memory_mb=100, energy_j=400)),
        "timing": asdict(Timing(window_steps=[100], window_s=[1.0])),
        "fingerprint": {"loss": 2.3},
    }
    spec = paths["spec_of"](trial, "jax", "gpu", 2)
    assert list(paths["problems"](trial, spec, record)) == ([problem] if problem else [])


@pytest.mark.parametrize(
    ("step_s", "joules", "problem"),
    [
        (1.02, 105, None),
        (1.05, 100, "Step time of"),
        (1.0, 160, "Energy of"),
        (1.0, None, "Energy of"),
    ],
)
def test_on_a_gpu_a_run_in_turns_must_match_the_run_alone(monkeypatch, step_s, joules, problem):
    monkeypatch.syspath_prepend(ASSETS)
    from benchmarks import gpu_check_series as series
    from benchmarks.gpu_check_paths import PATHS, spec_of

    def record(step_s, joules):
        timing = {"window_steps": [1], "window_s": [step_s]}
        measured = {"cost": {"energy_j": joules}, "history": {"steps": [1]}}
        return {"status": "ok", "timing": timing, **measured}

    bench = SimpleNamespace(
        train=lambda *_: record(1.0, 100), train_in_turns=lambda *_: [record(step_s, joules)] * 2
    )
    monkeypatch.setattr(series, "problems", lambda *_: [])
    trial = PATHS["native-turns"]
    found = series.try_path(bench, trial, spec_of(trial, "torch", "gpu", 1))[2]
    assert [each.startswith(problem) for each in found] == ([True] * 2 if problem else [])
