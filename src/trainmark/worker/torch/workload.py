"""A PyTorch module and its data, as the measuring loop sees them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainmark.job import Job
from trainmark.records.record import Cost, Evidence, Fingerprint
from trainmark.records.split import Split
from trainmark.spec.world import World
from trainmark.worker.feed import feeds_for
from trainmark.worker.observe.ceiling import matmul_rate
from trainmark.worker.observe.profile import Profile
from trainmark.worker.torch import techniques
from trainmark.worker.torch.audit import (
    before_rounding,
    compiler_counts,
    of_a_step,
    of_the_ranks,
    take_fingerprint,
    trainable_weights,
)
from trainmark.worker.torch.devices import Place
from trainmark.worker.torch.libraries import without_decay
from trainmark.worker.torch.models import load_network
from trainmark.worker.torch.objective import Objective
from trainmark.worker.torch.samples import Samples, open_samples, tokens_of
from trainmark.worker.torch.split import split_of
from trainmark.worker.torch.step import (
    Step,
    Trained,
    from_checkpoint,
    restore,
    snapshot,
    to_checkpoint,
)
from trainmark.worker.torch.trainer import Batches, Holder, Trainer, as_batch
from trainmark.worker.torch.trial import Trial, try_out
from trainmark.worker.torch.widths import terms, trims_padding
from trainmark.worker.training import some_batches
from trainmark.worker.workload import Clock, OnWindow, State, Workload

_SEEDS_APART = 2**31  # beyond every run's seed, so that no two ranks drop the same units
_SPLIT_S, _MOST_SPLIT_STEPS = 0.2, 100


def start(job: Job, threads: int) -> Workload:
    return TorchWorkload(job, Place(job.spec, threads, World.here()))


class TorchWorkload(Workload):
    def __init__(self, job: Job, place: Place) -> None:
        self.job, self.place, self.accelerator = job, place, place.accelerator
        self._tokens = self._samples = 0  # trained on
        self._terms = np.zeros(5)  # of their FLOPs, where the micro-batches are trimmed
        self._unrounded: dict[str, Any] = {}  # until the first snapshot

    def load(self) -> None:
        job, spec, place = self.job, self.job.spec, self.place
        tokens = tokens_of(spec, Path(job.data_dir))
        names = ["train", "test"] if spec.data.test_samples else ["train"]
        samples = [open_samples(spec, Path(job.data_dir), name, tokens) for name in names]
        network = load_network(job, samples[0], tokens.vocabulary if tokens else None)
        self.model, objective = network.model, Objective(network, spec)
        objective.may_lack_labels = any(each.lacks_labels for each in samples)
        if spec.cell.precision == "bfloat16" and spec.network.library != "transformers":
            self._unrounded = trainable_weights(self.model)
            self.model.bfloat16()
        techniques.choose_rnn_kernel(self.model, spec.cell)
        if spec.cell.checkpointing:
            techniques.recompute(techniques.blocks_of(self.model))
        self._trial = trial = self._tried_out(objective, samples[0])
        self._parameters = sum(each.numel() for each in self.model.parameters())
        self._trainable = sum(p.numel() for p in self.model.parameters() if p.requires_grad)
        undecayed = without_decay(self.model)
        reducer, forward = techniques.distributed(objective, place, trial)
        trainable = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        step = Step(place, Trained(trainable, trial.sparse, undecayed), reducer, forward)
        splits, share = [each.split for each in samples], spec.cell.batch // place.size
        feeds = feeds_for(job, Holder(place.device), splits, share, place.memory_bytes())
        train, *self._test = map(partial(Batches, place), samples, feeds)
        self.steps_ahead = feeds[0].steps_ahead
        train.output_bytes = trial.output_bytes
        self.trainer = Trainer(place, objective, step, train)
        metrics = [each and each.metric for each in (objective.in_training, objective.in_a_test)]
        self.has_metric = any(metrics) or spec.network.task != "classification"
        self.recurrent = any(isinstance(part, torch.nn.RNNBase) for part in self.model.modules())
        self.attends = any("Attention" in type(part).__name__ for part in self.model.modules())
        self.warnings = [*trial.warnings, *_resizing(objective)]
        torch.manual_seed(spec.run_seed + _SEEDS_APART * place.world.rank)

    def _tried_out(self, objective: Objective, samples: Samples) -> Trial:
        spec = self.job.spec
        # A model for FSDP may not fit a device before it is sharded.
        is_sharded = spec.cell.strategy == "fsdp"
        device = "cpu" if is_sharded and not objective.network.unread else self.place.device
        objective.to(device)
        rows = spec.cell.batch // (self.place.size * spec.cell.accumulate)
        rows = min(2, rows) if is_sharded or not spec.network.is_the_users else rows

        def batches(number: int) -> list[Any]:
            indices = (number * rows + np.arange(rows)) % spec.data.train_samples
            return as_batch(spec, list(Holder(device).put(*samples.split.take(indices))))

        trial = try_out(objective, batches, samples.padding)
        # Images come with their channels last. FSDP takes only contiguous weights.
        if not (spec.network.function or is_sharded) and len(spec.data.input_shape) == 3:
            for layer in objective.modules():
                if isinstance(layer, torch.nn.Conv2d):
                    layer.to(memory_format=torch.channels_last)
        return trial

    def train(self, windows: list[np.ndarray], on_window: OnWindow, clock: Clock) -> None:
        batches, coming = self.trainer.batches, iter(windows)

        def counted(scores: np.ndarray, seconds: float) -> bool:
            if batches.samples.tokens is not None:
                self._tokens += int(batches.samples.tokens[window := next(coming)].sum())
                self._samples += window.size
                if (widths := batches.widths(window)) is not None:
                    self._terms += terms(widths).mean(axis=0) * window.size
            return on_window(scores, seconds)

        batches.feed.waited_s = 0.0
        self.trainer.train(windows, counted, clock)
        self.waited_s = batches.feed.waited_s

    def evaluate(self, windows: list[np.ndarray]) -> Iterator[np.ndarray]:
        return self.trainer.evaluate(self._test[0], windows)

    def set_learning_rate(self, rate: float) -> None:
        self.trainer.step.set_rate(rate)

    def snapshot(self) -> State:
        state = snapshot(self.trainer.objective, self.trainer.step, self.place)
        unrounded, self._unrounded = self._unrounded, {}
        return before_rounding(state, self.model, unrounded) if unrounded else state

    def to_checkpoint(self, shards: Path) -> State:
        return to_checkpoint(self.trainer.objective, self.trainer.step, self.place, shards)

    def from_checkpoint(self, state: State, shards: Path) -> State:
        return from_checkpoint(self.trainer.objective, self.trainer.step, state, shards)

    def restore(self, state: State) -> None:
        """The timing starts from here."""
        restore(self.trainer.objective, self.trainer.step, self.place, state)
        self._tokens = self._samples = 0
        self._terms[:] = 0
        self._graphs_before = compiler_counts()[0]

    def largest_on_any_rank(self, values: list[float]) -> list[float]:
        return self.place.largest_on_any_rank(values)

    def reset_peak_memory(self) -> None:
        self.place.reset_peak_memory()

    def peak_memory_mb(self) -> float | None:
        return self.place.peak_memory_mb()

    def size(self) -> Cost:
        tokens = self._tokens / self._samples if self._samples else None
        forward, training = self._trial.forward_flops, self._trial.training_flops
        if trims_padding(self.job.spec):
            forward = training = None
            if self._samples and (weights := self._trial.flops_of_terms) is not None:
                forward, training = map(round, self._terms @ weights / self._samples)
        return Cost(
            self._parameters,
            forward,
            tokens=tokens,
            training_flops=training,
            trainable_parameters=self._trainable,
        )

    def evidence(self, observed: Callable[..., Any]) -> Evidence:
        trainer, cell = self.trainer, self.job.spec.cell
        graphs, breaks = compiler_counts()
        known = Evidence(
            replicas=self.place.size,
            strategy=_strategy_of(trainer.step.reducer),
            feed=trainer.batches.feed.kind,
            native=True,
        )
        if cell.jit:
            known = replace(known, graph_breaks=breaks, recompiles=graphs - self._graphs_before)
        known = observed("The ranks", lambda: of_the_ranks(trainer, known)) or known
        a_step = partial(self.seconds_for, np.arange(cell.batch)[None])
        return observed("A step", lambda: of_a_step(trainer, known, a_step)) or known

    def profile(self, work: Callable[[], object]) -> Profile:
        return self.place.profile(work)

    def split(self, step_s: float, traced: int) -> Split:
        batches = some_batches(self.job.spec, min(math.ceil(_SPLIT_S / step_s), _MOST_SPLIT_STEPS))
        return split_of(self.trainer, partial(self.seconds_for, batches))

    def resident_sizes(self, steps: int, batch: int) -> set[int]:
        return self.trainer.batches.feed.resident_sizes(steps, batch)

    def fingerprint(self, initial: State) -> Fingerprint | None:
        return take_fingerprint(self.trainer, initial)

    def matmul_rate(self) -> float:
        spec = self.job.spec
        return self.place.size * matmul_rate(
            spec.shape.kind, spec.cell.precision, self.place.matmul
        )


def _resizing(objective: Objective) -> list[str]:
    own = objective.preprocessing
    if own is None or own.keeps_size or "image_size" in objective.spec.network.args:
        return []
    size = "x".join(map(str, own.size))
    return [f"Images are resized to {size}, as its weights expect. `args.image_size` sets another."]


def _strategy_of(reducer: Any) -> str:
    if reducer is None:
        return "none"
    return "FSDP2" if hasattr(reducer, "reshard") else type(reducer).__name__
