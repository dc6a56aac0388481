"""The twin of networks/mlp.py."""

import math

from torch import nn

from trainmark.networks.native.parts import InputShape, Layers


def build(input_shape: InputShape, classes: int, units: int = 128) -> nn.Module:
    layers = Layers()
    hidden = layers.dense(math.prod(input_shape), units)
    return nn.Sequential(nn.Flatten(), hidden, nn.ReLU(), layers.dense(units, classes))
