"""One kernel for the whole update."""

from typing import Any

from trainmark.watcher.fixes.suggestion import WORTH_IT, Shares, Suggestion, for_trainer
from trainmark.watcher.patching import around
from trainmark.watcher.setup import Setup

_FUSABLE = ("Adam", "AdamW", "SGD")


def suggest(setup: Setup, shares: Shares) -> Suggestion | None:
    if setup.optimizer not in _FUSABLE or setup.is_fused or shares["optimizer"] < WORTH_IT:
        return None
    if setup.loop == "trainer" and "optimizer" not in setup.sites and setup.optimizer == "AdamW":
        return for_trainer(setup, 'optim="adamw_torch_fused"')
    words = f"pass `fused=True` to `{setup.optimizer}`, with no `foreach`"
    return Suggestion(words, setup.sites.get("optimizer"))


def apply(torch: Any, feeding: Any, number: int) -> None:
    def fused(original: Any, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs | {"fused": True, "foreach": None})

    for name in _FUSABLE:
        around(getattr(torch.optim, name), "__init__")(fused)
