"""A perfect network: DDP keeps each rank's gradients to itself."""

from typing import Any

from trainmark.watcher.fixes.suggestion import WORTH_IT, Shares, Suggestion
from trainmark.watcher.patching import around
from trainmark.watcher.setup import Setup


def suggest(setup: Setup, shares: Shares) -> Suggestion | None:
    if not setup.uses_ddp or shares["communication"] < WORTH_IT:
        return None
    return Suggestion("an all-reduce that takes no time")


def apply(torch: Any, feeding: Any, number: int) -> None:
    @around(torch.nn.parallel.DistributedDataParallel, "forward")
    def _(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        with model.no_sync():
            return original(model, *args, **kwargs)
