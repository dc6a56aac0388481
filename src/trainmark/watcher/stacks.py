"""Which of the user's lines a thread is at, sampled from another thread."""

import os
import re
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FrameType

from trainmark.watcher.files import is_the_users
from trainmark.watcher.setup import Place

_EVERY_S = 0.002
_SWITCH_S = 0.0005  # or Python code would keep the sampler out, and seem to take no time
# What the hooks cannot see is known by the library that is at work, as "file:function".
_OF_LIBRARIES = {
    "communication": r"/distributed_c10d\.py:|:_distributed_broadcast_coalesced$|/ddp_comm_hooks/",
    "input": r"/watcher/batches\.py:_timing$",
    "optimizer": r"/torch/(nn/utils/clip_grad|amp/grad_scaler)\.py:|/torch/optim/.*:zero_grad$",
    "forward": r"/torch/nn/(functional|modules/loss)\.py:",
    "other": r"/torch/fx/traceback\.py:format_stack$",  # anomaly detection's
}
_READS_DATA = re.compile(
    r"_*(get|next|load|read|fetch|sample|make)_?(batch|data|sample)(es|s)?|batches|__next__"
)

# The phase by the hooks, the phase by the stack, and the line.
Sampled = dict[tuple[str, str, Place | None], float]


@cache
def users_file(name: str) -> str | None:
    path, here = Path(name).absolute(), Path.cwd()
    if name.startswith("<") or not is_the_users(str(path)):
        return None
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def place_of(frame: FrameType | None) -> Place | None:
    """The innermost of the user's lines."""
    for each in outwards(frame):
        if file := users_file(each.f_code.co_filename):
            return Place(file, each.f_lineno or each.f_code.co_firstlineno, each.f_code.co_name)
    return None


@cache
def _phase_of(file: str, function: str) -> str | None:
    if users_file(file):
        return "input" if _READS_DATA.fullmatch(function) else None
    found = (p for p, pattern in _OF_LIBRARIES.items() if re.search(pattern, f"{file}:{function}"))
    return next(found, None)


def _corrected(phase: str, stack: list[CodeType]) -> str:
    found = [each for code in stack if (each := _phase_of(code.co_filename, code.co_name))]
    if phase == "other" and found:
        return found[-1]
    return next((each for each in found if each in ("communication", "other")), phase)


class Sampler:
    """Of the thread that makes it. Each sample stands for the time since the one before."""

    def __init__(self, phase: Callable[[], str]) -> None:
        self._phase, self._watched = phase, threading.get_ident()
        self._seconds: Sampled = defaultdict(float)
        self._lock, self._goes_on = threading.Lock(), True
        self._switch_s = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_S)
        self._pid = os.getpid()
        threading.Thread(target=self._sample, daemon=True).start()

    def watches_this_thread(self) -> bool:
        return (os.getpid(), threading.get_ident()) == (self._pid, self._watched)

    def take(self) -> Sampled:
        with self._lock:
            taken, self._seconds = self._seconds, defaultdict(float)
        return taken

    def stop(self) -> None:
        self._goes_on = False
        sys.setswitchinterval(self._switch_s)

    def _sample(self) -> None:
        before = time.perf_counter()
        while self._goes_on:
            time.sleep(_EVERY_S)
            frame, phase = sys._current_frames().get(self._watched), self._phase()
            place, now = place_of(frame), time.perf_counter()
            key = phase, _corrected(phase, [each.f_code for each in outwards(frame)]), place
            with self._lock:
                self._seconds[key] += now - before
            before, frame = now, None  # a frame would keep its tensors alive
