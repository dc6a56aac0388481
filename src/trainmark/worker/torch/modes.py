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


def is_batch_norm(layer: Any) -> bool:
    return "BatchNorm" in type(layer).__name__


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


def statistics(model: Any, with_weights: bool = True) -> dict[str, Any]:
    """What a forward pass may change: buffers, and frozen weights such as a moving average.

    Frozen weights that outnumber the trained ones are a backbone, and too many to copy.
    """
    frozen = {name: each for name, each in model.named_parameters() if not each.requires_grad}
    are_few = 2 * sum(map(torch.numel, frozen.values())) <= sum(
        map(torch.numel, model.parameters())
    )
    buffers = {name: each for name, each in model.named_buffers() if each.layout == torch.strided}
    return buffers | (frozen if are_few and with_weights else {})


def plain_numbers(model: Any) -> dict[tuple[Any, str], float]:
    """The attributes in which its code could count steps, as a schedule of its own does."""
    return {
        (part, name): value
        for part in model.modules()
        for name, value in vars(part).items()
        if type(value) in (int, float) and value == value  # which NaN is not
    }


@contextmanager
def keeping_state(model: Any, with_weights: bool = True) -> Iterator[list[tuple[Any, str]]]:
    """Statistics and counters are put back, and it lists the latter. A grown cache stays."""
    before = {name: each.detach().clone() for name, each in statistics(model, with_weights).items()}
    numbers, counters = plain_numbers(model), list[tuple[Any, str]]()
    try:
        yield counters
    finally:
        for name, tensor in statistics(model, with_weights).items():
            old = before.get(name, tensor)
            if old.shape == tensor.shape and not torch.equal(old, tensor):
                tensor.data.copy_(old)
        for (part, name), value in plain_numbers(model).items():
            if numbers.get((part, name), value) != value:
                counters.append((part, name))
                setattr(part, name, numbers[part, name])


@contextmanager
def on_training_paths(model: Any, is_sharded: bool = False) -> Iterator[None]:
    """Its code takes the branches of training, while dropout and norms act as in a test."""
    was_training = model.training
    model.train()
    try:
        with keeping_state(model, not is_sharded), without_dropout(model), _LayersAsInATest():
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
