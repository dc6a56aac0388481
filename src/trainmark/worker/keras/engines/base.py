"""What the loop needs of a framework. The defaults are those of one device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from trainmark.job import Job
from trainmark.machine.limits import host_memory_bytes
from trainmark.worker.feed import Feed
from trainmark.worker.keras.task import Task
from trainmark.worker.observe.ceiling import matmul_rate
from trainmark.worker.observe.profile import Profile
from trainmark.worker.outcomes import require_capability, require_devices

# Starts a step for each row of indices into the data. What it returns goes to `Engine.fetch`.
Steps = Callable[[Any, np.ndarray], Any]


class Engine(ABC):
    accelerator: str | None = None  # its model
    replicas = 1  # over all nodes
    replica_batches: list[int] | None = None  # what the tuned step gave each of this node's
    strategy_name = "none"
    data_place = "device"
    compiles_for_data_shape = False

    def __init__(self, job: Job, threads: int) -> None:
        self.cell, self.shape = job.spec.cell, job.spec.shape

    @abstractmethod
    def put(self, x: np.ndarray, y: np.ndarray) -> Any:
        """Copy samples to the device."""

    @abstractmethod
    def training_steps(self, task: Task) -> Steps:
        """Steps that give the batch's mean loss and metric."""

    @abstractmethod
    def test_steps(self, task: Task) -> Steps:
        """Steps that give summed loss and metric, leaving out negative indices."""

    @abstractmethod
    def fetch(self, pending: list[Any]) -> np.ndarray:
        """Wait until the device has finished, updates included, and give a row a step."""

    @abstractmethod
    def profile(self, work: Callable[[], object]) -> Profile: ...

    @abstractmethod
    def matmul(self, size: int, dtype: str) -> Callable[[], object]:
        """A function that multiplies two square matrices on each replica, and waits."""

    @abstractmethod
    def peak_memory_mb(self) -> float | None:
        """Of the fullest accelerator, since `reset_peak_memory`."""

    def adopt(self, x: np.ndarray, y: np.ndarray) -> Any:
        """As `put`, for arrays that nothing else uses, so that a CPU can train on them in place."""
        return self.put(x, y)

    def busy_s(self, pending: list[Any]) -> float | None:
        """From the start of the first step to the end of the last, if it clocks them itself."""
        return None

    def reset_peak_memory(self) -> None:  # noqa: B027
        """Forget what compiling took."""

    def memory_bytes(self) -> float:
        """Of the device that holds the data."""
        return host_memory_bytes()

    def scope(self) -> AbstractContextManager[object]:
        """Variables are made inside this."""
        return nullcontext()

    def compiling(self) -> AbstractContextManager[object]:
        """The first training step is taken inside this."""
        return nullcontext()

    def snapshot(self, task: Task) -> list[np.ndarray]:
        return [np.array(variable.numpy()) for variable in task.variables]

    def restore(self, task: Task, state: list[np.ndarray]) -> None:
        for variable, value in zip(task.variables, state, strict=True):
            variable.assign(value.copy())  # a framework may adopt the array and write into it

    def batches_for_fit(self, feed: Feed, order: np.ndarray, raw_pixels: bool = False) -> Any:
        def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for indices in order:
                x, y = feed.split.take(indices)
                yield x / np.float32(1 if raw_pixels else 255) if x.dtype == np.uint8 else x, y

        return batches()

    def largest_on_any_node(self, values: list[float]) -> list[float]:
        return values

    def pool_statistics(self, task: Task) -> None:  # noqa: B027
        """Before an evaluation, make the replicas one model again."""

    def replicas_agree(self, task: Task) -> bool | None:
        return None

    def replica_masks(self, task: Task) -> str:
        return "none"

    def matmul_rate(self) -> float:
        return self.replicas * matmul_rate(self.shape.kind, self.cell.precision, self.matmul)

    def require_gpus(self, found: int, why: Callable[[], str] = str) -> None:
        require_devices(self.cell, self.shape, found, why)

    def require_capability(self, major: int) -> None:
        require_capability(self.cell, self.accelerator, major)
