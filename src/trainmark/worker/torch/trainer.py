"""Windows of steps and of test batches: this rank's tensors, and the scores over all ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import distributed

from trainmark.spec.run import RunSpec
from trainmark.worker.feed import Feed
from trainmark.worker.torch.calling import Tensor
from trainmark.worker.torch.devices import Place, copies_beside_training, queued_copy
from trainmark.worker.torch.objective import Objective
from trainmark.worker.torch.samples import Samples
from trainmark.worker.torch.step import Step
from trainmark.worker.torch.widths import trimmed, trims_padding
from trainmark.worker.workload import Clock, OnWindow

# Several small steps are gathered and converted at once, while that stays in the cache.
_CHUNK_BYTES, _MOST_STEPS_A_CHUNK = 2**20, 32


class Holder:
    data_place = "device"
    compiles_for_data_shape = False

    def __init__(self, device: Any) -> None:
        self.device = device

    def put(self, *arrays: np.ndarray) -> Any:
        x, y, *more = copies_beside_training(arrays, self.device)
        return y, x, *more

    def adopt(self, *arrays: np.ndarray) -> Any:
        """Not through pinned memory, which PyTorch would keep."""
        x, y, *more = (torch.from_numpy(array).to(self.device) for array in arrays)
        return y, x, *more


def as_batch(spec: RunSpec, tensors: list[Tensor]) -> list[Tensor]:
    """Pixels stay uint8, a quarter of the size, until they are in a batch."""
    network, batch = spec.network, list[Tensor]()
    for tensor in tensors:
        if tensor.dtype == torch.uint8 and (tensor.ndim == 4 or not spec.data.inputs):
            tensor = tensor.float() if network.pixels == "raw" else tensor / 255.0
        elif not tensor.is_floating_point():
            tensor = tensor.long()
        if network.library and tensor.ndim == 4 and batch:
            tensor = tensor.permute(0, 3, 1, 2)
            tensor = tensor.expand(-1, 3, -1, -1) if network.library == "torchvision" else tensor
        batch.append(tensor)
    return batch


@dataclass
class Batches:
    place: Place
    samples: Samples
    feed: Feed
    output_bytes: int = 0  # that a sample leaves until its chunk is scored

    def own(self, window: np.ndarray) -> np.ndarray:
        return np.split(window, self.place.size, axis=1)[self.place.world.rank]

    def weights(self, window: np.ndarray) -> np.ndarray:
        """Of each of this rank's micro-batches in each step. Ranks' gradients are averaged."""
        parts, labels = self.place.spec.cell.accumulate, self.samples.labels
        if labels is None:
            return np.full((len(window), parts), 1 / parts)
        own = labels[self.own(window)].reshape(len(window), parts, -1).sum(axis=2)
        return np.asarray(own * self.place.size / labels[window].sum(axis=1, keepdims=True))

    def widths(self, window: np.ndarray) -> np.ndarray | None:
        """Of each micro-batch in it, if they are trimmed."""
        if self.samples.widths is None or not trims_padding(self.place.spec):
            return None
        cell = self.place.spec.cell
        rows = window.clip(min=0).reshape(-1, cell.batch // (self.place.size * cell.accumulate))
        return np.asarray(self.samples.widths[rows].max(axis=1))

    def own_widths(self, window: np.ndarray) -> Iterator[list[int]] | None:
        return None if (widths := self.widths(self.own(window))) is None else iter(widths.tolist())

    def chunks(self, windows: list[np.ndarray]) -> Iterator[tuple[list[Tensor], int]]:
        """The samples of a few steps, and the number of steps. None reaches across a window."""
        split, spec = self.samples.split, self.place.spec
        sample_bytes = 4 * sum(array[0].size for array in split.arrays) + self.output_bytes
        step_bytes = sample_bytes * spec.cell.batch // self.place.size
        steps = min(max(_CHUNK_BYTES // step_bytes, 1), _MOST_STEPS_A_CHUNK)
        for piece in self.feed.pieces([self.own(window) for window in windows]):
            wait_for_earlier_pieces = self.place.bookmark()
            order = queued_copy(piece.indices.clip(min=0), self.place.device)
            for rows in order.split(steps):
                taken = [tensor.index_select(0, rows.flatten()) for tensor in piece.data]
                yield as_batch(spec, taken), len(rows)
            # The device has this piece to work on meanwhile. A host that ran further ahead would
            # fill it with pieces, and seem to wait for input while the device is busy.
            wait_for_earlier_pieces()


@dataclass
class Trainer:
    place: Place
    objective: Objective
    step: Step
    batches: Batches

    def micro_batches(
        self, chunk: list[Tensor], widths: Iterator[list[int]] | None
    ) -> list[tuple[Tensor, ...]]:
        cell = self.place.spec.cell
        rows = cell.batch // (self.place.size * cell.accumulate)
        batches = zip(*(tensor.split(rows) for tensor in chunk), strict=True)
        return list(batches if widths is None else map(trimmed, batches, widths))

    def train(self, windows: list[np.ndarray], on_window: OnWindow, clock: Clock) -> None:
        chunks, step = self.batches.chunks(windows), self.step
        parts = self.place.spec.cell.accumulate
        for window in windows:
            weights, scored, done = self.batches.weights(window), [], 0
            shares, widths = iter(weights.tolist()), self.batches.own_widths(window)
            started = clock()
            while done < len(window):
                chunk, steps = next(chunks)
                batches, kept = self.micro_batches(chunk, widths), list[tuple[Tensor, Tensor]]()
                for first in range(0, steps * parts, parts):
                    step.passes(batches[first : first + parts], next(shares), kept)
                    step.update()
                scored.append(self._scores(chunk[0], kept))
                done += steps
            self.place.wait()
            seconds = clock() - started
            scores = torch.cat(scored).cpu().numpy().reshape(*weights.shape, 2)
            own = (scores * weights[..., None]).sum(axis=1)
            if not on_window(self.place.gathered(own).mean(axis=0), seconds):
                return

    def _scores(self, labels: Tensor, kept: list[tuple[Tensor, Tensor]]) -> Tensor:
        """The mean loss and metric of each micro-batch. A language model's metric is its loss."""
        losses = metrics = torch.stack([loss for loss, _ in kept]).float()
        if metric := self.objective.metric:
            outputs = torch.cat([torch.atleast_1d(outputs) for _, outputs in kept]).float()
            metrics = metric(labels, outputs).view(len(kept), -1).mean(1)
        elif self.objective.spec.network.task == "classification":
            metrics = torch.full_like(losses, torch.nan)
        return torch.stack([losses, metrics], 1)

    def evaluate(self, test: Batches, windows: list[np.ndarray]) -> Iterator[np.ndarray]:
        """Uncompiled, since the last batch is short. Each label counts the same."""
        place, objective, counts = self.place, self.objective, test.samples.labels
        for buffer in objective.buffers() if place.size > 1 else ():
            distributed.broadcast(buffer, 0)
        order = np.concatenate([test.own(window) for window in windows])
        rows = iter(order.reshape(len(order) * place.spec.cell.accumulate, -1))
        totals, widths = np.zeros(3), test.own_widths(np.concatenate(windows))
        objective.eval()
        for chunk, _ in test.chunks(windows):
            for batch in self.micro_batches(chunk, widths):
                real = (indices := next(rows))[indices >= 0]
                # Under FSDP every rank must take part, even with nothing to score.
                batch = tuple(tensor[: max(1, len(real))] for tensor in batch)
                with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                    scores = self._scores(batch[0], [objective(*batch)])[0].tolist()
                if weight := len(real) if counts is None else counts[real].sum():
                    totals += weight * np.array([*scores, 1])
                yield np.zeros(2)
        objective.train()
        if hasattr(objective, "reshard"):
            objective.reshard()
        *sums, weight = place.gathered(totals).sum(axis=0)
        yield np.array(sums) / weight * len(test.samples.split.x)
