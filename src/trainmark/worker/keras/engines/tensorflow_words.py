"""Samples of any type as rows of float32 words, which a GPU can both hold and gather.

TensorFlow has no GPU kernel to gather uint8, and keeps an int32 tensor in host memory whatever
its device. Either would send a whole dataset over the bus at each step. Gathering only moves
the words, so the bits come back as they were.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainmark.worker.keras.models import every_layer


def packed(array: np.ndarray) -> np.ndarray:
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
