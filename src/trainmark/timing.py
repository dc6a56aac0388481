"""`timed`: the one line that lets trainmark measure a training script."""

import os
from typing import TypeVar, cast

from trainmark.spec.world import STOPWATCH

Loader = TypeVar("Loader")


def timed(loader: Loader) -> Loader:
    """Wrap the training loader, or a transformers Trainer. Outside trainmark it is given back."""
    if STOPWATCH not in os.environ:
        return loader
    from trainmark.worker.external.stopwatch import watched

    return cast(Loader, watched(loader))
