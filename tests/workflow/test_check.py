"""`trainmark check`, through the real workflow."""

import json
import subprocess
import sys

import pytest
from support.workflows import Workdir

from trainmark.paths import ASSETS, StudyFolder
from trainmark.plan.resolve import resolve_studies
from trainmark.records.read import read_record
from trainmark.study.config import Config
from trainmark.workflow.check import _study

PAIR, GPU = {"kind": "cpu", "replicas": 2}, {"kind": "gpu"}
UNDRAWN = ("--until", "study")


def check(here, *arguments, **variables):
    places = ["-s", ASSETS / "Snakefile", "-d", here.root]
    done = subprocess.run(
        [sys.executable, "-m", "trainmark", "check", *places, *arguments],
        env=here.environment | {"CUDA_VISIBLE_DEVICES": ""} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return done.returncode, done.stdout


def records(here):
    return list(map(read_record, StudyFolder(here.root / "results/check").runs.glob("*/*.json")))


@pytest.mark.slow
def test_it_trains_both_networks_with_an_all_reduce_and_never_trusts_a_stored_run(tmp_path):
    here = Workdir(tmp_path, framework=True).configure(devices={"pair": PAIR, "gpu": GPU})
    status, output = check(here, *UNDRAWN)
    assert (status, output.splitlines()[-1]) == (0, "The check passed: 2 runs ok."), output
    seen = {record.spec.cell.network: record.evidence for record in records(here)}
    assert any("conv" in op.lower() for op in seen["mnist-cnn"].top_ops)
    assert seen["lstm-small"].rnn_kernel == "generic"
    assert all(each.replicas == 2 and each.collective != "none" for each in seen.values())

    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/keras.py").write_text("raise ImportError('it broke since')")
    path = f"{tmp_path / 'broken'}:{ASSETS / 'src'}"
    status, output = check(here, *UNDRAWN, PYTHONPATH=path)
    assert status == 1
    assert "it broke since" in output


def test_a_run_that_the_workflow_would_keep_fails_the_check_unless_it_is_ok(tmp_path):
    here = Workdir(tmp_path).configure()
    diverging = {"grid": {"network": "mlp"}, "optimizer": {"learning_rate": 1e30}}
    status, output = check(
        here, *UNDRAWN, "--config", f"studies={json.dumps({'check': diverging})}"
    )
    assert status == 1
    assert "mlp-cpu-b192: diverged" in output.partition("The check failed:")[2]


def test_a_check_that_measured_nothing_fails(tmp_path):
    status, output = check(Workdir(tmp_path).configure(), "--device", "gpu")
    assert (status, output.splitlines()[-1]) == (1, "The check failed: no profile can run here.")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--config", "run=tiny"], "check sets run itself"),
        (["--device", "gpus"], "unknown device 'gpus'"),
        (["--framework", "mxnet"], "unknown value 'mxnet'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, arguments, words):
    status, output = check(Workdir(tmp_path).configure(), *arguments)
    assert status != 0
    assert words in output


def test_a_local_tpu_is_checked_through_jax_too_and_the_batch_fits_every_profile(tmp_path):
    devices = {
        "five": {"kind": "gpu", "replicas": 5},
        "tpu": {"kind": "tpu"},
        "remote": {"kind": "tpu", "address": "tpu.invalid:8470"},
    }
    studies = {"check": _study(Config(devices=devices), [], [])}
    config = Config(run="check", cache=str(tmp_path), devices=devices, studies=studies)
    cells = [spec.cell for spec in resolve_studies(config)[0].specs]
    assert {(cell.device, cell.framework, cell.batch) for cell in cells} == {
        *((device, "tensorflow", 960) for device in devices),
        ("tpu", "jax", 960),
    }
