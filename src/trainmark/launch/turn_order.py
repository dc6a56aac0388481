"""Whose turn is next. All runs keep the same pace, and those that do the same work stay close."""

import random
from collections.abc import Mapping
from typing import Generic, TypeVar

from trainmark.spec.run import RunSpec

Run = TypeVar("Run")


class TurnOrder(Generic[Run]):
    def __init__(self, specs: Mapping[Run, RunSpec]) -> None:
        self._work = {run: (spec.cell.network, spec.cell.batch) for run, spec in specs.items()}
        self._random = random.Random(min((spec.run_seed for spec in specs.values()), default=0))
        self._before: dict[Run, float] = {}
        self._stride = dict.fromkeys(specs, 0.0)  # the share of a run that its last turn took

    def next_turns(self, progress: Mapping[Run, float]) -> list[Run]:
        """The run that lags, with those of its kind that it would otherwise overtake, shuffled."""
        for run, done in progress.items():
            if done > self._before.setdefault(run, done):
                self._stride[run], self._before[run] = done - self._before[run], done
        due = {
            run: done + self._random.random() * self._stride[run] for run, done in progress.items()
        }
        last = min(due, key=lambda run: (due[run], self._random.random()))
        turns = [
            run
            for run, done in progress.items()
            if self._work[run] == self._work[last]
            and done <= progress[last] + self._stride[last] / 2
        ]
        self._random.shuffle(turns)
        return turns
