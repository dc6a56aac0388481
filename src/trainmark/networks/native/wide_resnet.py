"""The twin of networks/wide_resnet.py."""

from torch import nn
from torch.nn import functional

from trainmark.networks.native.parts import (
    ChannelsFirst,
    InputShape,
    Layers,
    Tensor,
    batch_norm,
    conv_unit,
    pooled_head,
)


class Block(nn.Module):
    """Its layers are made in the order of Keras's seeds, and named in that of its variables."""

    def __init__(self, layers: Layers, inputs: int, outputs: int, stride: int | None) -> None:
        super().__init__()
        shortcut = layers.conv(inputs, outputs, 1, stride=stride) if stride else None
        self.first = layers.conv(inputs, outputs, 3, stride=stride or 1, padding=int(stride != 2))
        self.first_norm = batch_norm(outputs)
        self.second = layers.conv(outputs, outputs, 3, padding=1)
        self.shortcut = shortcut
        self.second_norm = batch_norm(outputs)
        self.shortcut_norm = batch_norm(outputs) if stride else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = x
        if self.first.stride[0] == 2:  # Keras pads an even side only at its end
            y = functional.pad(x, (x.shape[3] % 2, 1, x.shape[2] % 2, 1))
        y = self.first_norm(self.first(y)).relu()
        y = self.second_norm(self.second(y)).relu()
        return y + (self.shortcut_norm(self.shortcut(x)).relu() if self.shortcut else x)


def build(input_shape: InputShape, classes: int, blocks: int = 4, width: int = 10) -> nn.Module:
    layers, before = Layers(), 16
    model = nn.Sequential(ChannelsFirst(), conv_unit(layers, input_shape[-1], before))
    for channels, stride in ((16 * width, 1), (32 * width, 2), (64 * width, 2)):
        for block in range(blocks):
            model.append(Block(layers, before, channels, None if block else stride))
            before = channels
    return model.extend(pooled_head(layers, before, classes))
