"""The fingerprint by which cells are checked to compute the same thing.

It is taken through the very step that was timed, all-reduce and optimizer included.
"""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import keras
import numpy as np

from trainmark.records.record import Fingerprint
from trainmark.spec.run import RunSpec
from trainmark.worker.keras.engines.base import Engine
from trainmark.worker.keras.feed import Feed
from trainmark.worker.keras.models import every_layer
from trainmark.worker.keras.optimizers import PROBE_RATE, first_gradients
from trainmark.worker.keras.steppers import Stepper, make_stepper, run_once
from trainmark.worker.keras.task import Task
from trainmark.worker.workload import State

BUCKETS = 64
_SIGNS_LENGTH = BUCKETS * 4099
_RATES = ("rate", "dropout", "recurrent_dropout", "_dropout", "stddev", "p")
_MOST_LOSS_SCALE_HALVINGS = 20


def take_fingerprint(
    spec: RunSpec, engine: Engine, task: Task, stepper: Stepper, feed: Feed, initial: State
) -> Fingerprint | None:
    """None if the network draws random numbers in a way that cannot be turned off."""
    draws = any(seeds.state.numpy()[1] for seeds in task.seed_generators)
    indices = audit_batch(spec.cell.batch, engine.replicas, _normalizes_batches(task.model))
    engine.restore(task, initial)
    weights = [variable.numpy() for variable in task.model.trainable_variables]
    task.optimizer.learning_rate = PROBE_RATE
    with _without_dropout(task.model) as changed:
        if changed and draws:  # the compiled step has the rates built in
            stepper = make_stepper(spec.cell, engine, task)
        for _ in range(_MOST_LOSS_SCALE_HALVINGS):
            scores, _ = run_once(stepper, feed, indices[None])
            if task.optimizer.iterations.numpy():  # loss scaling skips a step that overflows
                break
    if any(seeds.state.numpy()[1] for seeds in task.seed_generators):
        return None
    gradients = list(first_gradients(task.optimizer, task.model.trainable_variables, weights))
    norms = [float(np.linalg.norm(gradient)) for gradient in gradients]
    if not np.isfinite([scores[0, 0], *norms]).all():
        return None
    return Fingerprint(
        batch=hashlib.sha256(spec.data.digest.encode() + indices.tobytes()).hexdigest()[:16],
        weights=sketch(weights),
        loss=float(scores[0, 0]),
        gradient=sketch(gradients),
        gradient_norms=[_rounded(norm) for norm in norms],
    )


def audit_batch(batch: int, replicas: int, normalizes: bool) -> np.ndarray:
    """The first samples. Under batch norm they repeat, so that each replica's statistics are
    those of the whole batch; the period depends on the batch alone wherever that can be had."""
    copies = 1
    if normalizes:
        copies = next(n for n in (8, 4, 2, 1) if n == 1 or (batch % n == 0 and batch // n >= 4))
        if copies % replicas:
            copies = replicas
    return np.arange(batch, dtype=np.int64) % (batch // copies)


def _normalizes_batches(model: keras.Model) -> bool:
    return any(isinstance(layer, keras.layers.BatchNormalization) for layer in every_layer(model))


@contextmanager
def _without_dropout(model: keras.Model) -> Iterator[bool]:
    parts = [layer for layer in every_layer(model) if layer._seed_generators]
    if keras.backend.backend() == "torch":
        parts += [part for part in model.modules() if "Dropout" in type(part).__name__]
    rates = {
        (part, name): vars(part)[name]
        for part in parts
        for name in _RATES
        if isinstance(vars(part).get(name), float) and vars(part)[name]
    }
    for part, name in rates:
        vars(part)[name] = 0.0
    try:
        yield bool(rates)
    finally:
        for (part, name), rate in rates.items():
            vars(part)[name] = rate


def sketch(arrays: Iterable[np.ndarray]) -> list[float]:
    """A count sketch: each value goes into one bucket, with a fixed random sign."""
    buckets = np.zeros(BUCKETS)
    for number, array in enumerate(arrays):
        flat = np.ravel(array)
        for part, start in enumerate(range(0, len(flat), _SIGNS_LENGTH)):
            values = flat[start : start + _SIGNS_LENGTH]
            offset = (7919 * number + 104729 * part) % _SIGNS_LENGTH
            signed = values * _signs()[offset : offset + len(values)]
            signed = np.pad(signed, (0, -len(signed) % BUCKETS))
            buckets += np.roll(signed.reshape(-1, BUCKETS).sum(axis=0, dtype=np.float64), number)
    return [_rounded(value) for value in buckets]


@cache
def _signs() -> np.ndarray:
    return np.random.RandomState(0).choice(np.array([-1, 1], np.float32), 2 * _SIGNS_LENGTH)


def _rounded(value: float) -> float:
    return float(f"{value:.7g}")
