"""Checking what a Keras model computes: its fingerprint, and the tuned loop against `fit`.

The fingerprint is taken through the very step that was timed, all-reduce and optimizer included.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import keras
import numpy as np

from trainmark.records.record import Drift, Fingerprint, Nudged, Replay
from trainmark.spec.run import Optimizer, RunSpec
from trainmark.worker.feed import Feed
from trainmark.worker.keras.compiled import own_step
from trainmark.worker.keras.engines.base import Engine
from trainmark.worker.keras.models import every_layer
from trainmark.worker.keras.optimizers import PROBE_RATE, first_gradients, make_optimizer
from trainmark.worker.keras.steppers import FitStepper, Stepper, make_stepper, run_once
from trainmark.worker.keras.task import Task
from trainmark.worker.observe.fingerprint import (
    MOST_LOSS_SCALE_HALVINGS,
    audit_batch,
    fingerprint_of,
    nudge_seeds,
    nudged,
    sketch,
    step_of,
)
from trainmark.worker.workload import State

_RATES = ("rate", "dropout", "recurrent_dropout", "_dropout", "stddev", "p")
Replayed = tuple[np.ndarray, list[np.ndarray]]  # each step's loss and metric, and the final weights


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
        for _ in range(MOST_LOSS_SCALE_HALVINGS):
            scores, _ = run_once(stepper, feed, indices[None])
            if task.optimizer.iterations.numpy():  # loss scaling skips a step that overflows
                break
        gradients = list(first_gradients(task.optimizer, task.model.trainable_variables, before))
        return step_of(float(scores[0, 0]), gradients)

    with _without_dropout(task.model) as changed:
        if swapped or (changed and draws):  # the compiled step has the rates built in
            stepper = make_stepper(spec.cell, engine, task)
        steps = [step(seed) for seed in nudge_seeds(spec.cell.precision)]
    return None if _has_drawn(task) else fingerprint_of(spec, indices, weights, steps)


def nudge(task: Task, precision: str, seed: int) -> None:
    random = np.random.default_rng(seed)
    for variable in task.model.trainable_variables:
        variable.assign(nudged(variable.numpy(), precision, random))


def _has_drawn(task: Task) -> bool:
    """Keras's recurrent layers draw their masks even at a rate of 0, and then do not use them."""
    layers = every_layer(task.model)
    cells = {id(layer.cell) for layer in layers if isinstance(layer, keras.layers.RNN)}
    drawing = (x for x in layers if not (id(x) in cells and hasattr(x, "get_dropout_mask")))
    return any(seeds.state.numpy()[1] for layer in drawing for seeds in layer._seed_generators)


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


def replay_against_fit(
    spec: RunSpec,
    engine: Engine,
    tuned: tuple[Task, Stepper],
    build: Callable[[], Task],
    feed: Feed,
    initial: State,
    batches: np.ndarray,
) -> Replay | None:
    """The tuned loop against Keras's own `fit`, on a second copy of the user's model.

    Rounding alone makes two trainings drift apart, faster in some networks than in others. So the
    tuned loop is also replayed from weights that differ by rounding, to show how much to expect.
    """

    def replayed(task: Task, stepper: Stepper, nudged: bool = False) -> Replayed:
        engine.restore(task, initial)
        if nudged:
            nudge(task, spec.cell.precision, seed=0)
        task.set_rate(spec.training.optimizer.rate(spec.cell.batch, epoch=1))
        start = _weights(task)
        scores = run_once(stepper, feed, batches)[0]
        return scores, [end - begin for begin, end in zip(start, _weights(task), strict=True)]

    ours, by_rounding = replayed(*tuned), replayed(*tuned, nudged=True)
    with engine.scope():
        plain = build()  # the tuned loop has put its own kernels into the first copy
    theirs = replayed(plain, FitStepper(spec.cell, engine, plain))
    drifts = _drift(ours, theirs), _drift(ours, by_rounding)
    if not np.isfinite([list(vars(drift).values()) for drift in drifts]).all():
        return None
    return Replay(len(batches), *drifts)


def _weights(task: Task) -> list[np.ndarray]:
    return [np.array(variable.numpy()) for variable in task.model.trainable_variables]


def _drift(one: Replayed, other: Replayed) -> Drift:
    gaps = np.abs(one[0] - other[0]) / np.maximum(np.abs(one[0]), 1.0)
    gaps[:, 1] = np.nan_to_num(gaps[:, 1])  # `fit` gives none for a model without a metric
    apart = np.linalg.norm([np.linalg.norm(a - b) for a, b in zip(one[1], other[1], strict=True)])
    moved = np.linalg.norm([np.linalg.norm(update) for update in one[1]])
    sizes = gaps[:, 0].max(), gaps[:, 1].mean(), apart / moved if moved else apart
    return Drift(*(float(f"{size:.3g}") for size in sizes))
