"""While the clock is stopped, a loader's threads and processes must gain nothing.

They cannot be frozen in the middle of a read. So what they finish in a pause is held back
afterwards, for as long as it would still have taken.
"""

import mmap
import os
import struct
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainmark.watcher.channel import settings
from trainmark.watcher.patching import after_import, around

_LAYOUT = struct.Struct("dd")  # when the present pause began, or 0; and the seconds of all others
_POLL_S = 0.005
_UNDISTURBED = 0.1  # an item that was paused for less of its time shows how long one takes
_LONGER_THAN_EVER = 1.25  # beyond which its producer was idle, and not at work


class Pauses:
    """Of the rank with this id, in memory that it shares with its loader's processes."""

    def __init__(self, pid: int) -> None:
        with _file_of(pid).open("r+b") as file:
            self._shared = mmap.mmap(file.fileno(), _LAYOUT.size)

    @classmethod
    def own(cls) -> "Pauses":
        _file_of(os.getpid()).write_bytes(bytes(_LAYOUT.size))
        _producer.stepping = os.getpid()
        return cls(os.getpid())

    def begin(self) -> None:
        self._shared[:] = _LAYOUT.pack(time.monotonic(), self.seconds())

    def end(self) -> None:
        self._shared[:] = _LAYOUT.pack(0.0, self.seconds())

    def is_paused(self) -> bool:
        return bool(_LAYOUT.unpack(self._shared[:])[0])

    def seconds(self) -> float:
        since, before = _LAYOUT.unpack(self._shared[:])
        return float(before + (time.monotonic() - since if since else 0.0))


def _file_of(pid: int) -> Path:
    return Path(settings().folder, f"pauses-{pid}")


class _Producer(threading.local):
    """One thread's work on an item, from its last use of a queue until it hands the item over."""

    stepping = 0  # the id of the process, in the thread that stops the clock
    _pid = 0
    _pauses: Pauses | None = None
    _is_a_process = False
    _began: tuple[float, float, float] | None = None
    _longest_s = 0.0

    def begin(self) -> None:
        if self.stepping == (pid := os.getpid()):
            return
        if self._pid != pid or not self._pauses:
            self._pid, self._pauses = pid, self._of_its_rank()
        paused_s = self._pauses.seconds() if self._pauses else 0.0
        self._began = time.monotonic(), paused_s, time.thread_time()

    def hand_over(self) -> None:
        if self.stepping == (pid := os.getpid()) or self._pid != pid or not self._began:
            return
        began, paused_before, cpu_before = self._began
        self._pauses = pauses = self._pauses or self._of_its_rank()
        span_s = time.monotonic() - began
        paused_s = pauses.seconds() - paused_before if pauses else 0.0
        if paused_s <= _UNDISTURBED * span_s:
            self._longest_s = max(self._longest_s, span_s)
        if not pauses or paused_s <= 0:
            return
        needed_s = min(span_s, _LONGER_THAN_EVER * self._longest_s)

        def left_s() -> float:
            return needed_s - (time.monotonic() - began - pauses.seconds() + paused_before)

        # Its work would have competed for the cores too. A thread would only hold the GIL.
        cpu_s = left_s() * (time.thread_time() - cpu_before) / span_s * self._is_a_process
        while pauses.is_paused() and left_s() > 0:
            time.sleep(_POLL_S)
        until = time.thread_time() + cpu_s
        while time.thread_time() < until and not pauses.is_paused():
            pass
        while (left := left_s()) > 0:
            time.sleep(max(left, _POLL_S) if pauses.is_paused() else left)

    def _of_its_rank(self) -> Pauses | None:
        processes = sys.modules.get("multiprocessing.process")
        parent = processes.parent_process() if processes else None
        for pid in (os.getpid(), parent.pid if parent else os.getppid()):
            with suppress(OSError, ValueError):
                pauses, self._is_a_process = Pauses(pid), pid != os.getpid()
                return pauses
        return None


_producer = _Producer()
_taken_from: weakref.WeakSet[Any] = weakref.WeakSet()


def backlog() -> int:
    """The items that are ready in the queues from which the script's loop takes."""
    with suppress(NotImplementedError, OSError, ValueError):  # macOS cannot count a process's
        return sum(queue.qsize() for queue in list(_taken_from))
    return 0


def hold_producers() -> None:
    after_import("queue", lambda module: _hold(module.Queue, "get", "put"))
    after_import("multiprocessing.queues", lambda module: _hold(module.Queue, "get", "put"))
    after_import(
        "concurrent.futures._base",
        lambda module: _hold(module.Future, "set_running_or_notify_cancel", "set_result"),
    )


def _hold(kind: Any, taking: str, giving: str) -> None:
    @around(kind, taking)
    def _take(original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            _producer.begin()
            if taking == "get" and threading.current_thread() is threading.main_thread():
                _taken_from.add(args[0])

    @around(kind, giving)
    def _give(original: Any, *args: Any, **kwargs: Any) -> Any:
        _producer.hand_over()
        try:
            return original(*args, **kwargs)
        finally:
            _producer.begin()
