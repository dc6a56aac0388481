"""A perfect loader: the first few batches, again and again."""

import copy
from collections import defaultdict
from itertools import count
from typing import Any

from trainmark.watcher.fixes.suggestion import (
    WORTH_IT,
    Shares,
    Suggestion,
    for_each_loader,
)
from trainmark.watcher.patching import around
from trainmark.watcher.setup import Setup

_KEPT = 3  # which are read before the warm-up ends


def suggest(setup: Setup, shares: Shares) -> Suggestion | None:
    if setup.workers is None or setup.is_stream or shares["input"] < WORTH_IT:
        return None
    return Suggestion("a loader that takes no time")


def apply(torch: Any, feeding: Any, number: int) -> None:
    kept: dict[tuple[int, int], list[Any]] = defaultdict(list)  # by dataset and batch size
    turns = count()

    def without_workers(loader: Any) -> None:
        vars(loader).update(
            num_workers=0, prefetch_factor=None, persistent_workers=False, timeout=0
        )

    for_each_loader(torch, without_workers)

    @around(torch.utils.data._utils.fetch._MapDatasetFetcher, "fetch")
    def _(original: Any, fetcher: Any, indices: Any) -> Any:
        own = kept[id(fetcher.dataset), len(indices) if fetcher.auto_collation else 0]
        if len(own) < _KEPT:
            batch, pin = original(fetcher, indices), torch.utils.data._utils.pin_memory.pin_memory
            own.append(pin(batch) if torch.cuda.is_initialized() else batch)
        batch = own[next(turns) % len(own)]
        return batch if torch.is_tensor(batch) else copy.copy(batch)  # a script may pop its labels
