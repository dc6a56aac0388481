"""The fingerprint by which cells are checked to compute the same thing.

It is taken through the very step that was timed, all-reduce and optimizer included.
"""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import keras
import numpy as np

from trainmark.records.record import Fingerprint, Nudged
from trainmark.spec.run import Optimizer, RunSpec
from trainmark.worker.keras.engines.base import Engine
from trainmark.worker.keras.feed import Feed
from trainmark.worker.keras.models import every_layer
from trainmark.worker.keras.optimizers import PROBE_RATE, first_gradients, make_optimizer
from trainmark.worker.keras.own_training import own_step
from trainmark.worker.keras.steppers import Stepper, make_stepper, run_once
from trainmark.worker.keras.task import Task
from trainmark.worker.workload import State

BUCKETS = 64
_SIGNS_LENGTH = BUCKETS * 4099
_RATES = ("rate", "dropout", "recurrent_dropout", "_dropout", "stddev", "p")
_MOST_LOSS_SCALE_HALVINGS = 20
NUDGES = 3
# For float32 it is several roundings, as long sums in another order differ by that.
_ROUNDING = {"float32": 2**-21, "tf32": 2**-11, "mixed_float16": 2**-11, "mixed_bfloat16": 2**-8}


def take_fingerprint(
    spec: RunSpec, engine: Engine, task: Task, stepper: Stepper, feed: Feed, initial: State
) -> Fingerprint | None:
    """None if the step is the model's own, or draws random numbers that cannot be turned off."""
    if own_step(task.model):
        return None
    draws = any(seeds.state.numpy()[1] for seeds in task.seed_generators)
    indices = audit_batch(spec.cell.batch, engine.replicas, _normalizes_batches(task.model))
    engine.restore(task, initial)
    if swapped := task.keeps_its_rate:  # a gradient cannot be read back from just any optimizer
        with engine.scope():
            kept = make_optimizer(Optimizer("none"), spec.cell.precision == "mixed_float16")
            kept.build(task.model.trainable_variables)
        task = replace(task, optimizer=kept, keeps_its_rate=False)
        initial = engine.snapshot(task)
    weights = sketch(variable.numpy() for variable in task.model.trainable_variables)

    def step(nudge_seed: int | None) -> Nudged:
        engine.restore(task, initial)
        if nudge_seed is not None:
            nudge(task, spec.cell.precision, nudge_seed)
        before = [np.array(variable.numpy()) for variable in task.model.trainable_variables]
        task.set_rate(PROBE_RATE)
        for _ in range(_MOST_LOSS_SCALE_HALVINGS):
            scores, _ = run_once(stepper, feed, indices[None])
            if task.optimizer.iterations.numpy():  # loss scaling skips a step that overflows
                break
        gradients = list(first_gradients(task.optimizer, task.model.trainable_variables, before))
        norms = [_rounded(float(np.linalg.norm(gradient))) for gradient in gradients]
        return Nudged(float(scores[0, 0]), sketch(gradients), norms)

    with _without_dropout(task.model) as changed:
        if swapped or (changed and draws):  # the compiled step has the rates built in
            stepper = make_stepper(spec.cell, engine, task)
        nudges = NUDGES if spec.cell.precision == "mixed_bfloat16" else 0
        plain, *nudged = (step(seed) for seed in (None, *range(nudges)))
    if _has_drawn(task):
        return None
    if not all(np.isfinite([each.loss, *each.gradient_norms]).all() for each in (plain, *nudged)):
        return None
    batch = hashlib.sha256(spec.data.digest.encode() + indices.tobytes()).hexdigest()[:16]
    return Fingerprint(batch, weights, plain.loss, plain.gradient, plain.gradient_norms, nudged)


def nudge(task: Task, precision: str, seed: int) -> None:
    """Move each weight by about what rounding it to this precision does."""
    random, size = np.random.default_rng(seed), _ROUNDING[precision]
    for variable in task.model.trainable_variables:
        value = variable.numpy()
        factors = 1 + size * (2 * random.random(value.shape, np.float32) - 1)
        variable.assign(np.asarray(value * factors, value.dtype))


def _has_drawn(task: Task) -> bool:
    """Keras's recurrent layers draw their masks even at a rate of 0, and then do not use them."""
    layers = every_layer(task.model)
    cells = {id(layer.cell) for layer in layers if isinstance(layer, keras.layers.RNN)}
    drawing = (x for x in layers if not (id(x) in cells and hasattr(x, "get_dropout_mask")))
    return any(seeds.state.numpy()[1] for layer in drawing for seeds in layer._seed_generators)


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
