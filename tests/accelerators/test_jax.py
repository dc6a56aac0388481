"""JAX's step as it is lowered for accelerators, and as it runs on a mesh of logical CPUs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.workers import synthetic

from trainmark.records.record import Evidence
from trainmark.spec.run import NetworkSpec
from trainmark.worker.observe.evidence import with_profile
from trainmark.worker.observe.profile import Event, Profile
from trainmark.worker.observe.stablehlo import compute_types, library_calls

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[1] / "support" / "jax_lowering.py"
JAX = {"framework": "jax", "jit": True}
NORMALIZED = """
import keras
from keras import layers
def build(shape, classes):
    steps = [layers.Conv2D(4, 7, strides=7), layers.BatchNormalization(), layers.Dropout(0.2)]
    return keras.Sequential([keras.Input(shape), *steps, layers.Flatten(), layers.Dense(classes)])
"""
EVERY_DEVICE_TAKES_ALL = """
import jax
from trainmark.worker.keras.engines.jax_engine import JaxEngine
JaxEngine._jit = lambda self, step, outputs, **options: jax.jit(
    step, in_shardings=self._on_each, out_shardings=outputs, **options)
"""


@pytest.fixture(scope="module")
def plugin(with_cuda_build):
    names = ["jax-cuda12-plugin", "jax-cuda12-pjrt"]
    return with_cuda_build("jax-cuda.txt", names, same_version_as="jaxlib")


@pytest.fixture
def lowered(workers, plugin):
    def program(platform, network, shape=(8, 8, 1), **settings):
        job = workers.job(network, synthetic(shape, train_samples=32), batch=4, **JAX, **settings)
        (path := workers.root / "job.json").write_text(job.to_json())
        command = [sys.executable, SCRIPT, platform, path]
        return job.spec, subprocess.check_output(command, env=os.environ | plugin, text=True)

    return program


@pytest.mark.parametrize("precision", ["float32", "tf32", "mixed_float16"])
def test_a_step_for_cuda_computes_in_the_type_that_was_asked_for(lowered, precision):
    _, program = lowered("cuda", "mnist-cnn", precision=precision)
    assert "stablehlo.convolution" in program
    assert set(compute_types(program, has_tf32=True)) == {precision.removeprefix("mixed_")}


def test_a_step_for_tpus_is_shared_out_in_bfloat16(lowered):
    small = NetworkSpec(args={"depth": 1, "width": 8})
    settings = {"replicas": 2, "precision": "mixed_bfloat16", "definition": small}
    _, program = lowered("tpu", "transformer", **settings)
    assert "mhlo.num_partitions = 2" in program
    assert 'tensor<4xi32> {sdy.sharding = #sdy.sharding<@mesh, [{"batch"}]>}' in program
    types = compute_types(program, has_tf32=False)
    assert types.count("bfloat16") > len(types) / 2


@pytest.mark.parametrize(("asked", "ran"), [("auto", "cudnn"), ("generic", "generic")])
def test_the_recurrent_kernel_is_read_from_a_step_for_cuda(lowered, asked, ran):
    one_layer = NetworkSpec(args={"depth": 1})
    spec, program = lowered("cuda", "lstm-small", (4, 6), rnn_kernel=asked, definition=one_layer)
    nameless = [Event("custom-call", "kernel", "GPU:0", "stream", 0, 1)]
    types, calls = compute_types(program, has_tf32=True), library_calls(program)
    profile = Profile(nameless, ["GPU:0"], types, True, library_calls=calls)
    evidence = with_profile(Evidence(replicas=1), profile, spec, recurrent=True)
    assert (evidence.rnn_kernel, evidence.compute_type) == (ran, "float32")


def test_a_cuda_plugin_that_cannot_start_gives_its_cause(workers, plugin):
    record = workers.finish(workers.job(kind="gpu", **JAX), env=plugin)
    assert record.status == "failed"
    assert "jax sees 0 of 1 GPUs" in record.reason
    assert "Unable to load CUDA" in record.reason


@pytest.mark.parametrize("device_data_mb", [None, 0], ids=["resident", "streamed"])
def test_a_mesh_trains_the_weights_of_one_device(workers, device_data_mb):
    settings = {"epochs": 2, "device_data_mb": device_data_mb, **JAX, **workers.own(NORMALIZED)}
    one, two = (workers.run("own", replicas=n, threads=1, **settings) for n in (1, 2))
    evidence = two.evidence
    assert (two.status, two.warnings, evidence.replicas) == ("ok", [], 2)
    assert (evidence.devices, evidence.replica_batches) == (["CPU:0", "CPU:1"], [16, 16])
    assert (evidence.replicas_agree, evidence.transport) == (True, "local")
    assert two.history.loss == pytest.approx(one.history.loss, rel=1e-4)
    assert two.history.val_loss == pytest.approx(one.history.val_loss, rel=1e-4)
    assert workers.audit(two, one).verdict == "agrees"


def test_a_mesh_whose_devices_each_take_the_whole_batch_is_invalid(workers):
    record = workers.run(plant=EVERY_DEVICE_TAKES_ALL, replicas=2, **JAX)
    assert record.status == "invalid"
    assert record.reason == "Each replica should get 16 samples, but they got 32, 32."
