"""Keras's batch norm on a framework's fused kernel: the same arithmetic in few passes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
from keras import ops

from trainmark.worker.keras.models import every_layer

# From a layer and its images to the outputs, the mean, and the variance with Bessel's correction.
Kernel = Callable[[keras.Layer, Any], tuple[Any, Any, Any]]


def use_kernel(model: keras.Model, kernel: Kernel) -> None:
    for layer in every_layer(model):
        plain = type(layer) is keras.layers.BatchNormalization
        renorm = getattr(layer, "renorm", False)  # a ready image may hold a Keras without it
        if plain and layer.scale and layer.center and not (layer.synchronized or renorm):
            vars(layer)["call"] = partial(_call, layer, kernel)


def _call(
    layer: keras.Layer, kernel: Kernel, inputs: Any, training: bool | None = None, mask: Any = None
) -> Any:
    images = len(inputs.shape) == 4 and layer.axis in (-1, 3) and layer.variable_dtype == "float32"
    single = tuple(inputs.shape[:3]) == (1, 1, 1)  # a value with no variance to correct
    if not (training and layer.trainable and images and mask is None) or single:
        return type(layer).call(layer, inputs, training, mask)
    count = math.prod(ops.shape(inputs)[:3])
    count = count if isinstance(count, int) else ops.cast(count, "float32")
    outputs, mean, variance = kernel(layer, inputs)
    variance = variance * ((count - 1) / count)  # Keras keeps it without the correction
    for moving, of_batch in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        moving.assign(moving * layer.momentum + of_batch * (1 - layer.momentum))
    return ops.cast(outputs, layer.compute_dtype)
