"""torch.compile, on each model that the script trains."""

from typing import Any

from trainmark.watcher.fixes.suggestion import (
    MOSTLY,
    Shares,
    Suggestion,
    for_trainer,
    in_the_model,
    once_for_each_model,
)
from trainmark.watcher.setup import Setup


def suggest(setup: Setup, shares: Shares) -> Suggestion | None:
    if setup.is_compiled or in_the_model(shares) < MOSTLY:
        return None
    if setup.loop == "trainer":
        return for_trainer(setup, "torch_compile=True")
    return Suggestion(
        "call `model.compile()` before training, on the model that is called here",
        setup.sites.get("forward"),
    )


def apply(torch: Any, feeding: Any, number: int) -> None:
    once_for_each_model(feeding, lambda model: model.compile())
