"""The twin of networks/cnn10.py."""

from torch import nn

from trainmark.networks.native.parts import (
    ChannelsFirst,
    InputShape,
    Layers,
    conv_unit,
    pooled_head,
)


def build(input_shape: InputShape, classes: int) -> nn.Module:
    layers, model, before = Layers(), nn.Sequential(ChannelsFirst()), input_shape[-1]
    for stage, channels in enumerate((64, 128, 256)):
        if stage:
            model.append(nn.AvgPool2d(2))
        for _ in range(3):
            model.append(conv_unit(layers, before, channels))
            before = channels
    return model.extend(pooled_head(layers, before, classes))
