"""cuDNN tries its algorithms on each new shape, and keeps the fastest."""

from typing import Any

from trainmark.watcher.fixes.suggestion import Shares, Suggestion, for_trainer, once_for_each_model
from trainmark.watcher.setup import Setup


def suggest(setup: Setup, shares: Shares) -> Suggestion | None:
    if setup.device != "cuda" or not setup.convolves or setup.tunes_cudnn:
        return None
    if setup.loop == "lightning":
        return for_trainer(setup, "benchmark=True")
    return Suggestion("set `torch.backends.cudnn.benchmark = True` before training")


def apply(torch: Any, feeding: Any, number: int) -> None:
    once_for_each_model(feeding, lambda _: setattr(torch.backends.cudnn, "benchmark", True))
