"""Windows of steps and of test batches, and their scores over all ranks."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import distributed

from trainmark.worker.torch.batches import Batches
from trainmark.worker.torch.calling import Tensor
from trainmark.worker.torch.devices import Place
from trainmark.worker.torch.objective import Objective
from trainmark.worker.torch.step import Step
from trainmark.worker.workload import Clock, OnWindow


@dataclass
class Trainer:
    place: Place
    objective: Objective
    step: Step
    batches: Batches

    def micro_batches(self, chunk: list[Tensor]) -> list[tuple[Tensor, ...]]:
        cell = self.place.spec.cell
        rows = cell.batch // (self.place.size * cell.accumulate)
        return list(zip(*(tensor.split(rows) for tensor in chunk), strict=True))

    def train(self, windows: list[np.ndarray], on_window: OnWindow, clock: Clock) -> None:
        chunks, step = self.batches.chunks(windows), self.step
        parts = self.place.spec.cell.accumulate
        for window in windows:
            weights, scored, done = self.batches.weights(window), [], 0
            shares = iter(weights.tolist())
            started = clock()
            while done < len(window):
                chunk, steps = next(chunks)
                batches, kept = self.micro_batches(chunk), list[tuple[Tensor, Tensor]]()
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
        totals = np.zeros(3)
        objective.eval()
        for chunk, _ in test.chunks(windows):
            for batch in self.micro_batches(chunk):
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
