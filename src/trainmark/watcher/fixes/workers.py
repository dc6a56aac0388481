"""More processes that read the batches."""

from typing import Any

from trainmark.watcher.fixes.suggestion import (
    WORTH_IT,
    Shares,
    Suggestion,
    for_each_loader,
    for_trainer,
)
from trainmark.watcher.setup import Setup

_FEWEST, _MOST = 4, 8  # more than the cores still help a loader that waits for storage


def suggest(setup: Setup, shares: Shares) -> Suggestion | None:
    if setup.workers is None or setup.is_stream or shares["input"] < WORTH_IT:
        return None
    number = max(2 * setup.workers, min(max(setup.cores, _FEWEST), _MOST))
    if setup.loop == "trainer" and "loader" not in setup.sites:
        return for_trainer(setup, f"dataloader_num_workers={number}", number=number)
    return Suggestion(
        f"pass `num_workers={number}` to `DataLoader`", setup.sites.get("loader"), number
    )


def apply(torch: Any, feeding: Any, number: int) -> None:
    def change(loader: Any) -> None:
        loader.num_workers, loader.prefetch_factor = number, loader.prefetch_factor or 2

    for_each_loader(torch, change)
