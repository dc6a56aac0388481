"""Keras's batch norm as TensorFlow's fused op: the same arithmetic in few passes over a batch."""

from functools import partial
from typing import Any

import keras
import tensorflow as tf

from trainmark.worker.models import every_layer


def fuse_batch_norm(model: keras.Model) -> None:
    for layer in every_layer(model):
        plain = type(layer) is keras.layers.BatchNormalization
        renorm = getattr(layer, "renorm", False)  # a ready image may hold a Keras without it
        if plain and layer.scale and layer.center and not (layer.synchronized or renorm):
            vars(layer)["call"] = partial(_call, layer)


def _call(layer: keras.Layer, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
    images = len(inputs.shape) == 4 and layer.axis in (-1, 3) and layer.variable_dtype == "float32"
    if not (training and layer.trainable and images and mask is None):
        return type(layer).call(layer, inputs, training, mask)
    outputs, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=tf.cast(inputs, tf.float32),
        scale=layer.gamma.value,
        offset=layer.beta.value,
        mean=[],
        variance=[],
        epsilon=layer.epsilon,
    )
    # The op gives the variance with Bessel's correction, and Keras keeps it without.
    count = tf.cast(tf.reduce_prod(tf.shape(inputs)[:3]), tf.float32)
    variance *= (count - 1) / count
    for moving, of_batch in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        moving.assign(moving * layer.momentum + of_batch * (1 - layer.momentum))
    return tf.cast(outputs, layer.compute_dtype)
