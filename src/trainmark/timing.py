"""`timed`: the one line that marks the steps of a loop whose updates trainmark cannot see."""

import os
from typing import TypeVar, cast

Loader = TypeVar("Loader")


def timed(loader: Loader) -> Loader:
    """Wrap the training loader. Outside trainmark it is given back."""
    if "TRAINMARK_WATCH" not in os.environ:
        return loader
    from trainmark.watcher.batches import watched
    from trainmark.watcher.start import start

    start()
    return cast(Loader, watched(loader))
