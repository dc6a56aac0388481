"""TensorFlow: many steps in one graph call, on one device or under a strategy."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from trainmark.job import Job
from trainmark.machine.gpus import Gpus
from trainmark.spec.world import rank
from trainmark.worker.feed import ALIGNMENT, Feed
from trainmark.worker.keras.engines import tensorflow_ops, tensorflow_profile
from trainmark.worker.keras.engines.base import Engine, Steps
from trainmark.worker.keras.engines.tensorflow_devices import (
    Replicas,
    claim_devices,
    make_strategy,
    why_no_gpu,
)
from trainmark.worker.keras.engines.tensorflow_ops import fuse_batch_norm, fuse_update
from trainmark.worker.keras.task import Task, as_inputs
from trainmark.worker.observe.profile import Profile

_GPU_MEMORY_IF_UNKNOWN = 8 * 2**30
graph_function = partial(tf.function, autograph=False)


class TensorFlowEngine(Engine):
    def __init__(self, job: Job, threads: int) -> None:
        super().__init__(job, threads)
        shape = self.shape
        gpus = claim_devices(shape)
        if shape.kind == "gpu":
            self.require_gpus(len(gpus), why_no_gpu)
            details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
            self.accelerator = " + ".join(sorted({d.get("device_name", "GPU") for d in details}))
            self.require_capability(min(d.get("compute_capability", (0,))[0] for d in details))
        # On by default on recent GPUs, where "float32" would then not be float32.
        tf.config.experimental.enable_tensor_float_32_execution(self.cell.precision == "tf32")
        self.strategy = make_strategy(shape, self.cell.strategy == "mirrored", job.tpu_address)
        self.replicas = self.strategy.num_replicas_in_sync
        self._distributed = self.strategy is not tf.distribute.get_strategy()
        self._devices = [f"/device:{shape.kind.upper()}:0"]
        if self._distributed:
            self.strategy_name = type(self.strategy).__name__
            self._devices = list(self.strategy.extended.worker_devices)
        self._data_devices = self._devices
        if shape.kind == "tpu":  # whose cores run only compiled steps, fed by their host
            self.accelerator, self.data_place = f"TPU ({self.replicas} cores)", "host"
            self._data_devices = [device.rpartition("TPU")[0] + "CPU:0" for device in self._devices]
        self._first_replica = rank() * len(self._devices)
        self._graphs: list[Any] = []
        self._each = Replicas(self.strategy, self._first_replica)

    def scope(self) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = self.strategy.scope()
        return scope

    def compiling(self) -> AbstractContextManager[object]:
        return tensorflow_profile.collecting_graphs(self._graphs)

    def put(self, x: np.ndarray, y: np.ndarray) -> Any:
        return self._placed(x, y, tf.constant)

    def adopt(self, x: np.ndarray, y: np.ndarray) -> Any:
        return self._placed(x, y, _in_place)

    def _placed(self, x: np.ndarray, y: np.ndarray, as_tensor: Callable[[np.ndarray], Any]) -> Any:
        self._samples = [tf.TensorSpec(array.shape[1:], array.dtype) for array in (x, y)]
        if self.shape.kind == "gpu":
            x, y = tensorflow_ops.packed(x), tensorflow_ops.packed(y)
        with tf.device("/device:CPU:0"):  # or each would pass through the first GPU
            on_host = as_tensor(x), as_tensor(y)
        copies = {}
        for device in dict.fromkeys(self._data_devices):
            with tf.device(device):
                copies[device] = tuple(tf.identity(tensor) for tensor in on_host)
        return [copies[device] for device in self._data_devices]

    def training_steps(self, task: Task) -> Steps:
        variables = task.model.trainable_variables

        def gradients(x: Any, y: Any) -> tuple[Any, Any]:
            with tf.GradientTape() as tape:
                loss, scores = task.objective(x, y, self.replicas)
            zero = tf.UnconnectedGradients.ZERO
            weights = [variable.value for variable in variables]  # zeros need TensorFlow's own
            return scores, tape.gradient(loss, weights, unconnected_gradients=zero)

        jit = self.cell.jit and self.shape.kind != "tpu"  # there the strategy compiles the step
        if not self.cell.jit:
            fuse_update(task.optimizer)
            fuse_batch_norm(task.model, widen=self.shape.kind == "cpu")
            if self.shape.kind == "gpu":
                tensorflow_ops.widen_tokens(task.model)
        if jit and self._distributed:  # XLA cannot hold the all-reduce, so the update stays out
            gradients = graph_function(gradients, jit_compile=True)

        def step(x: Any, y: Any, real: Any) -> Any:
            scores, local = gradients(x, y)
            if self.replicas > 1 and self.cell.precision == "mixed_float16":
                local = _overflowing_together(local)
            task.optimizer.apply(local, variables)
            return scores

        whole = jit and not self._distributed
        return self._looped(graph_function(step, jit_compile=True) if whole else step)

    def test_steps(self, task: Task) -> Steps:
        return self._looped(task.test_totals)

    def _looped(self, step: Callable[[Any, Any, Any], Any]) -> Steps:
        share = self.cell.batch // self.replicas
        # An accelerator lags behind the host, so the host's clock cannot time it from inside.
        now = tf.timestamp if self.shape.kind == "cpu" else lambda: tf.constant(0.0)

        def batch_of(data: Any, indices: Any, local: int) -> tuple[Any, Any, Any]:
            with tf.device(self._data_devices[local]):
                if self.replicas > 1:
                    first = (self._first_replica + local) * share
                    indices = indices[first : first + share]
                x, y = (tf.gather(tensor, tf.abs(indices)) for tensor in data[local])
                if self.shape.kind == "gpu":
                    x, y = map(tensorflow_ops.unpacked, (x, y), self._samples)
                return x, y, indices >= 0

        def steps(data: Any, order: Any) -> Any:
            def body(number: Any, scores: Any) -> tuple[Any, Any]:
                indices = tf.gather(order, number)
                batches = [batch_of(data, indices, local) for local in range(len(data))]
                self.replica_batches = [x.shape[0] for x, _, _ in batches]
                return number + 1, scores.write(number, self._summed(step, batches))

            count = tf.shape(order)[0]
            start = 0, tf.TensorArray(tf.float32, count, element_shape=(2,))
            with tf.control_dependencies([started := now()]):
                loop = tf.while_loop(lambda n, _: n < count, body, start, parallel_iterations=1)
            with tf.control_dependencies([loop[0]]):
                return loop[1].stack(), now() - started

        traced: list[Any] = []

        def call(data: Any, order: np.ndarray) -> Any:
            if not traced:  # once, for any number of samples and steps
                signature = tf.nest.map_structure(
                    lambda t: tf.TensorSpec((None, *t.shape[1:]), t.dtype), (data, order)
                )
                traced.append(graph_function(steps).get_concrete_function(*signature))
            return traced[0](data, tf.constant(order))

        return call

    def _summed(self, step: Callable[..., Any], batches: list[tuple[Any, ...]]) -> Any:
        if not self._distributed:
            return step(*batches[0])
        spread = self.strategy.experimental_distribute_values_from_function(
            lambda replica: batches[replica.replica_id_in_sync_group - self._first_replica]
        )
        return self.strategy.reduce("SUM", self.strategy.run(step, spread), axis=None)

    def fetch(self, pending: list[Any]) -> np.ndarray:
        scores = np.concatenate([part.numpy() for part, _ in pending])
        if self.shape.kind != "cpu":  # the scores do not depend on the last update
            for device in self._devices:
                with tf.device(device):
                    tf.raw_ops.SyncDevice()
        return scores

    def busy_s(self, pending: list[Any]) -> float | None:
        """Calling a graph takes 1 to 3 ms, which would make short windows' steps look slower."""
        return sum(float(seconds) for _, seconds in pending) or None

    def batches_for_fit(self, feed: Feed, order: np.ndarray, raw_pixels: bool = False) -> Any:
        """A tf.data pipeline on the host, like the one that Keras makes of arrays."""
        split = feed.split

        def batch(indices: Any) -> tuple[Any, Any]:
            if feed.resident is not None and self.shape.kind == "cpu":
                x, y = (tf.gather(tensor, indices) for tensor in feed.resident[0])
            else:
                x, y = tf.numpy_function(split.take, [indices], [split.x.dtype, split.y.dtype])
                x.set_shape((order.shape[1], *split.x.shape[1:]))
                y.set_shape((order.shape[1], *split.y.shape[1:]))
            return as_inputs(x, raw_pixels), y

        batch = tf.autograph.experimental.do_not_convert(batch)
        # Without its default optimizations, TensorFlow 2.22 can crash as fit drops an iterator.
        return tf.data.Dataset.from_tensor_slices(order).map(batch).prefetch(2)

    def snapshot(self, task: Task) -> list[np.ndarray]:
        return [*super().snapshot(task), self._each.statistics(task)]

    def restore(self, task: Task, state: list[np.ndarray]) -> None:
        super().restore(task, state[:-1])
        self._each.assign_statistics(task, state[-1])
        if self.replicas > 1 and self.cell.loop == "tuned":
            self._each.separate_seeds(task)

    def pool_statistics(self, task: Task) -> None:
        rows = self._each.statistics(task)
        self._each.assign_statistics(task, np.broadcast_to(rows.mean(axis=0), rows.shape))

    def largest_on_any_node(self, values: list[float]) -> list[float]:
        return values if self.shape.nodes == 1 else self._each.largest(values)

    def replicas_agree(self, task: Task) -> bool | None:
        return self._each.agree(task)

    def replica_masks(self, task: Task) -> str:
        return self._each.masks(task)

    def profile(self, work: Callable[[], object]) -> Profile:
        return tensorflow_profile.profile(work, self._graphs)

    def matmul(self, size: int, dtype: str) -> Callable[[], object]:
        with self.scope():
            matrix = tf.Variable(tf.random.uniform((size, size), dtype=dtype))
        product = graph_function(
            lambda: self.strategy.experimental_local_results(
                self.strategy.run(lambda: tf.reduce_max(tf.matmul(matrix, matrix)))
            )
        )
        return lambda: [part.numpy() for part in product()]

    def memory_bytes(self) -> float:
        if self.shape.kind != "gpu":
            return super().memory_bytes()
        return Gpus(len(self._devices)).memory_bytes() or _GPU_MEMORY_IF_UNKNOWN

    def reset_peak_memory(self) -> None:
        for device in self._devices if self.shape.kind == "gpu" else ():
            tf.config.experimental.reset_memory_stats(device)

    def peak_memory_mb(self) -> float | None:
        if self.shape.kind != "gpu":
            return None
        usage = (tf.config.experimental.get_memory_info(device) for device in self._devices)
        return float(max(info["peak"] for info in usage) / 2**20)


def _overflowing_together(gradients: list[Any]) -> list[Any]:
    """Keras lets each replica skip a step by itself, leaving the others to wait for it for ever."""
    values = [getattr(gradient, "values", gradient) for gradient in gradients]
    zero_or_nan = 0.0 * tf.add_n([tf.reduce_sum(each) for each in values])
    first = values[0] + tf.distribute.get_replica_context().all_reduce("SUM", zero_or_nan)
    if isinstance(gradients[0], tf.IndexedSlices):
        first = tf.IndexedSlices(first, gradients[0].indices, gradients[0].dense_shape)
    return [first, *gradients[1:]]


def _in_place(array: np.ndarray) -> Any:
    """tf.constant copies an array twice. Kernels abort on a tensor that is not aligned."""
    if array.ctypes.data % ALIGNMENT:
        return tf.constant(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
