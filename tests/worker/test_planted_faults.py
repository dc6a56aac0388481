"""Each fault is planted in the real worker, and must be caught without being looked for."""

import subprocess
import sys

import pytest
from support.workers import synthetic

from trainmark.machine.limits import usable_cpus
from trainmark.spec.run import Optimizer

SMALL_CNN = {"dataset": synthetic([8, 8, 1], dtype="uint8"), "batch": 16}
LSTM = {"dataset": synthetic([6, 16]), "batch": 8, "optimizer": Optimizer("none", 0.0)}

SUMMED = """
from trainmark.worker.keras.task import Task
averaged = Task.objective
def summed(task, x, y, replicas=1):
    loss, scores = averaged(task, x, y, replicas)
    return loss * replicas, scores
Task.objective = summed
"""
SHARED_MASKS = """
from trainmark.worker.keras.engines.tensorflow_devices import Replicas
Replicas.separate_seeds = lambda *_: None
"""
NO_MIXED_PRECISION = """
import keras
keras.config.set_dtype_policy = lambda policy: None
"""
BLOCK_V2 = """
import tensorflow as tf
from trainmark.worker.keras import block_lstm
block_lstm._in_block_order = lambda gates: gates
tf.raw_ops.BlockLSTM = lambda forget_bias, **rest: tf.raw_ops.BlockLSTMV2(**rest)
"""


@pytest.fixture(scope="module")
def one_replica(workers):
    return workers.run("mnist-cnn", **SMALL_CNN)


def test_honest_replicas_have_their_own_masks_and_pass_the_audit(workers, one_replica):
    two = workers.run("mnist-cnn", replicas=2, **SMALL_CNN)
    assert (two.status, two.evidence.replica_masks) == ("ok", "different")
    assert workers.audit(two, one_replica).verdict == "agrees"


def test_gradients_summed_over_replicas_fail_the_audit(workers, one_replica):
    two = workers.run("mnist-cnn", SUMMED, replicas=2, **SMALL_CNN)
    audit = workers.audit(two, one_replica)
    assert audit.verdict == "disagrees"
    assert "gradients" in audit.detail


def test_shared_dropout_masks_make_a_tuned_run_invalid(workers):
    record = workers.run("mnist-cnn", SHARED_MASKS, replicas=2, **SMALL_CNN)
    assert (record.status, record.reason) == (
        "invalid",
        "Every replica drew the same dropout masks.",
    )


def test_fit_on_two_replicas_drops_jit_and_shares_masks(workers):
    record = workers.run("mnist-cnn", replicas=2, loop="fit", jit=True, **SMALL_CNN)
    assert record.status == "invalid"
    assert record.reason == "jit was asked for, but no compiled code ran."
    assert any("same dropout masks" in warning for warning in record.warnings)


def test_mixed_precision_computed_in_float32_is_invalid(workers):
    record = workers.run(plant=NO_MIXED_PRECISION, precision="mixed_bfloat16")
    assert record.status == "invalid"
    assert record.reason == "mixed_bfloat16 was asked for, but the heavy ops ran in float32."


def test_the_block_lstm_passes_the_audit_and_its_v2_does_not(workers):
    generic = workers.run("lstm-small", rnn_kernel="generic", **LSTM)
    block = workers.run("lstm-small", rnn_kernel="block", **LSTM)
    faulty = workers.run("lstm-small", BLOCK_V2, rnn_kernel="block", **LSTM)
    assert [record.evidence.rnn_kernel for record in (generic, block)] == ["generic", "block"]
    by_hand = 2 * 6 * 4 * 128 * ((16 + 128) + 3 * (128 + 128))
    assert generic.cost.forward_flops == block.cost.forward_flops == by_hand
    assert workers.audit(block, generic).verdict == "agrees"
    assert faulty.fingerprint.loss == pytest.approx(generic.fingerprint.loss, abs=1e-4)
    assert workers.audit(faulty, generic).verdict == "disagrees"


def test_a_busy_process_beside_the_run_is_recorded(workers):
    spin = [sys.executable, "-c", "while True: pass"]
    busy = [subprocess.Popen(spin) for _ in range(len(usable_cpus()))]
    try:
        record = workers.run(seconds=1.0, samples=(3000, 0))
    finally:
        for process in busy:
            process.kill()
            process.wait()
    assert sum(record.timing.window_s[:-1]) < 1.0 <= sum(record.timing.window_s)
    assert record.disturbance.other_cpu_share > 0.2
    assert "Other processes" in workers.summary(record)["warnings"]


@pytest.mark.slow
def test_batch_norm_on_two_replicas_raises_no_alarm(workers):
    one, two = (workers.run("cnn10", replicas=n, steps=2, **SMALL_CNN) for n in (1, 2))
    assert two.history.loss != pytest.approx(one.history.loss, rel=1e-4)
    assert (two.status, workers.audit(two, one).verdict) == ("ok", "agrees")


@pytest.mark.slow
def test_batch_norm_in_low_precision_raises_no_alarm(workers):
    settings = {"dataset": synthetic([16, 16, 3], dtype="uint8"), "steps": 1, "warmup_steps": 1}
    exact = workers.run("cnn10", batch=8, **settings)
    for precision in ("mixed_bfloat16", "mixed_float16"):
        low = workers.run("cnn10", batch=8, precision=precision, **settings)
        assert (low.status, workers.audit(low, exact).verdict) == ("ok", "agrees")
