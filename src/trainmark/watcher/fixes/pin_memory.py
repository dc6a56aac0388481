"""Batches in page-locked memory, from which a GPU copies faster."""

from typing import Any

from trainmark.watcher.fixes.suggestion import Shares, Suggestion, for_each_loader, for_trainer
from trainmark.watcher.setup import Setup


def suggest(setup: Setup, shares: Shares) -> Suggestion | None:
    if setup.device != "cuda" or setup.workers is None or setup.pins_memory or setup.is_stream:
        return None
    if setup.loop == "trainer" and "loader" not in setup.sites:
        return for_trainer(setup, "dataloader_pin_memory=True")
    return Suggestion("pass `pin_memory=True` to `DataLoader`", setup.sites.get("loader"))


def apply(torch: Any, feeding: Any, number: int) -> None:
    for_each_loader(torch, lambda loader: setattr(loader, "pin_memory", True))
