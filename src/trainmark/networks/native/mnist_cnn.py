"""The twin of networks/mnist_cnn.py."""

import math

from torch import nn

from trainmark.networks.native.parts import ChannelsFirst, ChannelsLast, InputShape, Layers


def build(input_shape: InputShape, classes: int) -> nn.Module:
    layers, (height, width, colours) = Layers(), input_shape
    stages = [
        nn.Sequential(layers.conv(*sizes, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True))
        for sizes in ((colours, 32), (32, 64))
    ]
    hidden = layers.dense(64 * math.ceil(height / 4) * math.ceil(width / 4), 1024)
    head = [hidden, nn.ReLU(), nn.Dropout(0.4), layers.dense(1024, classes)]
    return nn.Sequential(ChannelsFirst(), *stages, ChannelsLast(), nn.Flatten(), *head)
