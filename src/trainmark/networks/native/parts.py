"""Layers that start as Keras's do, so that the audit can compare a network across frameworks."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

Tensor = Any
InputShape = tuple[int, ...]
EPSILON = 1e-3  # of Keras's normalizations
FIRST_SEED = 2**30


class Layers:
    """Make layers in the order of the Keras network: each takes the next seed."""

    def __init__(self) -> None:
        self._seeds = itertools.count(FIRST_SEED)

    def stream(self) -> np.random.RandomState:
        return np.random.RandomState([torch.initial_seed(), next(self._seeds)])

    def glorot(self, *shape: int) -> np.ndarray:
        limit = math.sqrt(6 / (math.prod(shape[:-2]) * (shape[-2] + shape[-1])))
        return self.stream().uniform(-limit, limit, shape)

    def dense(self, inputs: int, outputs: int) -> nn.Linear:
        return _with(nn.Linear(inputs, outputs), self.glorot(inputs, outputs).T)

    def conv(self, inputs: int, outputs: int, size: int, **settings: int) -> nn.Conv2d:
        kernel = self.glorot(size, size, inputs, outputs).transpose(3, 2, 0, 1)
        return _with(nn.Conv2d(inputs, outputs, size, **settings), kernel)

    def embedding(self, rows: int, width: int) -> nn.Embedding:
        return _with(nn.Embedding(rows, width), self.stream().uniform(-0.05, 0.05, (rows, width)))


def _with(layer: Any, weight: np.ndarray) -> Any:
    layer.weight.data.copy_(torch.tensor(weight))
    if getattr(layer, "bias", None) is not None:
        layer.bias.data.zero_()
    return layer


def in_keras_layout(model: nn.Module, arrays: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """`arrays` has one array for each trainable parameter."""
    for layer in model.modules():
        for _ in (own for own in layer.parameters(recurse=False) if own.requires_grad):
            array = next(arrays)
            is_kernel = array.ndim > 1 and not isinstance(layer, nn.Embedding)
            yield np.moveaxis(array, (1, 0), (-2, -1)) if is_kernel else array


def batch_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, EPSILON, momentum=0.01)


def conv_unit(layers: Layers, inputs: int, outputs: int) -> nn.Sequential:
    conv = layers.conv(inputs, outputs, 3, padding=1)
    return nn.Sequential(conv, batch_norm(outputs), nn.ReLU(inplace=True))


class ChannelsFirst(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2)


class ChannelsLast(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 2, 3, 1)


def pooled_head(layers: Layers, channels: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), layers.dense(channels, classes)]
