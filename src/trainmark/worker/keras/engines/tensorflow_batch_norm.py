"""TensorFlow's fused batch norm, which on a GPU is cuDNN's."""

from typing import Any

import keras
import tensorflow as tf

from trainmark.worker.keras.engines.batch_norm import use_kernel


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
