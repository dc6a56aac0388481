"""The twin of networks/lstm.py."""

import math

import numpy as np
import torch
from torch import nn

from trainmark.networks.native.parts import InputShape, Layers, Tensor


class Layer(nn.Module):
    def __init__(self, layers: Layers, inputs: int, units: int) -> None:
        super().__init__()
        self.lstm = lstm = nn.LSTM(inputs, units, batch_first=True)
        lstm.weight_ih_l0.data.copy_(torch.tensor(layers.glorot(inputs, 4 * units).T))
        q, r = np.linalg.qr(layers.stream().normal(0.0, 1.0, (4 * units, units)))
        lstm.weight_hh_l0.data.copy_(torch.tensor(q * np.sign(np.diag(r))))
        lstm.bias_ih_l0.data.zero_()[units : 2 * units] = 1  # the forget gate's
        lstm.bias_hh_l0.requires_grad_(False).zero_()  # Keras has one bias

    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x.reshape(*x.shape[:2], -1))[0]


def build(input_shape: InputShape, classes: int, units: int, depth: int = 4) -> nn.Module:
    layers, sizes = Layers(), [math.prod(input_shape[1:]), *[units] * (depth - 1)]
    return nn.Sequential(*(Layer(layers, inputs, units) for inputs in sizes))


def summed_outputs(targets: Tensor, outputs: Tensor) -> Tensor:
    return outputs.sum((1, 2))
