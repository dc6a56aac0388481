"""TensorFlow's devices and strategy for a profile, and what its replicas each keep."""

import json
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainmark.machine.programs import ask
from trainmark.spec.errors import UserError
from trainmark.spec.run import Shape
from trainmark.spec.world import World
from trainmark.worker.keras.models import every_layer
from trainmark.worker.keras.task import Task
from trainmark.worker.memory_cap import share_of_gpu

_SEED_STRIDE = 1_000_003


def claim_devices(shape: Shape) -> list[Any]:
    """Make only the profile's devices exist, and give the GPUs found among them."""
    gpus = tf.config.list_physical_devices("GPU")[: shape.replicas if shape.kind == "gpu" else 0]
    tf.config.set_visible_devices(gpus, "GPU")
    for gpu in gpus if share_of_gpu(shape) else ():
        capped = tf.config.LogicalDeviceConfiguration(memory_limit=shape.memory_mb)
        tf.config.set_logical_device_configuration(gpu, [capped])
    if shape.kind == "cpu" and (shape.replicas or 1) > 1:
        logical = [tf.config.LogicalDeviceConfiguration()] * (shape.replicas or 1)
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], logical
        )
    return list(gpus)


def why_no_gpu() -> str:
    """TensorFlow names the library that it missed only in a verbose log, and only as it starts."""
    if not tf.test.is_built_with_gpu_support():
        return "This is its CPU build. Install tensorflow[and-cuda], or use a container."
    program = "import tensorflow as tf; tf.config.list_physical_devices()"
    verbose = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "dso_loader=1"}
    log = ask([sys.executable, "-P", "-c", program], seconds=300, environment=verbose).errors
    if missed := re.findall(r"Could not load dynamic library '(.+?)'; dlerror: ([^;\n]+)", log):
        return " ".join(f"It could not load {name} ({cause})." for name, cause in missed)
    refusal = re.search(r"(failed call to cuInit|Ignoring visible gpu device).*", log)
    return refusal[0] if refusal else ""


def make_strategy(shape: Shape, mirrored: bool, tpu_address: str | None) -> Any:
    if shape.kind == "tpu":
        return _tpu_strategy(shape, tpu_address)
    devices = [f"/device:{shape.kind.upper()}:{index}" for index in range(shape.replicas or 1)]
    if shape.nodes > 1:
        if shape.kind == "cpu" and len(devices) > 1:
            raise UserError("Across nodes TensorFlow has one CPU replica a node. Set replicas: 1.")
        world = World.here()
        task = {"type": "worker", "index": world.rank}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": world.peers}, "task": task})
        return tf.distribute.MultiWorkerMirroredStrategy(communication_options=all_reduce(shape))
    if len(devices) > 1 or mirrored:
        return tf.distribute.MirroredStrategy(devices)
    return tf.distribute.get_strategy()


def all_reduce(shape: Shape) -> Any:
    """Left to itself, TensorFlow passes gradients round a ring over gRPC, even between GPUs."""
    kinds = tf.distribute.experimental.CommunicationImplementation
    chosen = kinds.NCCL if shape.kind == "gpu" else kinds.AUTO
    return tf.distribute.experimental.CommunicationOptions(implementation=chosen)


def _tpu_strategy(shape: Shape, address: str | None) -> Any:
    # Without "local" or a grpc:// address, the resolver asks a cloud metadata server.
    target = f"grpc://{address.removeprefix('grpc://')}" if address else "local"
    if not address and not tf.config.list_physical_devices("TPU"):
        raise UserError(
            "Given less hardware than asked: TensorFlow sees no TPU. It needs the tpu image, or "
            "tensorflow-tpu on the host."
        )
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(target)
    if address:
        tf.config.experimental_connect_to_cluster(resolver)
    topology = tf.tpu.experimental.initialize_tpu_system(resolver)
    cores = topology.num_tasks * topology.num_tpus_per_task
    if cores < (shape.replicas or 1):
        raise UserError(f"Given less hardware than asked: {cores} of {shape.replicas} TPU cores.")
    chosen = shape.replicas and tf.tpu.experimental.DeviceAssignment.build(
        topology, num_replicas=shape.replicas
    )
    return tf.distribute.TPUStrategy(resolver, experimental_device_assignment=chosen)


class Replicas:
    def __init__(self, strategy: Any, first: int) -> None:
        """`first` is the number, among all nodes' replicas, of this node's first."""
        self._strategy, self._first = strategy, first
        self._count = strategy.num_replicas_in_sync
        self._gather_statistics: Callable[[], np.ndarray] | None = None
        self._share = self._on_each(tf.identity)

    def largest(self, values: list[float]) -> list[float]:
        return list(self._share(tf.constant(np.array(values, np.float64))).max(axis=0).tolist())

    def statistics(self, task: Task) -> np.ndarray:
        """Batch norm's moving ones, a row a replica; empty if there is nothing to tell apart."""
        if self._count == 1 or not _statistics(task):
            return np.zeros((1, 0), np.float32)
        if self._gather_statistics is None:
            self._gather_statistics = self._on_each(lambda: tf.concat(_statistics(task), 0))
        return self._gather_statistics()

    def assign_statistics(self, task: Task, rows: np.ndarray) -> None:
        start = 0
        for variable in _statistics(task) if rows.size else []:
            end = start + variable.shape[0]
            for replica, copy in self._copies(variable):
                copy.assign(rows[replica, start:end])
            start = end

    def separate_seeds(self, task: Task) -> None:
        """Keras mirrors its seeds like any variable, which gives every replica the same masks."""
        for seeds in task.seed_generators:
            for replica, copy in self._copies(seeds.state.value):
                copy.assign_add([replica * _SEED_STRIDE, 0])

    def agree(self, task: Task) -> bool | None:
        if self._count == 1:
            return None
        variables = task.model.trainable_variables
        sums = self._on_each(lambda: tf.stack([tf.norm(v.value, 1) for v in variables]))()
        return bool(np.allclose(sums, sums[0], rtol=1e-5, atol=0))

    def masks(self, task: Task) -> str:
        used = [seeds for seeds in task.seed_generators if seeds.state.numpy()[1]]
        if self._count == 1 or not used:
            return "none"
        draws = self._on_each(
            lambda: tf.stack([keras.random.uniform((4,), seed=seeds) for seeds in used])
        )()
        distinct = (len(np.unique(draws[:, n], axis=0)) for n in range(len(used)))
        return "different" if min(distinct) == self._count else "same"

    def _copies(self, variable: Any) -> list[tuple[int, Any]]:
        return list(enumerate(self._strategy.experimental_local_results(variable), self._first))

    def _on_each(self, look: Callable[..., Any]) -> Callable[..., np.ndarray]:
        @tf.function(autograph=False)
        def gathered(*args: Any) -> Any:
            rows = self._strategy.run(lambda *values: look(*values)[None], args)
            return self._strategy.gather(rows, axis=0)

        return lambda *args: gathered(*args).numpy()


def _statistics(task: Task) -> list[Any]:
    norms = (x for x in every_layer(task.model) if isinstance(x, keras.layers.BatchNormalization))
    return [variable.value for x in norms for variable in (x.moving_mean, x.moving_variance)]
