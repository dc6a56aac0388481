"""Replace this module with yours. trainmark passes the dataset's shape and the config's args."""

import torch
from torch import nn


class Network(nn.Module):
    def __init__(self, channels: int, classes: int, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(channels, width, 3, stride=2),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 3, stride=2),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(3),
            nn.Flatten(),
            nn.Linear(2 * width * 3 * 3, classes),
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # Images come as batch, height, width and channels.
        return self.layers(images.permute(0, 3, 1, 2))


def build(input_shape: tuple[int, ...], classes: int, width: int = 16) -> nn.Module:
    return Network(input_shape[-1], classes, width)
