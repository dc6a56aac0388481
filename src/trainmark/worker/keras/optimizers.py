"""The optimizers, and reading back the gradient that one of them was given."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from trainmark.spec.errors import UserError
from trainmark.spec.run import Optimizer, RunSpec

# So large that one SGD step changes a weight by far more than the weight's own rounding error.
PROBE_RATE = 2.0**16


class KeepGradients(keras.optimizers.Optimizer):
    """No update. It keeps the last gradients, so that no compiler can leave them uncomputed."""

    def build(self, variables: list[Any]) -> None:
        super().build(variables)
        self.gradients = self.add_optimizer_variables(variables, "gradient")

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        self.assign(self.gradients[self._get_variable_index(variable)], gradient)


class Rates(keras.optimizers.schedules.LearningRateSchedule):
    """Optimizer.rate times Optimizer.factor, for a step that is counted on the device."""

    def __init__(self, spec: RunSpec) -> None:
        self.spec = spec

    def __call__(self, step: Any) -> Any:
        spec, settings, step = self.spec, self.spec.training.optimizer, ops.cast(step, "float32")
        rate = ops.convert_to_tensor(settings.rate(spec.cell.batch, epoch=1), "float32")
        for epoch in settings.drop_after:
            rate *= ops.where(step >= epoch * spec.steps_per_epoch, settings.drop_factor, 1.0)
        warmup = settings.warmup_steps
        done = ops.minimum((step - warmup) / max(1, (spec.total_steps or 0) - warmup), 1.0)
        later = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + ops.cos(np.pi * done)) / 2}
        return rate * ops.where(
            step < warmup, (step + 1) / max(warmup, 1), later[settings.schedule]
        )


def follows_a_recipe(settings: Optimizer) -> bool:
    """Such an optimizer sets its own rate, and its update does not show the plain gradient."""
    return settings.name == "adamw" or settings.changes_by_step or bool(settings.clip_norm)


def make_optimizer(
    settings: Optimizer, scale_loss: bool, own: Any = None, rates: Rates | None = None
) -> keras.Optimizer:
    rate, clipping = rates or float(settings.learning_rate), {"global_clipnorm": settings.clip_norm}
    if settings.name == "model":
        if own is None:
            raise UserError("`optimizer: {name: model}` needs a model that is compiled with one.")
        optimizer = getattr(own, "inner_optimizer", own)
        # With use_ema, `fit` ends by swapping the averages in, and one run calls it many times.
        vars(optimizer)["finalize_variable_values"] = lambda variables: None
    elif settings.name == "sgd":
        optimizer = keras.optimizers.SGD(rate, momentum=float(settings.momentum), **clipping)
    elif settings.name == "adam":
        optimizer = keras.optimizers.Adam(rate, **clipping)
    elif settings.name == "adamw":  # with PyTorch's epsilon
        optimizer = keras.optimizers.AdamW(rate, settings.weight_decay, epsilon=1e-8, **clipping)
        if own is not None:  # what its author keeps from decaying
            theirs = vars(getattr(own, "inner_optimizer", own))
            vars(optimizer).update({k: v for k, v in theirs.items() if k.startswith("_exclude_")})
    else:
        optimizer = KeepGradients(rate)
    return keras.optimizers.LossScaleOptimizer(optimizer) if scale_loss else optimizer


def first_gradients(
    optimizer: keras.Optimizer, variables: list[Any], before: list[np.ndarray]
) -> Iterator[np.ndarray]:
    """The gradients of a fresh optimizer's one step at PROBE_RATE, from what that step changed."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if isinstance(optimizer, KeepGradients):
        return (kept.numpy() for kept in optimizer.gradients)
    if isinstance(optimizer, keras.optimizers.Adam):
        return (mean.numpy() / (1 - optimizer.beta_1) for mean in optimizer._momentums)
    return ((old - new.numpy()) / PROBE_RATE for old, new in zip(before, variables, strict=True))
