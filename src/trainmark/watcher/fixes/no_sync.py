"""With accumulation under DDP, an all-reduce after only the last of a step's passes."""

from collections import defaultdict
from contextlib import nullcontext
from importlib import import_module
from typing import Any

from trainmark.watcher.fixes.suggestion import Shares, Suggestion
from trainmark.watcher.patching import around
from trainmark.watcher.setup import Setup


def suggest(setup: Setup, shares: Shares) -> Suggestion | None:
    if (passes := setup.all_reduces) < 2:
        return None
    words = f"take all but the last of a step's {passes} passes under `with model.no_sync():`"
    return Suggestion(words, setup.sites.get("forward"), passes)


def apply(torch: Any, feeding: Any, number: int) -> None:
    passes: dict[int, int] = defaultdict(int)  # by model, since the last update

    @around(torch.nn.parallel.DistributedDataParallel, "forward")
    def _(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        passes[id(model)] += torch.is_grad_enabled()
        with model.no_sync() if passes[id(model)] % number else nullcontext():
            return original(model, *args, **kwargs)

    optimizers = import_module("torch.optim.optimizer")
    optimizers.register_optimizer_step_post_hook(lambda *_: passes.clear())
