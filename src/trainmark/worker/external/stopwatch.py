"""Inside a user's script: it times as many steps as the worker orders, and reports them.

A step lasts from one request for a batch to the next. It imports only what the script has.
"""

import atexit
import json
import os
import socket
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import count
from time import perf_counter
from typing import Any

from trainmark.spec.world import STOPWATCH

_PACKAGES = ("torch", "transformers", "timm", "lightning", "tensorflow", "keras", "jax", "numpy")


class Stopwatch:
    def __init__(self) -> None:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(os.environ[STOPWATCH])
        self._line = connection.makefile("rw")
        self._order: dict[str, Any] = {"steps": 0}
        self._steps, self._seconds, self._waited_s = 0, 0.0, 0.0
        self._since: float | None = None  # while the clock runs
        self._asked_at = 0.0
        self._leading_sizes: list[int] | None = None
        self._profiler: Any = None
        atexit.register(self._report_the_end)

    def batches(self, loader: Iterable[Any], length: int | None) -> Iterator[Any]:
        """An epoch's last step is left out: it may be short, and an evaluation may end it."""
        self._drop_open_step()
        source = None
        for number in count(1):
            if self._steps == self._order["steps"]:
                self._report_and_await_order()
            if is_last := number == length and number > 1:
                self._pause()
            self._asked_at = perf_counter()
            if self._since is None and not is_last:
                _wait_for_the_device()
                self._since = self._asked_at = perf_counter()
            try:
                source = source or _each_of(loader)
                batch = next(source)
            except StopIteration:
                self._pause(less_s=perf_counter() - self._asked_at)
                return
            waited_s = perf_counter() - self._asked_at
            self._leading_sizes = self._leading_sizes or _leading_sizes(batch)
            yield batch
            if not is_last:
                self._steps += 1
                self._waited_s += waited_s

    def _pause(self, less_s: float = 0.0) -> None:
        if self._since is not None:
            _wait_for_the_device()
            self._seconds += perf_counter() - self._since - less_s
            self._since = None

    def _drop_open_step(self) -> None:
        """The script left its loop, and what it has done since is no training."""
        if self._since is not None:
            self._seconds += self._asked_at - self._since
            self._since = None

    def _report_and_await_order(self) -> None:
        self._pause()
        if self._profiler:
            self._profiler.stop()
            self._profiler.export_chrome_trace(self._order["trace"])
            self._profiler = None
        self._report(ended=False)
        if not (line := self._line.readline()):
            atexit.unregister(self._report_the_end)
            raise SystemExit(0)  # the run has all its steps; `finally` blocks still run
        self._order = json.loads(line)
        self._steps, self._seconds, self._waited_s = 0, 0.0, 0.0
        if self._order.get("trace") and (torch := sys.modules.get("torch")):
            self._profiler = torch.profiler.profile(record_shapes=True)
            self._profiler.start()

    def _report_the_end(self) -> None:
        self._drop_open_step()
        with suppress(OSError):
            self._report(ended=True)

    def _report(self, *, ended: bool) -> None:
        cuda = _cuda()
        report = {
            "rank": int(os.environ.get("RANK", 0)),
            "size": int(os.environ.get("WORLD_SIZE", 1)),
            "ended": ended,
            "error": repr(getattr(sys, "last_value", None))[:1000],
            "steps": self._steps,
            "seconds": self._seconds,
            "waited_s": self._waited_s,
            "leading_sizes": self._leading_sizes,
            "accelerator": cuda and cuda.get_device_name(),
            "device_mb": cuda and cuda.max_memory_allocated() / 2**20,
            "software": {
                name: str(version)
                for name in _PACKAGES
                if (version := getattr(sys.modules.get(name), "__version__", None))
            },
        }
        print(json.dumps(report), file=self._line, flush=True)


stopwatch = cache(Stopwatch)


def _each_of(loader: Iterable[Any]) -> Iterator[Any]:
    """Lazily, so that starting the loader's processes counts as waiting for input."""
    yield from loader


def _cuda() -> Any:
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def _wait_for_the_device() -> None:
    if cuda := _cuda():
        cuda.synchronize()
    elif "torch" in sys.modules:
        return
    elif tensorflow := sys.modules.get("tensorflow"):
        tensorflow.test.experimental.sync_devices()
    elif jax := sys.modules.get("jax"):
        jax.block_until_ready(jax.live_arrays())


def _leading_sizes(batch: Any) -> list[int] | None:
    """Of its first array. One of the first two is the batch, whichever way time runs."""
    if shape := getattr(batch, "shape", None):
        return [int(size) for size in shape[:2]]
    parts = batch.values() if isinstance(batch, Mapping) else batch
    if isinstance(batch, Mapping | tuple) or (isinstance(batch, list) and len(batch) <= 4):
        return next(filter(None, map(_leading_sizes, parts)), None)
    return None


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
