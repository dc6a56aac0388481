"""Modules as users write them, for the forecast to trace."""

from pathlib import Path

import numpy as np
import torch
from torch import nn


@torch.library.custom_op("mine::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


class Odd(nn.Module):
    def __init__(self, inputs, classes, habit):
        super().__init__()
        self.layer, self.habit = nn.Linear(inputs, classes), habit

    def forward(self, x):
        y = self.layer(x)
        if self.habit == "selects":
            return y + y[y > 0].mean()
        if self.habit == "branches":
            return y if y.sum() > 0 else -y
        if self.habit == "sparse":
            rows = torch.zeros(len(x), dtype=torch.long)
            return nn.functional.embedding(rows, self.layer.weight, sparse=True)[:, : y.shape[1]]
        if self.habit == "skips":
            return x[:, : y.shape[1]] * self.layer.bias if torch.rand([]) < 0.49 else y
        return y + double(x).sum()


class Experts(nn.Module):
    def __init__(self, inputs, classes):
        super().__init__()
        self.gate = nn.Linear(inputs, 4)
        self.experts = nn.ModuleList(nn.Linear(inputs, classes) for _ in range(4))

    def forward(self, x):
        shares, chosen = self.gate(x).softmax(1).topk(2)
        y = torch.zeros(len(x), self.experts[0].out_features)
        for number, expert in enumerate(self.experts):
            rows, places = torch.where(chosen == number)
            y.index_add_(0, rows, expert(x[rows]) * shares[rows, places, None])
        return y


class Tied(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, 64), nn.Linear(64, vocabulary, bias=False)
        self.head.weight = self.embed.weight
        self.places = nn.Parameter(torch.randn(128, 64) / 50)
        self.layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        x = self.embed(ids) + self.places[: ids.shape[1]]
        return self.head(self.layer(x, mask, is_causal=True))


def odd(shape, classes, habit):
    return Odd(shape[0], classes, habit)


def experts(shape, classes):
    return Experts(shape[0], classes)


def tied(shape, vocabulary):
    print("A model may print.")
    return Tied(vocabulary)


def wide(shape, classes, width):
    sizes = [(shape[0], width), (width, width), (width, classes)]
    return nn.Sequential(*(nn.Linear(*size, bias=False) for size in sizes))


def broken(shape, classes, key):
    raise ValueError(f"{key} does not open {Path.home()}/weights")


def greedy(shape, classes):
    return np.ones(2**33)
