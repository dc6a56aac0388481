"""A Keras model, an engine and its data, as the measuring loop sees them."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from trainmark.job import Job
from trainmark.records.record import Cost, Evidence, Fingerprint, Replay
from trainmark.spec.errors import UserError
from trainmark.worker.feed import Split, feeds_for
from trainmark.worker.keras.audit import replay_against_fit, take_fingerprint
from trainmark.worker.keras.compiled import own_method, own_test_loss
from trainmark.worker.keras.engines import start_engine
from trainmark.worker.keras.engines.base import Engine, Steps
from trainmark.worker.keras.models import every_layer
from trainmark.worker.keras.objective import Mean, Objective
from trainmark.worker.keras.padding import tokens_a_sample, unmasked, with_padding_marked
from trainmark.worker.keras.steppers import make_stepper
from trainmark.worker.keras.task import Task, as_inputs, build_task
from trainmark.worker.observe.profile import Profile
from trainmark.worker.users_code import noting_unlisted
from trainmark.worker.workload import Clock, OnWindow, State, Workload


def start(job: Job, threads: int) -> Workload:
    return KerasWorkload(job, start_engine(job, threads))


def _parameter_types(model: keras.Model) -> str:
    """The commonest first."""
    sizes: Counter[str] = Counter()
    for weight in model.weights:
        if keras.backend.is_float_dtype(weight.dtype) or weight.dtype == "int8":
            sizes[weight.dtype] += math.prod(weight.shape)
    return "+".join(name for name, _ in sizes.most_common())


class KerasWorkload(Workload):
    def __init__(self, job: Job, engine: Engine) -> None:
        self.job, self.engine, self.accelerator = job, engine, engine.accelerator

    def load(self) -> None:
        job, spec, engine = self.job, self.job.spec, self.engine
        if (batch := spec.cell.batch) % engine.replicas:  # a TPU's cores are not known until now
            raise UserError(f"Batch {batch} does not divide by {engine.replicas} replicas.")
        sizes = {"train": spec.data.train_samples, "test": spec.data.test_samples}
        opened = {name: Split.open(Path(job.data_dir), name, n) for name, n in sizes.items() if n}
        few = (np.array(array[:2]) for array in opened["train"].arrays)
        self._build = partial(build_task, spec, job.source, *few)
        unlisted: list[str] = []
        with engine.scope(), noting_unlisted(job, unlisted):
            task = self._build()
        self.warnings = [*task.warnings, *unlisted, *unmasked(task.model, spec)]
        splits = [with_padding_marked(task.model, job, *each) for each in opened.items()]
        feed, *test_feeds = feeds_for(job, engine, splits, batch, engine.memory_bytes())
        self.task, self.stepper = task, make_stepper(spec.cell, engine, task)
        self.feed, self.test_feed = feed, next(iter(test_feeds), None)
        self.steps_ahead = feed.steps_ahead
        self._prepare_tests(task)

    def _prepare_tests(self, task: Task) -> None:
        self.has_metric = task.in_testing.metric is not None
        self.metric_name = task.in_testing.metric_name
        self.recurrent = any(isinstance(part, keras.layers.RNN) for part in every_layer(task.model))
        self._test_steps = self._counting_steps = self.engine.test_steps(task)
        self._share_counted: float | None = 1.0
        loss, metric = task.in_testing.loss, task.in_testing.metric
        if task.masks_outputs and isinstance(metric, Mean):
            # Each time step that is not masked must count the same, whichever batch it is in.
            scores = lambda *pair: metric(*pair) * metric.share_counted(*pair), metric.share_counted
            self._test_steps, self._counting_steps = (
                self.engine.test_steps(replace(task, in_testing=Objective(loss, score)))
                for score in scores
            )
            self._share_counted = None

    def train(self, windows: list[np.ndarray], on_window: OnWindow, clock: Clock) -> None:
        self.feed.waited_s = 0.0
        self.stepper.run(self.feed, windows, on_window, clock)
        self.waited_s = self.feed.waited_s

    def evaluate(self, windows: list[np.ndarray]) -> Iterator[np.ndarray]:
        self.engine.pool_statistics(self.task)
        samples = (np.concatenate(windows) >= 0).sum(axis=1)
        if self._share_counted is None:
            counted = sum(totals[1] for totals in self._test_totals(self._counting_steps, windows))
            self._share_counted = counted / samples.sum()
        own = self._own_test_loss(windows)
        for number, (loss, metric) in enumerate(self._test_totals(self._test_steps, windows)):
            total = loss if own is None else own * samples[number]
            yield np.array([total, metric / self._share_counted])

    def _test_totals(self, steps: Steps, windows: list[np.ndarray]) -> Iterator[np.ndarray]:
        assert self.test_feed
        for piece in self.test_feed.pieces(windows):
            yield from self.engine.fetch([steps(piece.data, piece.indices)])

    def _own_test_loss(self, windows: list[np.ndarray]) -> float | None:
        task, feed = self.task, self.test_feed
        if not (feed and own_method(task.model, "test_step", "compute_loss")):
            return None
        if task.model.optimizer is None:
            with self.engine.scope():
                task.compile(jit=False)
        rows = [indices[indices >= 0] for indices in np.concatenate(windows)]
        batches = ((as_inputs(x, task.raw_pixels), y) for x, y in map(feed.split.take, rows))
        return own_test_loss(task.model, batches, list(map(len, rows)))

    def set_learning_rate(self, rate: float) -> None:
        self.task.set_rate(rate)

    def snapshot(self) -> State:
        return self.engine.snapshot(self.task)

    def restore(self, state: State) -> None:
        self.engine.restore(self.task, state)

    def compiling(self) -> AbstractContextManager[object]:
        return self.engine.compiling()

    def largest_on_any_rank(self, values: list[float]) -> list[float]:
        return self.engine.largest_on_any_node(values)

    def reset_peak_memory(self) -> None:
        self.engine.reset_peak_memory()

    def peak_memory_mb(self) -> float | None:
        return self.engine.peak_memory_mb()

    def size(self) -> Cost:
        task, tokens = self.task, tokens_a_sample(self.job)
        parameters = int(task.model.count_params())
        return Cost(
            parameters, task.forward_flops, tokens=tokens, training_flops=task.training_flops
        )

    def evidence(self, observed: Callable[..., Any]) -> Evidence:
        engine, task = self.engine, self.task
        by_fit = self.job.spec.cell.loop == "fit" and self.feed.resident is not None
        return Evidence(
            replicas=engine.replicas,
            strategy=engine.strategy_name,
            feed="host" if by_fit else self.feed.kind,
            replicas_agree=observed("The replicas' weights", lambda: engine.replicas_agree(task)),
            replica_masks=observed("The dropout masks", lambda: engine.replica_masks(task)),
            replica_batches=engine.replica_batches,
            parameter_type=_parameter_types(task.model),
        )

    def profile(self, work: Callable[[], object]) -> Profile:
        return self.engine.profile(work)

    def resident_sizes(self, steps: int, batch: int) -> set[int]:
        return self.feed.resident_sizes(steps, batch)

    def fingerprint(self, initial: State) -> Fingerprint | None:
        spec = self.job.spec
        return take_fingerprint(spec, self.engine, self.task, self.stepper, self.feed, initial)

    def replay(self, initial: State, batches: np.ndarray) -> Replay | None:
        """Several replicas are audited against one, and the built-in networks by the tests."""
        spec = self.job.spec
        if spec.cell.loop == "fit" or self.engine.replicas > 1 or not spec.network.is_the_users:
            return None
        tuned = self.task, self.stepper
        return replay_against_fit(
            spec, self.engine, tuned, self._build, self.feed, initial, batches
        )

    def matmul_rate(self) -> float:
        return self.engine.matmul_rate()
