"""The two ways to take steps, the `loop` axis: the engine's own, or Keras's `fit`.

Both report each window to the same callback, read from the same clock.
"""

from contextlib import closing
from time import perf_counter
from typing import Any, Protocol

import keras
import numpy as np

from trainmark.spec.cell import Cell
from trainmark.spec.errors import UserError
from trainmark.worker.feed import Feed
from trainmark.worker.keras.compiled import logs_a_running_mean
from trainmark.worker.keras.engines.base import Engine
from trainmark.worker.keras.task import Task
from trainmark.worker.workload import Clock, OnWindow


class Stepper(Protocol):
    def run(
        self,
        feed: Feed,
        windows: list[np.ndarray],
        on_window: OnWindow,
        clock: Clock = perf_counter,
    ) -> None:
        """Take a step for each row of sample indices in each window."""


def make_stepper(cell: Cell, engine: Engine, task: Task) -> Stepper:
    return TunedStepper(engine, task) if cell.loop == "tuned" else FitStepper(cell, engine, task)


def run_once(stepper: Stepper, feed: Feed, order: np.ndarray) -> tuple[np.ndarray, float]:
    seen: list[tuple[np.ndarray, float]] = []

    def keep(scores: np.ndarray, seconds: float) -> bool:
        seen.append((scores, seconds))
        return True

    stepper.run(feed, [order], keep)
    return seen[0]


class TunedStepper:
    def __init__(self, engine: Engine, task: Task) -> None:
        self._engine = engine
        self._steps = engine.training_steps(task)

    def run(
        self,
        feed: Feed,
        windows: list[np.ndarray],
        on_window: OnWindow,
        clock: Clock = perf_counter,
    ) -> None:
        with closing(feed.pieces(windows)) as pieces:
            for window in windows:
                started = clock()
                pending, steps = [], 0
                while steps < len(window):
                    piece = next(pieces)
                    pending.append(self._steps(piece.data, piece.indices))
                    steps += len(piece.indices)
                scores = self._engine.fetch(pending)
                seconds = clock() - started
                # A streamed window's wait for its first piece counts, so its own clock stands.
                busy_s = self._engine.busy_s(pending) if feed.resident is not None else None
                if not on_window(scores, busy_s if busy_s and 0 < busy_s < seconds else seconds):
                    return


class FitStepper:
    def __init__(self, cell: Cell, engine: Engine, task: Task) -> None:
        self._engine, self._task, self._jit = engine, task, cell.jit
        self._compiled = False

    def run(
        self,
        feed: Feed,
        windows: list[np.ndarray],
        on_window: OnWindow,
        clock: Clock = perf_counter,
    ) -> None:
        if not self._compiled:
            with self._engine.scope():
                self._task.compile(self._jit)
            self._compiled = True
        order = np.concatenate(windows)
        batches = self._engine.batches_for_fit(feed, order, self._task.raw_pixels)
        timer = _Timer([len(window) for window in windows], on_window, clock)
        self._task.model.fit(batches, epochs=1, shuffle=False, verbose=0, callbacks=[timer])


class _Timer(keras.callbacks.Callback):
    """Keras turns each step's logs into floats before a callback sees them, which is a sync."""

    def __init__(self, lengths: list[int], on_window: OnWindow, clock: Clock) -> None:
        super().__init__()
        self._lengths = iter(lengths)
        self._on_window, self._clock = on_window, clock
        self._totals = np.zeros(2)
        self._begin_window()

    def _begin_window(self) -> None:
        self._length = next(self._lengths, 0)
        self._running: list[tuple[float, float]] = []
        self._started = self._clock()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._started = self._clock()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if "loss" not in logs:
            raise UserError("The model's train_step must return its loss under the key 'loss'.")
        score = logs.get("score", np.nan)
        self._running.append((logs["loss"] * (batch + 1), score * (batch + 1)))
        if len(self._running) < self._length:
            return
        seconds = self._clock() - self._started
        # The logs are running means; each step's own values are the differences of their totals.
        totals = np.array([self._totals, *self._running])
        self._totals = totals[-1]
        model = self.model  # under JAX, this brings the variables up to date for a checkpoint
        scores = np.diff(totals, axis=0)
        if not logs_a_running_mean(model, logs["loss"]):
            scores[:, 0] = totals[1:, 0] / np.arange(batch + 2 - len(scores), batch + 2)
        model.stop_training = not self._on_window(scores, seconds)
        self._begin_window()
