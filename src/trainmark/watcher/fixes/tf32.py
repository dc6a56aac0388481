"""Products of float32 matrices on tensor cores, with 10 bits of mantissa."""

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
    if not (setup.lacks_tf32 and setup.is_float32) or in_the_model(shares) < MOSTLY:
        return None
    words = 'call `torch.set_float32_matmul_precision("high")` before training'
    return Suggestion(words, lowers_precision=True)


def apply(torch: Any, feeding: Any, number: int) -> None:
    once_for_each_model(feeding, lambda _: torch.set_float32_matmul_precision("high"))
