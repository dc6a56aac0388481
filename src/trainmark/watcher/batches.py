"""What is in a batch, and the loader that `timed` gives back."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import partial
from itertools import count
from time import perf_counter
from typing import Any

from trainmark.watcher.stopwatch import stopwatch

# With an optimizer that has not been used after so many batches, the batches are the steps.
_MOST_WITHOUT_UPDATE = 128
_MOST_PARTS = 4  # a longer list is one of samples


def arrays_in(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """With the names of the keys that they are under."""
    if hasattr(value, "shape"):
        yield name, value
    elif depth < 3:
        if isinstance(value, (list, tuple)):
            for part in value[:16]:
                yield from arrays_in(part, name, depth + 1)
        elif isinstance(value, Mapping):
            for key, part in value.items():
                yield from arrays_in(part, str(key), depth + 1)
        elif is_dataclass(value):
            yield from arrays_in(getattr(value, "__dict__", {}), name, depth)


def listed_samples(value: Any) -> int | None:
    """Of a batch that is no array: graphs, texts, or pictures of different sizes."""
    if isinstance(graphs := getattr(value, "num_graphs", None), int):
        return graphs
    if isinstance(value, list | tuple) and value:
        is_pictures = isinstance(value, list) and all(getattr(v, "ndim", 0) == 3 for v in value[:9])
        return len(value) if is_pictures or all(isinstance(v, str) for v in value) else None
    return None


def samples_in(batch: Any) -> int | None:
    if isinstance(batch, list) and len(batch) > _MOST_PARTS:
        sizes = {tuple(getattr(part, "shape", ()))[:1] for part in batch}
        if len(sizes) > 1 or sizes == {()}:
            return len(batch)
    if isinstance(getattr(batch, "num_graphs", None), int):
        return listed_samples(batch)
    if rows := next((array.shape[0] for _, array in arrays_in(batch) if len(array.shape)), None):
        return int(rows)
    parts = batch.values() if isinstance(batch, Mapping) else batch
    is_parts = isinstance(batch, Mapping | tuple | list)
    return next(filter(None, map(listed_samples, [batch, *(parts if is_parts else ())])), None)


class Timed:
    """A step lasts from one request for a batch to the next, unless the updates can be seen."""

    expects_updates = False  # an optimizer of PyTorch's exists, or Keras's `fit` is at work
    is_between_steps = staticmethod(lambda: True)
    in_use = False
    handed_out = 0

    def __init__(self, loader: Any) -> None:
        vars(self).update(_loader=loader, _batches=None)
        Timed.in_use = True

    def __iter__(self) -> Iterator[Any]:
        return _timing(self._loader)

    def __next__(self) -> Any:
        """For a loader that is itself an iterator."""
        vars(self)["_batches"] = self._batches or iter(self)
        return next(self._batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)


class _Sized(Timed):
    def __len__(self) -> int:
        return len(self._loader)


def watched(loader: Any) -> Any:
    if hasattr(loader, "get_train_dataloader"):  # a Trainer, whose updates are seen
        return loader
    return (Timed if _length(loader) is None else _Sized)(loader)


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:  # a DataLoader over a stream has the method, and no length
        return None


def _timing(loader: Iterable[Any]) -> Iterator[Any]:
    """What lies between two passes is not timed, nor is the last step, which may hold it."""
    length = _length(loader)
    stopwatch.suspend()
    if stopwatch.source == "batches" or Timed.is_between_steps():
        stopwatch.resume()
    stopwatch.begin_first_step()
    source = None
    for number in count(1):
        asked_at, waited_s = perf_counter(), stopwatch.waited_s or 0.0
        try:
            source = iter(loader) if source is None else source
            batch = next(source)
        except StopIteration:
            if length != 1:
                stopwatch.suspend()
            return
        stopwatch.waited_s = waited_s + perf_counter() - asked_at
        Timed.handed_out += 1
        samples = samples_in(batch)
        yield batch
        if number == length != 1:
            stopwatch.suspend()
        if not Timed.expects_updates or Timed.handed_out > _MOST_WITHOUT_UPDATE:
            stopwatch.source = stopwatch.source or "batches"
        if stopwatch.source == "batches":
            stopwatch.end_step(partial(tuple, (samples, None)))  # type: ignore[arg-type]
