"""TensorFlow's GPU step, checked against the kernels that its CUDA build registers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.workers import synthetic

from trainmark.networks.catalog import BUILTIN
from trainmark.spec.run import NetworkSpec, Optimizer

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[1] / "support" / "gpu_kernels.py"
TYPES = ("uint8", "int32", "float32")
# Fewer and narrower layers of the same kinds, so that tracing is quick.
SMALLER = {
    "wrn-28-10": {"blocks": 2, "width": 1},
    "transformer": {"depth": 1, "width": 8},
    **{f"lstm-{size}": {"depth": 2} for size in ("small", "medium", "large")},
}
SETTINGS = {
    "mnist-cnn float16": {"precision": "mixed_float16"},
    "cnn10 bfloat16": {"precision": "mixed_bfloat16", "optimizer": Optimizer("adam", 0.001)},
    "gru generic": {"rnn_kernel": "generic"},
    "lstm-small block": {"rnn_kernel": "block"},
    "transformer tokens": {"dataset": synthetic([8], dtype="int32", train_samples=32)},
}
CASES = [*(f"{network} {dtype}" for network in BUILTIN for dtype in TYPES), *SETTINGS]
# cuDNN takes a mask as lengths in host memory, and Keras asserts there that none is zero.
CUDNN_MASK = [
    "Const of string has no GPU kernel.",
    "ExpandDims of int32 takes values of the batch to the host.",
    "Less of int32 takes values of the batch to the host.",
    "Sum of int32 takes values of the batch to the host.",
]


@pytest.fixture(scope="module")
def cuda_build(with_cuda_build):
    return with_cuda_build("cuda.txt", ["tensorflow"], same_version_as="tensorflow-cpu")


@pytest.fixture(scope="module")
def examine(workers, cuda_build):
    def job_file(case):
        network, variant = case.split()
        dtype = variant if variant in TYPES else "float32"
        settings = {"dataset": synthetic([8, 8, 1], dtype=dtype, train_samples=32)}
        settings |= SETTINGS.get(case, {})
        smaller = NetworkSpec(args=SMALLER.get(network, {}))
        path = workers.root / f"{case}.json"
        path.write_text(workers.job(network, batch=4, definition=smaller, **settings).to_json())
        return path

    def results(cases, *flags):
        command = [sys.executable, SCRIPT, *map(job_file, cases), *flags]
        output = subprocess.check_output(command, env=os.environ | cuda_build, text=True)
        return dict(zip(cases, json.loads(output.splitlines()[-1]), strict=True))

    return results


@pytest.fixture(scope="module")
def traced(examine):
    return examine(CASES)


@pytest.mark.parametrize("case", CASES)
def test_no_op_of_a_step_falls_back_to_the_host(traced, case):
    masked = case.startswith("gru") and case != "gru generic"
    assert traced[case]["findings"] == (CUDNN_MASK if masked else [])


@pytest.mark.parametrize(
    ("case", "op", "expected"),
    [
        ("cnn10 uint8", "FusedBatchNormGradV3", True),
        ("cnn10 bfloat16", "FusedBatchNormGradV3", True),
        ("lstm-large float32", "CudnnRNNBackpropV3", True),
        ("lstm-small block", "BlockLSTMGrad", True),
        ("gru float32", "CudnnRNNV3", True),
        ("gru generic", "CudnnRNNV3", False),
    ],
)
def test_a_step_holds_the_kernel_that_was_asked_for(traced, case, op, expected):
    assert (op in traced[case]["ops"]) == expected


def test_a_plain_gather_of_pixels_or_labels_is_caught(examine):
    found = examine(["mlp uint8"], "--unpacked")["mlp uint8"]["findings"]
    assert "GatherV2 of uint8/int64/int32 has no GPU kernel." in found
    assert "The int32 dataset is pinned to the host." in found


def test_a_cuda_library_that_does_not_load_is_named(workers, cuda_build):
    record = workers.finish(workers.job(kind="gpu"), env=cuda_build)
    assert record.status == "failed"
    assert "It could not load libcu" in record.reason
