import json
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from support.workers import synthetic

from trainmark.spec.run import Optimizer
from trainmark.worker.observe.profile import Event, Profile

SCHEDULE = Optimizer("sgd", 0.1, 0.9, reference_batch=64, drop_after=(1, 2))
SETTINGS = {"epochs": 3, "optimizer": SCHEDULE, "samples": (270, 101)}

# Plain Keras on the same batches. Only the initial weights and the order are trainmark's.
REFERENCE = """
import json, sys, keras, numpy as np
from trainmark.worker.keras.models import drawn_from_numpy
x, y, x_test, y_test = (np.load(f"{sys.argv[1]}/{name}.npy")
                        for name in ("x_train", "y_train", "x_test", "y_test"))
with drawn_from_numpy(0):
    model = keras.Sequential([keras.Input((28, 28, 1)), keras.layers.Flatten(),
                              keras.layers.Dense(128, "relu"), keras.layers.Dense(10)])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.SGD(0.05, 0.9), loss, metrics=["accuracy"])
order = np.random.RandomState([0, 1]).permutation(270)[:256]
history = model.fit(x[order] / 255, y[order], 32, shuffle=False, verbose=0).history
test = model.evaluate(x_test[:101] / 255, y_test[:101], verbose=0)
print(json.dumps([*history["loss"], *history["accuracy"], *test]))
"""


@pytest.fixture(scope="module")
def job(workers):
    return workers.job(trace=True, measure_ceiling=True, **SETTINGS)


@pytest.fixture(scope="module")
def plain(workers, job):
    return workers.finish(job)


@pytest.fixture(scope="module")
def fit(workers):
    return workers.run(loop="fit", **SETTINGS)


def scores(record):
    history = record.history
    return history.loss + history.accuracy + history.val_loss + history.val_accuracy


def test_the_first_epoch_and_its_evaluation_match_plain_keras(job, plain):
    output = subprocess.check_output([sys.executable, "-c", REFERENCE, job.data_dir])
    assert scores(plain)[::3] == pytest.approx(json.loads(output), rel=1e-5)


def test_the_history_has_whole_batches_and_the_scheduled_rates(plain):
    assert plain.history.steps == [8, 8, 8]
    assert plain.history.learning_rate == pytest.approx([0.05, 0.005, 0.0005])
    assert sum(plain.timing.window_steps) == 24
    assert sum(plain.history.epoch_s) == pytest.approx(sum(plain.timing.window_s))


def test_the_record_says_what_ran_and_what_it_cost(workers, job, plain):
    evidence, cost = plain.evidence, plain.cost
    assert (plain.status, plain.warnings) == ("ok", [])
    assert (evidence.devices, evidence.compute_type) == (["CPU:0"], "float32")
    assert (evidence.compiled, evidence.collective, evidence.feed) == (False, "none", "device")
    assert any("MatMul" in op for op in evidence.top_ops)
    assert (cost.parameters, cost.forward_flops) == (101_770, 2 * (784 * 128 + 128 * 10))
    assert cost.ceiling_flops_per_s > 0
    assert (cost.device_memory_mb, cost.energy_j) == (None, None)
    assert {"tensorflow", "keras", "python"} <= plain.machine.software.keys()
    assert "ms a step, about" in workers.log(job)


def test_the_trace_holds_the_ops_of_three_steps(job, plain):
    events = json.loads(Path(job.run_dir, "trace.json").read_text())["traceEvents"]
    losses = [e for e in events if e["name"] == "SparseSoftmaxCrossEntropyWithLogits"]
    assert len(losses) == 3
    assert all(e["ph"] == "X" and e["ts"] >= 0 and e["dur"] > 0 for e in losses)


def test_another_process_gives_the_same_losses_whatever_the_warm_up_and_feed(workers, plain):
    other = workers.run(warmup_steps=7, device_data_mb=0, **SETTINGS)
    assert (other.timing.warmup_steps, other.evidence.feed) == (7, "streamed")
    assert scores(other) == scores(plain)


def test_two_compiled_replicas_train_the_same_model(workers, plain):
    two = workers.run(replicas=2, jit=True, **SETTINGS)
    assert two.status == "ok"
    assert scores(two) == pytest.approx(scores(plain), abs=1e-4)
    assert (two.evidence.devices, two.evidence.compiled) == (["CPU:0", "CPU:1"], True)
    assert two.evidence.collective == "CollectiveReduceV2"
    assert two.evidence.replicas_agree
    assert workers.audit(two, plain).verdict == "agrees"


@pytest.mark.slow
@pytest.mark.parametrize("onednn", [True, False])
def test_a_profile_chooses_the_cpu_kernels(workers, onednn):
    record = workers.run(onednn=onednn)
    assert any("_Mkl" in op for op in record.evidence.top_ops) == onednn
    assert record.machine.settings["TF_ENABLE_ONEDNN_OPTS"] == str(int(onednn))


def test_fit_trains_the_same_model(workers, plain, fit):
    assert scores(fit) == pytest.approx(scores(plain), abs=1e-4)
    assert workers.audit(fit, plain).verdict == "agrees"


@pytest.mark.slow
def test_the_fused_adam_update_matches_keras(workers):
    adam = {"optimizer": Optimizer("adam", 0.001), "epochs": 2}
    fused, stock = workers.run(replicas=2, **adam), workers.run(loop="fit", **adam)
    assert "ResourceApplyAdam" in fused.evidence.top_ops
    assert scores(fused) == pytest.approx(scores(stock), abs=1e-4)


NORMALIZED = """
import keras
from keras import layers
def build(shape, classes):
    steps = [layers.Conv2D(4, 14, strides=14), layers.BatchNormalization(momentum=0.5)]
    steps += [layers.ReLU(), layers.BatchNormalization(scale=False), layers.Flatten()]
    steps += [layers.BatchNormalization()]
    return keras.Sequential([keras.Input(shape), *steps, layers.Dense(classes)])
"""
EVERY_OP = "from trainmark.worker.observe import profile; profile.TOP_OPS = 1000"


@pytest.mark.parametrize("onednn", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_fused_batch_norm_and_its_moving_statistics_match_keras(workers, onednn):
    # A channel has 16 values in a batch, so Bessel's correction would show in the test loss.
    settings = {"batch": 4, "steps": 8, "onednn": onednn, **workers.own(NORMALIZED)}
    fused, stock = (workers.run("n", EVERY_OP, loop=loop, **settings) for loop in ("tuned", "fit"))
    ran = [any("FusedBatchNormGrad" in op for op in r.evidence.top_ops) for r in (fused, stock)]
    assert ran == [True, False]
    assert scores(fused) == pytest.approx(scores(stock), abs=1e-4)
    assert workers.audit(fused, stock).verdict == "agrees"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_only_the_tuned_loop_changes_the_allocator_and_its_record_says_so(plain, fit):
    assert plain.machine.settings["MALLOC_MMAP_MAX_"] == "0"
    assert not any(name.startswith("MALLOC") for name in fit.machine.settings)


def test_a_built_in_network_gets_the_threads_that_any_other_gets(workers, plain):
    recurrent = workers.run("gru", dataset=synthetic([4, 8]), steps=1)
    assert plain.machine.settings == recurrent.machine.settings
    assert int(plain.machine.settings["TF_NUM_INTEROP_THREADS"]) == plain.machine.threads


@pytest.mark.slow
def test_fit_under_a_strategy_survives_dropping_iterators_that_are_still_reading(workers):
    code = """
    import keras
    def build(shape, classes):
        steps = [keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(classes)]
        return keras.Sequential([keras.Input(shape), *steps])
    """
    data = {"dataset": synthetic([200, 750], train_samples=192), "samples": (192, 0)}
    settings = {"loop": "fit", "strategy": "mirrored", "onednn": True, "epochs": 20}
    assert workers.run("wide", **data, **settings, **workers.own(code)).status == "ok"


def test_float16_is_computed_with_a_scaled_loss(workers, plain):
    half = workers.run(precision="mixed_float16", replicas=2, **SETTINGS)
    assert (half.status, half.evidence.compute_type) == ("ok", "float16")
    assert half.history.loss == pytest.approx(plain.history.loss, rel=0.01)
    assert workers.audit(half, plain).verdict == "agrees"


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_its_timings(workers):
    record = workers.run(optimizer=Optimizer("sgd", 1e30), epochs=50)
    assert record.status == "diverged"
    assert record.history.loss == [None]
    assert record.timing.window_s


def test_a_run_counted_in_steps_has_a_loss_curve(workers):
    record = workers.run(steps=203, samples=(3000, 0))
    assert record.history.steps == [93, 93, 17]
    assert record.history.val_loss == [None] * 3
    assert record.curve.step == [*range(3, 203, 3), 203]
    assert record.curve.loss[-1] < record.curve.loss[0] / 2


@pytest.mark.parametrize("kind", ["gpu", "tpu"])
def test_missing_hardware_is_never_replaced_by_the_cpu(workers, kind):
    job = workers.job(kind=kind, jit=kind == "tpu")
    record = workers.finish(job, env={"CUDA_VISIBLE_DEVICES": ""})
    assert record.status == "failed"
    assert "Given less hardware than asked" in record.reason
    assert record.timing.window_s == []


def test_an_allocation_that_cannot_be_met_is_out_of_memory(workers):
    code = """
    import keras
    def build(shape, classes):
        steps = [keras.layers.UpSampling2D(40_000), keras.layers.GlobalMaxPooling2D()]
        return keras.Sequential([keras.Input(shape), *steps, keras.layers.Dense(classes)])
    """
    record = workers.run("huge", **workers.own(code))
    assert record.status == "oom"
    assert "host memory" in record.reason


@pytest.mark.slow
def test_streaming_holds_no_more_memory_for_more_data(workers):
    def peak_mb(samples):
        data = synthetic([64, 256], train_samples=samples)
        settings = {"dataset": data, "samples": (samples, 0), "device_data_mb": 0, "epochs": 1}
        return workers.run(batch=64, **settings).cost.host_memory_mb

    # 256 MB against 1,280 MB
    assert peak_mb(20_480) - peak_mb(4096) < 200


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["tensorflow", "jax", "torch"])
def test_resident_data_is_held_once_even_while_it_loads(workers, framework):
    def peak_mb(samples):
        data = synthetic([64, 256], train_samples=samples)
        settings = {"dataset": data, "samples": (samples, 0), "steps": 2, "framework": framework}
        record = workers.run(batch=64, jit=framework == "jax", **settings)
        assert record.evidence.feed == "device"
        return record.cost.host_memory_mb

    assert peak_mb(20_480) - peak_mb(4096) < 1.3 * 1024  # for 1,024 MB more data


def test_an_op_is_not_charged_with_the_ops_that_it_calls():
    def event(op, start, duration):
        return Event(op, op, "host", "main", start, duration)

    events = [event("linear", 0, 10), event("mm", 1, 8), event("relu", 10, 10)]
    assert Profile(events, [], [], False).top_ops() == {"relu": 0.5, "mm": 0.4, "linear": 0.1}
