"""FLOPs from the layers' shapes, so the count is the same whichever kernel runs.

Which of a layer's gradients are computed is seen in a real backward pass: frozen layers,
`stop_gradient` and outputs with no loss all leave some of them out.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import keras
from keras import layers, ops, tree

from trainmark.worker.keras.models import every_layer

_SLIDING = (
    layers.Dense,
    *(layers.Conv1D, layers.Conv2D, layers.Conv3D),
    *(layers.DepthwiseConv1D, layers.DepthwiseConv2D),
    *(layers.SeparableConv1D, layers.SeparableConv2D),
)
_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_RECURRENT = (layers.LSTM, layers.GRU, layers.SimpleRNN)
# Their projections are layers of their own.
_ATTENDING = (layers.MultiHeadAttention, layers.GroupQueryAttention, layers.Attention)
_COUNTED = (*_SLIDING, *_TRANSPOSED, *_RECURRENT, *_ATTENDING, layers.EinsumDense)


@dataclass
class _Call:
    learns: bool  # the gradient of its weights is needed
    products: list[int] = field(default_factory=list)  # multiply-adds; the first is of its inputs
    gradients: set[str] = field(default_factory=set)  # computed: of its "inputs" and "outputs"

    @property
    def backward(self) -> int:
        if "outputs" not in self.gradients:
            return 0
        of_inputs = sum(self.products[0 if "inputs" in self.gradients else 1 :])
        return of_inputs + self.learns * sum(self.products)


@dataclass
class Count:
    calls: list[_Call] = field(default_factory=list)
    complete: bool = True

    def flops(self, samples: int, backward: bool = False) -> int | None:
        total = sum(sum(call.products) + backward * call.backward for call in self.calls)
        return 2 * total // samples if self.complete else None


@contextmanager
def counting(model: keras.Model) -> Iterator[Count]:
    """Count the matrix products of the passes made inside."""
    count = Count()
    counted = [layer for layer in every_layer(model) if isinstance(layer, _COUNTED)]

    def watched(layer: keras.Layer, call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            attends = isinstance(layer, _ATTENDING)  # both sides of its products have gradients
            seen = _Call(attends or any(matrix.trainable for matrix in _matrices(layer)))
            if args and not attends:
                args = (_noted(args[0], seen.gradients, "inputs"), *args[1:])
            else:
                seen.gradients.add("inputs")
            outputs = call(*args, **kwargs)
            seen.products = _products(layer, args, kwargs, outputs)
            count.calls.append(seen)
            return tree.map_structure(lambda x: _noted(x, seen.gradients, "outputs"), outputs)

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


def _noted(tensor: Any, gradients: set[str], name: str) -> Any:
    """The same values. If a backward pass comes through them, `gradients` gets the name."""

    def backward(*args: Any, upstream: Any = None) -> Any:  # PyTorch passes it by name
        gradients.add(name)
        return args[0] if upstream is None else upstream

    if not ops.is_tensor(tensor) or not keras.backend.is_float_dtype(tensor.dtype):
        return tensor
    return ops.custom_gradient(lambda values: (ops.copy(values), backward))(tensor)


def _matrices(layer: keras.Layer) -> list[Any]:
    return [w for w in layer.weights if len(w.shape) > 1 and not w.name.endswith("bias")]


def _products(layer: keras.Layer, args: Any, kwargs: dict[str, Any], outputs: Any) -> list[int]:
    inputs = tree.flatten([*args, *(kwargs.get(name) for name in ("query", "value"))])
    inputs = [each for each in [*inputs, *kwargs.values()] if each is not None]
    if isinstance(layer, _ATTENDING):
        query, value = inputs[:2]
        pairs = math.prod(query.shape[:-1]) * math.prod(value.shape[1:-1])
        if isinstance(layer, layers.MultiHeadAttention):
            return [int(pairs * layer.num_heads * (layer.key_dim + layer.value_dim))]
        if isinstance(layer, layers.GroupQueryAttention):
            return [int(pairs * layer.num_query_heads * 2 * layer.head_dim)]
        return [int(pairs * (query.shape[-1] + value.shape[-1]))]
    if isinstance(layer, layers.EinsumDense):
        operands, _, result = layer.equation.partition("->")
        sizes = zip(operands.split(",")[1], layer.kernel.shape, strict=True)
        summed = math.prod(size for letter, size in sizes if letter not in result)
        return [int(math.prod(outputs.shape) * summed)]
    rows = math.prod((outputs if isinstance(layer, _SLIDING) else inputs[0]).shape[:-1])
    # Keras adds LoRA's matrices to the kernel, and does not apply them to each sample.
    return [int(rows * math.prod(m.shape)) for m in _matrices(layer) if "lora_" not in m.name]
