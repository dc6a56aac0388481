"""As many threads as a rank has cores."""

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
    in_kernels = in_the_model(shares) + shares["optimizer"]
    if setup.device != "cpu" or setup.threads == setup.cores or in_kernels < MOSTLY:
        return None
    words = f"call `torch.set_num_threads({setup.cores})` before training"
    return Suggestion(words, setup.sites.get("threads"), setup.cores)


def apply(torch: Any, feeding: Any, number: int) -> None:
    once_for_each_model(feeding, lambda _: torch.set_num_threads(number))
