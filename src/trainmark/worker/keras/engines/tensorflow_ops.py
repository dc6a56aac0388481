"""TensorFlow's own ops in place of Keras's: fused updates and batch norm, and gathering samples."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainmark.worker.keras.engines.batch_norm import use_kernel
from trainmark.worker.keras.models import every_layer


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


def fuse_batch_norm(model: keras.Model, widen: bool = True) -> None:
    """A CPU needs float32 inputs, so `widen`; cuDNN reads half types as they are."""

    def kernel(layer: keras.Layer, images: Any) -> tuple[Any, Any, Any]:
        as_is = not widen and images.dtype in (tf.float16, tf.bfloat16)
        fused = tf.raw_ops.FusedBatchNormV3(
            x=images if as_is else tf.cast(images, tf.float32),
            scale=layer.gamma.value,
            offset=layer.beta.value,
            mean=[],
            variance=[],
            epsilon=layer.epsilon,
        )
        return fused.y, fused.batch_mean, fused.batch_variance

    use_kernel(model, kernel)


def packed(array: np.ndarray) -> np.ndarray:
    """Samples of any type as rows of float32 words, which a GPU can both hold and gather.

    TensorFlow has no GPU kernel to gather uint8, and keeps an int32 tensor in host memory whatever
    its device. Either would send a whole dataset over the bus at each step. Gathering only moves
    the words, so the bits come back as they were.
    """
    rows = np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)
    spare = -rows.shape[1] % 4
    return (np.pad(rows, ((0, 0), (0, spare))) if spare else rows).view(np.float32)


def unpacked(words: Any, sample: Any) -> Any:
    """A batch of packed rows as samples like `sample`, a TensorSpec."""
    shape, dtype = (words.shape[0], *sample.shape), sample.dtype
    if dtype.size >= 4:  # shaped first, as TensorFlow reshapes int32 on the host
        return tf.bitcast(tf.reshape(words, (*shape, 2) if dtype.size == 8 else shape), dtype)
    values = tf.reshape(tf.bitcast(words, dtype), (shape[0], -1))
    return tf.reshape(values[:, : sample.shape.num_elements()], shape)


def widen_tokens(model: keras.Model) -> None:
    """An embedding does arithmetic on its tokens, which stays on a GPU only for int64."""
    for layer in every_layer(model):
        if type(layer) is keras.layers.Embedding:
            for name in ("call", "compute_mask"):
                vars(layer)[name] = partial(_on_int64, getattr(layer, name))


def _on_int64(method: Callable[..., Any], inputs: Any, *args: Any, **kwargs: Any) -> Any:
    return method(keras.ops.cast(inputs, "int64"), *args, **kwargs)
