"""What the engines do differently on a GPU must compute the same, which a CPU can show."""

import json
import subprocess
import sys

import pytest
from support.workers import synthetic

from trainmark.spec.run import NetworkSpec

pytestmark = pytest.mark.slow

AS_ON_A_GPU = """
from dataclasses import replace
from trainmark.worker.keras.engines.tensorflow_engine import TensorFlowEngine as Engine
start = Engine.__init__
def started(self, *args):
    start(self, *args)
    self.shape = replace(self.shape, kind="gpu")
Engine.__init__ = started
Engine.reset_peak_memory = Engine.peak_memory_mb = lambda self: None  # a CPU counts neither
"""
PIECES = """
import json, numpy as np, tensorflow as tf
from trainmark.spec.run import Shape
from trainmark.worker.keras.engines import tensorflow_devices, tensorflow_profile
from trainmark.worker.keras.engines import tensorflow_ops
tensorflow_devices.claim_devices(Shape("cpu", replicas=2))
bits, same = np.random.default_rng(0).integers(0, 256, 4000, np.uint8), []
for dtype in ("uint8", "int16", "float16", "int32", "float32", "int64", "float64"):
    for shape in ((), (3,), (5, 3)):
        array = np.resize(bits.view(dtype), (9, *shape))
        rows = tf.gather(tensorflow_ops.packed(array), [7, 0])
        batch = tensorflow_ops.unpacked(rows, tf.TensorSpec(shape, dtype)).numpy()
        same.append(batch.shape == (2, *shape) and batch.tobytes() == array[[7, 0]].tobytes())

@tf.function(autograph=False)
def step(data, indices):
    with tf.device("/CPU:1"):
        return tf.gather(data, indices, name="batch")
graphs = []
with tensorflow_profile.collecting_graphs(graphs):
    step(tf.zeros((9, 4)), tf.constant([1]))
nodes = [node for graph in graphs for part in graph.partition_graphs for node in part.node]
edges = [node.attr["tensor_name"].s.decode() for node in nodes if node.op == "_Recv"]
print(json.dumps({
    "same": same,
    "users": [tensorflow_profile.user_of(edge, nodes) for edge in edges],
    "all_reduce": [tensorflow_devices.all_reduce(Shape(kind)).implementation.name
                   for kind in ("gpu", "cpu")],
}))
"""


@pytest.fixture(scope="module")
def pieces():
    return json.loads(subprocess.check_output([sys.executable, "-c", PIECES]))


def test_packed_samples_of_any_type_come_back_bit_for_bit(pieces):
    assert pieces["same"] == [True] * 21


def test_a_copy_between_devices_is_traced_to_the_op_that_it_feeds(pieces):
    assert "GatherV2 (batch)" in pieces["users"]


def test_gpus_on_several_nodes_ask_for_nccl(pieces):
    assert pieces["all_reduce"] == ["NCCL", "AUTO"]


@pytest.mark.parametrize(
    "settings",
    [
        {"network": "mlp", "dataset": synthetic([5, 5, 1], dtype="uint8"), "replicas": 2},
        {
            "network": "transformer",
            "dataset": synthetic([7], dtype="int32"),
            "definition": NetworkSpec(args={"depth": 1, "width": 8}),
        },
    ],
    ids=["pixels", "tokens"],
)
def test_tensorflows_gpu_step_gives_the_losses_of_its_cpu_step(workers, settings):
    plain, packed = (workers.run(plant=plant, epochs=1, **settings) for plant in ("", AS_ON_A_GPU))
    assert (plain.status, packed.status) == ("ok", "ok")
    for score in ("loss", "accuracy", "val_loss", "val_accuracy"):
        assert getattr(packed.history, score) == pytest.approx(getattr(plain.history, score))


def test_pytorchs_fused_batch_norm_and_its_moving_statistics_match_keras(workers):
    code = """
    import keras
    from keras import layers
    def build(shape, classes):
        steps = [layers.Conv2D(4, 14, strides=14), layers.BatchNormalization(momentum=0.5)]
        steps += [layers.Flatten(), layers.Dense(classes)]
        return keras.Sequential([keras.Input(shape), *steps])
    """
    every_op = "from trainmark.worker.observe import profile; profile.TOP_OPS = 1000"
    settings = {"framework": "torch", "batch": 4, "epochs": 1, **workers.own(code)}
    fused, stock = (workers.run("n", every_op, loop=loop, **settings) for loop in ("tuned", "fit"))
    assert ["aten::native_batch_norm" in r.evidence.top_ops for r in (fused, stock)] == [
        True,
        False,
    ]
    assert fused.history.loss == pytest.approx(stock.history.loss, abs=1e-4)
    assert fused.history.val_loss == pytest.approx(stock.history.val_loss, abs=1e-4)
