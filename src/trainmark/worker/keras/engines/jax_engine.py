"""JAX: one compiled step, dispatched ahead of the devices, with its state donated.

Several devices form a mesh. Each holds all weights and data, and takes its rows of a batch's
indices. XLA derives the all-reduce, so the step computes just what it does on one device.
"""

import logging
import tempfile
from collections.abc import Callable
from dataclasses import replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import jax
import keras
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trainmark.job import Job
from trainmark.worker.keras.engines.base import Engine, Steps
from trainmark.worker.keras.task import Task
from trainmark.worker.observe import stablehlo
from trainmark.worker.observe.profile import Profile
from trainmark.worker.observe.xplane import parsed_by_jax, read_xplane
from trainmark.worker.outcomes import Unsupported, cause_in


class JaxEngine(Engine):
    compiles_for_data_shape = True

    def __init__(self, job: Job, threads: int) -> None:
        super().__init__(job, threads)
        if job.tpu_address:
            raise Unsupported("JAX runs on the TPU's own host. Remove the profile's address.")
        found, why = _local_devices(self.shape.kind)
        self.require_gpus(len(found), lambda: why)
        self._devices = found[: self.shape.replicas]
        self.replicas, self._has_tf32 = len(self._devices), False
        if self.shape.kind != "cpu":
            self.accelerator = " + ".join(sorted({d.device_kind for d in self._devices}))
        if self.shape.kind == "gpu":
            major = min(int(float(device.compute_capability)) for device in self._devices)
            self.require_capability(major)
            self._has_tf32 = major >= 8
        if self.replicas > 1:
            self.strategy_name = "Mesh"
        if self.replicas > 1 and self.shape.kind == "tpu":
            keras.config.disable_flash_attention()  # a Pallas kernel, which XLA cannot share out
        mesh = Mesh(np.array(self._devices), ("batch",))
        self._on_each = NamedSharding(mesh, PartitionSpec())
        self._shared_out = NamedSharding(mesh, PartitionSpec("batch"))
        if not self.cell.precision.startswith("mixed"):  # the default is TF32, or a TPU's bfloat16
            exactness = "tensorfloat32" if self.cell.precision == "tf32" else "highest"
            jax.config.update("jax_default_matmul_precision", exactness)
        self.traced: Any = None  # the tuned step
        self._scratch_bytes: int | None = None

    def put(self, x: np.ndarray, y: np.ndarray) -> Any:
        return self.adopt(np.array(x), np.array(y))

    def adopt(self, x: np.ndarray, y: np.ndarray) -> Any:
        return jax.block_until_ready(jax.device_put((x, y), self._on_each, may_alias=True))

    def training_steps(self, task: Task) -> Steps:
        model, optimizer = task.model, task.optimizer
        groups = model.trainable_variables, model.non_trainable_variables, optimizer.variables

        def objective(weights: Any, others: Any, slots: Any, x: Any, y: Any) -> Any:
            with _with_values(groups, (weights, others, slots)) as scope:
                loss, scores = task.objective(x, y)
            return loss, (scores, [scope.get_current_value(variable) for variable in groups[1]])

        def step(state: Any, data: Any, indices: Any) -> tuple[Any, Any, Any]:
            x, y = (array[indices] for array in data)
            gradients, (scores, others) = jax.grad(objective, has_aux=True)(*state, x, y)
            weights, slots = optimizer.stateless_apply(state[2], gradients, state[0])
            # Where XLA leaves a value of each sample shows where it put the samples.
            return (weights, others, slots), scores, x.reshape(len(x), -1)[:, 0]

        compiled = self._jit(step, (self._on_each, self._on_each, None), donate_argnums=0)

        def steps(data: Any, order: np.ndarray) -> Any:
            state, scores = jax.device_put(_values(groups), self._on_each), []
            rows = order.astype(np.int32)
            if self.traced is None:
                self.traced = compiled.trace(state, data, rows[0])
            for indices in rows:
                state, step_scores, samples = compiled(state, data, indices)
                scores.append(step_scores)
            for variables, values in zip(groups, state, strict=True):
                for variable, value in zip(variables, values, strict=True):
                    variable.assign(value)
            self.replica_batches = [len(shard.data) for shard in samples.addressable_shards]
            return scores

        return steps

    def test_steps(self, task: Task) -> Steps:
        groups = (task.model.variables,)

        def step(state: Any, data: Any, indices: Any) -> Any:
            with _with_values(groups, state):
                return task.test_totals(data[0][indices], data[1][indices], indices >= 0)

        compiled = self._jit(step, self._on_each)

        def steps(data: Any, order: np.ndarray) -> Any:
            state = jax.device_put(_values(groups), self._on_each)
            return [compiled(state, data, indices) for indices in order.astype(np.int32)]

        return steps

    def _jit(self, step: Callable[..., Any], outputs: Any, **options: Any) -> Any:
        inputs = self._on_each, self._on_each, self._shared_out
        return jax.jit(step, in_shardings=inputs, out_shardings=outputs, **options)

    def fetch(self, pending: list[Any]) -> np.ndarray:
        # A step is one program, so its scores are ready on a device only when its update is.
        scores = [step for part in pending for step in part]
        jax.block_until_ready(scores[-1])
        return np.stack(jax.device_get(scores))

    def replicas_agree(self, task: Task) -> bool | None:
        if self.replicas == 1:
            return None
        copies = (variable.value.addressable_shards for variable in task.model.trainable_variables)
        sums = np.array([[np.abs(np.asarray(c.data)).sum() for c in each] for each in copies])
        return bool(np.allclose(sums, sums[:, :1], rtol=1e-5, atol=0))

    def profile(self, work: Callable[[], object]) -> Profile:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder, profiler_options=options):
                work()
            trace = read_xplane(parsed_by_jax(next(Path(folder).rglob("*.xplane.pb"))))
        program = self.traced.lower().as_text() if self.traced else ""
        return replace(
            trace,
            compute_types=stablehlo.compute_types(program, self._has_tf32),
            library_calls=stablehlo.library_calls(program),
        )

    def matmul(self, size: int, dtype: str) -> Callable[[], object]:
        matrix = jax.random.uniform(jax.random.key(0), (size, size), dtype)
        copies, product = [jax.device_put(matrix, d) for d in self._devices], jax.jit(jax.numpy.dot)
        return lambda: jax.block_until_ready([product(copy, copy) for copy in copies])

    def _memory(self, name: str) -> list[int]:
        return [(device.memory_stats() or {}).get(name, 0) for device in self._devices]

    def memory_bytes(self) -> float:
        return min(self._memory("bytes_limit")) or super().memory_bytes()

    def reset_peak_memory(self) -> None:
        """JAX cannot reset its peak, which compiling has set. XLA's plan of the step stands in."""
        if self.accelerator and self.traced and self._scratch_bytes is None:
            self._scratch_bytes = self.traced.lower().compile().memory_analysis().temp_size_in_bytes

    def peak_memory_mb(self) -> float | None:
        if self._scratch_bytes is None:
            return None
        return (max(self._memory("bytes_in_use")) + self._scratch_bytes) / 2**20


def _local_devices(kind: str) -> tuple[list[Any], str]:
    """And if there are none, why. A plugin that cannot load its libraries only logs that."""
    complaints = BufferingHandler(capacity=1000)
    logging.getLogger("jax").addHandler(complaints)
    try:
        return jax.local_devices(backend=kind), ""
    except RuntimeError as error:
        causes = [record.exc_info[1] for record in complaints.buffer if record.exc_info]
        return [], cause_in(str(causes[0] if causes else error))
    finally:
        logging.getLogger("jax").removeHandler(complaints)


def _values(groups: tuple[list[Any], ...]) -> tuple[list[Any], ...]:
    return tuple([variable.value for variable in variables] for variables in groups)


def _with_values(groups: tuple[list[Any], ...], state: Any) -> Any:
    pairs = [pair for both in zip(groups, state, strict=True) for pair in zip(*both, strict=True)]
    return keras.StatelessScope(pairs, collect_losses=True)
