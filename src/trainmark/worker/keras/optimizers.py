"""The optimizers, and reading back the gradient that one of them was given."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from trainmark.spec.errors import UserError
from trainmark.spec.run import Optimizer

# So large that one SGD step changes a weight by far more than the weight's own rounding error.
PROBE_RATE = 2.0**16


class KeepGradients(keras.optimizers.Optimizer):
    """No update. It keeps the last gradients, so that no compiler can leave them uncomputed."""

    def build(self, variables: list[Any]) -> None:
        super().build(variables)
        self.gradients = self.add_optimizer_variables(variables, "gradient")

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        self.assign(self.gradients[self._get_variable_index(variable)], gradient)


def make_optimizer(settings: Optimizer, scale_loss: bool, own: Any = None) -> keras.Optimizer:
    rate = float(settings.learning_rate)
    if settings.name == "model":
        if own is None:
            raise UserError("`optimizer: {name: model}` needs a model that is compiled with one.")
        optimizer = getattr(own, "inner_optimizer", own)
    elif settings.name == "sgd":
        optimizer = keras.optimizers.SGD(rate, momentum=float(settings.momentum))
    elif settings.name == "adam":
        optimizer = keras.optimizers.Adam(rate)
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
