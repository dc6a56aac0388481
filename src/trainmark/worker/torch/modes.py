"""Running a model so that it draws no dropout, or so that it keeps no trace of the pass."""

import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_RATE = re.compile(r"p|.*(dropout|drop_prob|drop_rate|pdrop|layerdrop).*|(attn|proj)_drop")


def seed_all(seed: int) -> None:
    for seed_one in (random.seed, np.random.seed, torch.manual_seed):
        seed_one(seed)


def dropout_rates(model: Any) -> dict[tuple[Any, str], float]:
    return {
        (part, name): rate
        for part in model.modules()
        for name, rate in vars(part).items()
        if isinstance(rate, float) and 0 < rate < 1 and _RATE.fullmatch(name)
    }


@contextmanager
def without_dropout(model: Any) -> Iterator[None]:
    rates = dropout_rates(model)
    for part, name in rates:
        setattr(part, name, 0.0)
    try:
        yield
    finally:
        for (part, name), rate in rates.items():
            setattr(part, name, rate)


@contextmanager
def keeping_buffers(model: Any) -> Iterator[None]:
    """Running statistics and counters are put back. A cache that has grown stays."""
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    try:
        yield
    finally:
        for name, buffer in model.named_buffers():
            old = before.get(name, buffer)
            if old.shape == buffer.shape and not torch.equal(old, buffer):
                buffer.data.copy_(old)


@contextmanager
def on_training_paths(model: Any) -> Iterator[None]:
    """Its code takes the branches of training, while dropout and norms act as in a test."""
    was_training = model.training
    model.train()
    try:
        with without_dropout(model), keeping_buffers(model), _LayersAsInATest():
            yield
    finally:
        model.train(was_training)


class _LayersAsInATest(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        lacks_statistics = func is torch.nn.functional.batch_norm and args[1] is None
        if kwargs.get("training") and not lacks_statistics:
            kwargs = kwargs | {"training": False}
        return func(*args, **kwargs)
