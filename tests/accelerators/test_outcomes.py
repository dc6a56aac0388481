import sys
from types import SimpleNamespace

import pytest

from trainmark.spec.support import unsupported_reason
from trainmark.worker.outcomes import verdict_on

FAILING = """
import keras, tensorflow as tf
keras.config.enable_traceback_filtering()  # which puts Keras's heading above a layer's error
class Failing(keras.layers.Layer):
    def call(self, x, training=False):
        return {} if training else x
def build(shape, classes):
    steps = [keras.layers.Flatten(), keras.layers.Dense(classes), Failing()]
    return keras.Sequential([keras.Input(shape), *steps])
"""
IN_THE_GRAPH = FAILING.format('tf.debugging.check_numerics(x / 0.0, "the real cause")')
IN_A_LAYER = FAILING.format('float("the real cause")')


@pytest.fixture(scope="module")
def job(workers):
    return workers.job(kind="gpu")


@pytest.mark.parametrize(
    ("message", "memory"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "device"),
        ("failed to synchronize: CUDA_ERROR_OUT_OF_MEMORY: out of memory", "device"),
        ("CUDA error: out of memory", "device"),
        ("HIP out of memory. Tried to allocate 2.00 GiB", "device"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "device"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", "host"),
        ("NCCL error: unhandled cuda error\nLast error:\nFailed to CUDA calloc 64 bytes", "device"),
        ("Failed copying input tensor: Dst tensor is not initialized.", "device"),
        ("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm.", "device"),
        ("FIND was unable to find an engine to execute this computation", "device"),
        ("GET was unable to find an engine to execute this computation", "device"),
        ("Unable to find a valid cuDNN algorithm to run convolution", "device"),
        ("DefaultCPUAllocator: can't allocate memory", "host"),
    ],
)
def test_each_librarys_words_for_out_of_memory_are_known(job, message, memory):
    wrapped = ValueError("cuDNN LSTM failed")
    wrapped.__cause__ = RuntimeError(message)
    for error in (RuntimeError(message), wrapped):
        status, reason = verdict_on(error, job)
        assert status == "oom"
        assert reason.startswith(f"Out of {memory} memory")


@pytest.mark.parametrize(
    "message", ["RESOURCE_EXHAUSTED: x.tmp; No space left on device", "CUBLAS_STATUS_INVALID_VALUE"]
)
def test_other_errors_are_not_taken_for_out_of_memory(job, message):
    assert verdict_on(RuntimeError(message), job) == ("failed", f"RuntimeError: {message}")


@pytest.mark.parametrize(
    ("free", "refusals", "status"), [(1, 0, "oom"), (70, 1, "oom"), (70, 0, "failed")]
)
def test_a_convolution_that_has_no_engine_on_an_empty_card_is_no_lack_of_memory(
    job, monkeypatch, free, refusals, status
):
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        mem_get_info=lambda: (free, 80),
        memory_stats=lambda: {"num_ooms": refusals},
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    error = RuntimeError("FIND was unable to find an engine to execute this computation")
    assert verdict_on(error, job)[0] == status


@pytest.mark.slow
@pytest.mark.parametrize("code", [IN_THE_GRAPH, IN_A_LAYER], ids=["tensorflow", "keras"])
def test_the_reason_is_the_cause_and_not_the_heading_above_it(workers, code):
    record = workers.run("own", **workers.own(code))
    assert record.status == "failed"
    assert "the real cause" in record.reason


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"framework": "tensorflow"}, None),
        ({"framework": "tensorflow", "precision": "mixed_float16", "replicas": 2}, None),
        ({"framework": "tensorflow", "jit": True}, "XLA cannot compile"),
        ({"framework": "torch", "precision": "mixed_float16"}, None),
        ({"framework": "torch", "jit": True}, "leaves cuDNN out"),
        ({"framework": "jax", "jit": True}, None),
        ({"framework": "jax", "jit": True, "precision": "mixed_bfloat16"}, "no half types"),
        ({"framework": "jax", "jit": True, "replicas": 2}, "cannot share"),
    ],
)
def test_cudnn_is_refused_where_keras_would_leave_it_out(workers, settings, words):
    reason = unsupported_reason(workers.job(kind="gpu", rnn_kernel="cudnn", **settings).spec)
    assert reason is None if words is None else words in reason


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["tensorflow", "jax", "torch"])
def test_a_layer_that_cannot_have_cudnn_never_falls_back_in_silence(workers, framework):
    """A CPU stands for any reason that Keras has to leave cuDNN out."""
    past_the_planner = """
from dataclasses import replace
from trainmark.worker.keras import models
from trainmark.worker.keras import rnn_kernels
models.set_kernel = lambda layers, spec: rnn_kernels.set_kernel(
    layers, replace(spec, cell=replace(spec.cell, rnn_kernel="cudnn")))
"""
    settings = {"framework": framework, "jit": framework == "jax"}
    record = workers.run("lstm-small", past_the_planner, batch=4, **settings)
    assert record.status == "unsupported"
    assert "cuDNN cannot run" in record.reason
