"""Keras's updates as TensorFlow's fused ops: the same arithmetic in one pass over a variable."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf


def fuse_update(optimizer: keras.Optimizer) -> None:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    kind = type(optimizer)  # a subclass may update in any way
    if kind in (keras.optimizers.Adam, keras.optimizers.AdamW) and not optimizer.amsgrad:
        optimizer.update_step = partial(_if_dense, _adam, optimizer)
    elif kind is keras.optimizers.SGD and optimizer.momentum and not optimizer.nesterov:
        optimizer.update_step = partial(_if_dense, _momentum, optimizer)


def _if_dense(fused: Callable[..., None], optimizer: Any, gradient: Any, *rest: Any) -> None:
    """Keras's update of a sparse gradient is another one, and the rates here are float32."""
    fits = not isinstance(gradient, tf.IndexedSlices) and gradient.dtype == tf.float32
    (fused if fits else type(optimizer).update_step)(optimizer, gradient, *rest)


def _momentum(sgd: keras.Optimizer, gradient: Any, variable: Any, rate: Any) -> None:
    tf.raw_ops.ResourceApplyKerasMomentum(
        var=variable.handle,
        accum=sgd.momentums[sgd._get_variable_index(variable)].handle,
        lr=rate,
        grad=gradient,
        momentum=sgd.momentum,
    )


def _adam(adam: keras.Optimizer, gradient: Any, variable: Any, rate: Any) -> None:
    index, step = adam._get_variable_index(variable), tf.cast(adam.iterations + 1, tf.float32)
    tf.raw_ops.ResourceApplyAdam(
        var=variable.handle,
        m=adam._momentums[index].handle,
        v=adam._velocities[index].handle,
        beta1_power=tf.pow(adam.beta_1, step),
        beta2_power=tf.pow(adam.beta_2, step),
        lr=rate,
        beta1=adam.beta_1,
        beta2=adam.beta_2,
        epsilon=adam.epsilon,
        grad=gradient,
    )
