"""The tuned loop against Keras's own `fit`, on a second copy of the user's model.

Rounding alone makes two trainings drift apart, faster in some networks than in others. So the
tuned loop is also replayed from weights that differ by rounding, which shows how much to expect.
"""

from collections.abc import Callable

import numpy as np

from trainmark.records.record import Drift, Replay
from trainmark.spec.run import RunSpec
from trainmark.worker.feed import Feed
from trainmark.worker.keras.audit import nudge
from trainmark.worker.keras.engines.base import Engine
from trainmark.worker.keras.steppers import FitStepper, Stepper, run_once
from trainmark.worker.keras.task import Task
from trainmark.worker.workload import State

Course = tuple[np.ndarray, list[np.ndarray]]  # each step's loss and metric, and the final weights


def replay_against_fit(
    spec: RunSpec,
    engine: Engine,
    tuned: tuple[Task, Stepper],
    build: Callable[[], Task],
    feed: Feed,
    initial: State,
    batches: np.ndarray,
) -> Replay | None:
    def course(task: Task, stepper: Stepper, nudged: bool = False) -> Course:
        engine.restore(task, initial)
        if nudged:
            nudge(task, spec.cell.precision, seed=0)
        task.set_rate(spec.training.optimizer.rate(spec.cell.batch, epoch=1))
        start = _weights(task)
        scores = run_once(stepper, feed, batches)[0]
        return scores, [end - begin for begin, end in zip(start, _weights(task), strict=True)]

    ours, by_rounding = course(*tuned), course(*tuned, nudged=True)
    with engine.scope():
        plain = build()  # the tuned loop has put its own kernels into the first copy
    theirs = course(plain, FitStepper(spec.cell, engine, plain))
    drifts = _drift(ours, theirs), _drift(ours, by_rounding)
    if not np.isfinite([list(vars(drift).values()) for drift in drifts]).all():
        return None
    return Replay(len(batches), *drifts)


def _weights(task: Task) -> list[np.ndarray]:
    return [np.array(variable.numpy()) for variable in task.model.trainable_variables]


def _drift(one: Course, other: Course) -> Drift:
    gaps = np.abs(one[0] - other[0]) / np.maximum(np.abs(one[0]), 1.0)
    gaps[:, 1] = np.nan_to_num(gaps[:, 1])  # `fit` gives none for a model without a metric
    apart = np.linalg.norm([np.linalg.norm(a - b) for a, b in zip(one[1], other[1], strict=True)])
    moved = np.linalg.norm([np.linalg.norm(update) for update in one[1]])
    sizes = gaps[:, 0].max(), gaps[:, 1].mean(), apart / moved if moved else apart
    return Drift(*(float(f"{size:.3g}") for size in sizes))
