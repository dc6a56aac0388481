"""What `timed` gives a script: its loader, with a stopwatch between the batches."""

from collections.abc import Iterator
from typing import Any

from trainmark.worker.external.stopwatch import stopwatch


def watched(loader: Any) -> Any:
    if not hasattr(loader, "get_train_dataloader"):
        return (_SizedLoader if _length(loader) is not None else _Loader)(loader)
    make = loader.get_train_dataloader
    loader.get_train_dataloader = lambda: watched(make())
    return loader


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:  # a DataLoader over a stream has the method, and no length
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        vars(self).update(_loader=loader, _batches=None)

    def __iter__(self) -> Iterator[Any]:
        return stopwatch().batches(self._loader, _length(self._loader))

    def __next__(self) -> Any:
        """For a loader that is itself an iterator."""
        vars(self)["_batches"] = self._batches or iter(self)
        return next(self._batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)


class _SizedLoader(_Loader):
    def __len__(self) -> int:
        return len(self._loader)
