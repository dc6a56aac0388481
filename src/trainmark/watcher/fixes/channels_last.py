"""Convolutions' weights with their channels last, as tensor cores and oneDNN prefer."""

from typing import Any

from trainmark.watcher.fixes.suggestion import (
    MOSTLY,
    Shares,
    Suggestion,
    in_the_model,
    once_for_each_model,
)
from trainmark.watcher.setup import Setup


def suggest(setup: Setup, shares: Shares) -> Suggestion | None:
    if not setup.convolves or setup.is_channels_last or in_the_model(shares) < MOSTLY:
        return None
    return Suggestion("call `model.to(memory_format=torch.channels_last)` before training")


def apply(torch: Any, feeding: Any, number: int) -> None:
    once_for_each_model(feeding, lambda model: model.to(memory_format=torch.channels_last))
