import pytest
from support.workers import synthetic

from trainmark.spec.run import Optimizer

pytestmark = pytest.mark.slow

OTHERS = [{"framework": "jax", "jit": True}, {"framework": "torch"}]
MODULE = """
import torch
from torch import nn
def build(shape, classes):
    middle = [nn.Linear(784, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1)]
    return nn.Sequential(nn.Flatten(), *middle, nn.Linear(32, classes))
"""


@pytest.fixture(scope="module")
def mlp(workers):
    return workers.run(steps=20)


@pytest.mark.parametrize(
    "axes",
    [
        OTHERS[0] | {"device_data_mb": 0},
        OTHERS[1],
        OTHERS[0] | {"loop": "fit"},
        OTHERS[1] | {"loop": "fit"},
        OTHERS[1] | {"jit": True},
    ],
    ids=["jax", "torch", "jax-fit", "torch-fit", "torch-compile"],
)
def test_the_frameworks_give_the_same_losses(workers, mlp, axes):
    record = workers.run(steps=20, **axes)
    assert (record.status, record.warnings) == ("ok", [])
    assert record.evidence.compiled == axes.get("jit", False)
    assert record.evidence.devices == ["CPU:0"]
    assert record.curve.loss == pytest.approx(mlp.curve.loss, abs=1e-3)
    assert record.history.val_loss == pytest.approx(mlp.history.val_loss, abs=1e-3)
    assert workers.audit(record, mlp).verdict == "agrees"


@pytest.mark.parametrize(
    ("network", "settings"),
    [
        ("mnist-cnn", {"optimizer": Optimizer("adam", 0.001)}),
        ("lstm-small", {"dataset": synthetic([6, 128]), "optimizer": Optimizer("none", 0.0)}),
    ],
)
def test_the_frameworks_pass_the_audit(workers, network, settings):
    reference = workers.run(network, batch=8, **settings)
    for axes in OTHERS:
        record = workers.run(network, batch=8, **settings, **axes)
        assert (record.status, record.evidence.compute_type) == ("ok", "float32")
        assert workers.audit(record, reference).verdict == "agrees"


def test_jax_scales_a_float16_loss(workers, mlp):
    record = workers.run(steps=20, precision="mixed_float16", **OTHERS[0])
    assert (record.status, record.evidence.compute_type) == ("ok", "float16")
    assert workers.audit(record, mlp).verdict == "agrees"


def test_a_plain_torch_module_learns_in_mixed_precision(workers):
    settings = {"framework": "torch", "precision": "mixed_bfloat16", "samples": (2000, 500)}
    record = workers.run("own", epochs=1, **settings, **workers.own(MODULE))
    assert (record.status, record.evidence.compute_type) == ("ok", "bfloat16")
    assert record.history.val_accuracy[0] > 0.6


def test_what_an_engine_does_not_do_is_unsupported(workers):
    record = workers.run(framework="torch", replicas=2)
    assert record.status == "unsupported"
    assert "one device" in record.reason
