"""All the processes that a user's script has started, wherever they have gone."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

# Every process of a task inherits this variable, which names the task's scratch folder.
TASK = "TRAINMARK_TASK"
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """So that a daemon of the script's stays among our descendants."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def descendants() -> list[Any]:
    try:
        import psutil
    except ImportError:  # a user's own environment may lack it
        return []
    return list(psutil.Process().children(recursive=True))


def of_task(scratch: str) -> list[Any]:
    import psutil

    every = psutil.process_iter(["environ"])
    return [each for each in every if (each.info["environ"] or {}).get(TASK) == scratch]


def send(processes: Iterable[Any], number: int) -> None:
    for process in processes:
        with suppress(OSError):
            os.kill(process.pid, number)


def kill(find: Callable[[], list[Any]]) -> None:
    """All are stopped first. One that saw another end might save its model, or start the next."""
    stopped: set[Any] = set()
    while new := set(find()) - stopped:
        send(new, signal.SIGSTOP)
        stopped |= new
    send(stopped, signal.SIGKILL)


def activity(processes: Iterable[Any]) -> tuple[float, float]:
    """The CPU seconds that they have used, and the bytes that they have read and written."""
    cpu_s = moved = 0.0
    for process in processes:
        with suppress(Exception):  # it has ended, or this system does not count bytes
            cpu_s += sum(process.cpu_times()[:4])
            counters = process.io_counters()
            moved += counters.read_chars + counters.write_chars
    return cpu_s, moved
