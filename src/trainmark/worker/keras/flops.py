"""Forward FLOPs from the layers' shapes, so the count is the same whichever kernel runs."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras
from keras import layers

from trainmark.worker.keras.models import every_layer

_SLIDING = (
    layers.Dense,
    *(layers.Conv1D, layers.Conv2D, layers.Conv3D),
    *(layers.DepthwiseConv1D, layers.DepthwiseConv2D),
    *(layers.SeparableConv1D, layers.SeparableConv2D),
)
_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_RECURRENT = (layers.LSTM, layers.GRU, layers.SimpleRNN)
_COUNTED = (*_SLIDING, *_TRANSPOSED, *_RECURRENT, layers.EinsumDense, layers.MultiHeadAttention)


@dataclass
class Count:
    multiply_adds: int = 0
    complete: bool = True

    def flops(self, samples: int) -> int | None:
        return 2 * self.multiply_adds // samples if self.complete else None


@contextmanager
def counting(model: keras.Model) -> Iterator[Count]:
    """Count the matrix products of the forward passes made inside."""
    count = Count()
    counted = [layer for layer in every_layer(model) if isinstance(layer, _COUNTED)]

    def watched(layer: keras.Layer, call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            outputs = call(*args, **kwargs)
            count.multiply_adds += _multiply_adds(layer, [*args, *kwargs.values()], outputs)
            return outputs

        return wrapper

    for layer in counted:
        vars(layer)["call"] = watched(layer, layer.call)
    try:
        yield count
    finally:
        for layer in counted:
            del vars(layer)["call"]
    lookups = [layer for layer in every_layer(model) if isinstance(layer, layers.Embedding)]
    explained = {id(weight) for layer in counted + lookups for weight in layer.weights}
    count.complete = all(id(weight) in explained for weight in _matrices(model))


def _matrices(layer: keras.Layer) -> list[Any]:
    return [w for w in layer.weights if len(w.shape) > 1 and not w.name.endswith("bias")]


def _multiply_adds(layer: keras.Layer, inputs: list[Any], outputs: Any) -> int:
    if isinstance(layer, layers.MultiHeadAttention):  # its projections are layers of their own
        query, value = inputs[:2]
        pairs = math.prod(query.shape[:-1]) * math.prod(value.shape[1:-1])
        return int(pairs * layer.num_heads * (layer.key_dim + layer.value_dim))
    if isinstance(layer, layers.EinsumDense):
        operands, _, result = layer.equation.partition("->")
        sizes = zip(operands.split(",")[1], layer.kernel.shape, strict=True)
        summed = math.prod(size for letter, size in sizes if letter not in result)
        return int(math.prod(outputs.shape) * summed)
    applied_to = outputs if isinstance(layer, _SLIDING) else inputs[0]
    weights = sum(math.prod(matrix.shape) for matrix in _matrices(layer))
    return int(math.prod(applied_to.shape[:-1]) * weights)
