"""PyTorch: an eager step, with its forward and backward pass compiled under `jit`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from trainmark.job import Job
from trainmark.spec.world import World
from trainmark.worker.keras.engines.base import Engine, Steps
from trainmark.worker.keras.engines.batch_norm import use_kernel
from trainmark.worker.keras.task import Task
from trainmark.worker.observe.profile import Profile
from trainmark.worker.torch.devices import Place, copies_beside_training, queued_copy


class TorchEngine(Engine):
    def __init__(self, job: Job, threads: int) -> None:
        super().__init__(job, threads)
        self._place = Place(job.spec, threads, World())
        self._device, self.accelerator = self._place.device, self._place.accelerator

    def put(self, x: np.ndarray, y: np.ndarray) -> Any:
        return tuple(copies_beside_training(map(np.array, (x, y)), self._device))

    def adopt(self, x: np.ndarray, y: np.ndarray) -> Any:
        return tuple(torch.from_numpy(array).to(self._device) for array in (x, y))

    def training_steps(self, task: Task) -> Steps:
        variables = task.model.trainable_variables
        weights = [variable.value for variable in variables]
        objective = torch.compile(task.objective) if self.cell.jit else task.objective
        if not self.cell.jit:
            use_kernel(task.model, _batch_norm)

        def steps(data: Any, order: np.ndarray) -> Any:
            scores, self.replica_batches = [], [order.shape[1]]
            wait_for_earlier_steps = self._place.bookmark()
            for indices in queued_copy(order, self._device):
                loss, step_scores = objective(*(array.index_select(0, indices) for array in data))
                gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
                with torch.no_grad():
                    task.optimizer.apply(list(gradients), variables)
                scores.append(step_scores.detach())
            wait_for_earlier_steps()  # or streamed pieces would pile up on the device
            return torch.stack(scores)

        return steps

    def test_steps(self, task: Task) -> Steps:
        @torch.no_grad()
        def steps(data: Any, order: np.ndarray) -> Any:
            rows = torch.as_tensor(order, device=self._device)
            return torch.stack([task.test_totals(data[0][i], data[1][i], i >= 0) for i in rows])

        return steps  # type: ignore[no-any-return]

    def fetch(self, pending: list[Any]) -> np.ndarray:
        # The copy waits on the stream that the updates are in.
        return np.asarray(torch.cat(pending).cpu().numpy())

    def snapshot(self, task: Task) -> list[np.ndarray]:
        """A plain Module keeps state that Keras does not see: buffers, and PyTorch's generator."""
        unseen = [*task.model.buffers(), self._generator().get_rng_state()]
        return [*super().snapshot(task), *(np.array(tensor.cpu().numpy()) for tensor in unseen)]

    def restore(self, task: Task, state: list[np.ndarray]) -> None:
        seen = len(task.variables)
        super().restore(task, state[:seen])
        for buffer, value in zip(task.model.buffers(), state[seen:-1], strict=True):
            buffer.copy_(torch.tensor(value))
        self._generator().set_rng_state(torch.tensor(state[-1]))

    def _generator(self) -> Any:
        return torch.cuda if self.accelerator else torch

    def profile(self, work: Callable[[], object]) -> Profile:
        return self._place.profile(work)

    def matmul(self, size: int, dtype: str) -> Callable[[], object]:
        return self._place.matmul(size, dtype)

    def memory_bytes(self) -> float:
        return self._place.memory_bytes()

    def reset_peak_memory(self) -> None:
        self._place.reset_peak_memory()

    def peak_memory_mb(self) -> float | None:
        return self._place.peak_memory_mb()


def _batch_norm(layer: Any, images: Any) -> tuple[Any, Any, Any]:
    """With a momentum of 1, the running statistics come back as those of the batch."""
    mean, variance = torch.zeros_like(layer.gamma.value), torch.ones_like(layer.gamma.value)
    parameters = layer.gamma.value, layer.beta.value, True, 1.0, layer.epsilon
    outputs = torch.nn.functional.batch_norm(images.movedim(3, 1), mean, variance, *parameters)
    return outputs.movedim(1, 3), mean, variance
