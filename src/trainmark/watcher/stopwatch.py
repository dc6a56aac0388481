"""It times as many steps as the worker orders, reports them, and waits for the next order."""

import ast
import atexit
import dis
import json
import linecache
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from trainmark.watcher.channel import LINE, Report, settings
from trainmark.watcher.devices import Devices
from trainmark.watcher.files import is_the_users
from trainmark.watcher.pauses import Pauses, backlog

_PACKAGES = ("torch", "transformers", "timm", "lightning", "tensorflow", "keras", "jax", "numpy")
_TIME_TO_BE_KILLED_S = 5.0
# The samples and tokens of a step. It is called off the clock, as it may have to ask a device.
Count = Callable[[], tuple[float | None, float | None]]


class Stopwatch:
    def __init__(self) -> None:
        self.devices = Devices()
        self.source = ""  # what ends a step
        self.steps = 0  # that have ended, timed or not
        self.first_began: float | None = None
        self.waited_s: float | None = None  # for input, in the step under way
        self.workers = self.batches_ahead = 0
        self.additions: list[Callable[[Report], None]] = []  # to each report
        self._line: Any = None
        self._order: dict[str, Any] = {}
        self._report, self._counts = Report(), list[Count]()
        self._due = self._to_skip = 0
        self._is_running = False
        self._profiler: Any = None

    def begin_first_step(self) -> None:
        self.first_began = self.first_began or time.perf_counter()

    def end_step(self, count: Count, steps: int = 1) -> None:
        if self.devices.is_capturing():
            return
        self.steps += steps
        if self._is_running:
            self.devices.mark()
            self._report.steps += steps
            self._counts.append(count)
            if self.waited_s is not None:
                self._report.waited_s = (self._report.waited_s or 0.0) + self.waited_s
        elif not self._line:
            self._meet()
        if self.steps >= self._due:
            self._pause()
        if not self._is_running:
            self._to_skip -= 1
            if self._to_skip < 0:
                self.resume()
        self.waited_s = self.waited_s and 0.0

    def suspend(self) -> None:
        """The step under way holds something that is no training, so it is not timed.

        Nor are the next, whose batches the loader gets ready meanwhile.
        """
        if self._is_running:
            self._report.seconds += self.devices.seconds_to_mark()
        # If no step has been timed since the last time, none might ever be.
        self._to_skip = self.batches_ahead if self._is_running else 0
        self._is_running = False

    def resume(self) -> None:
        """Between two steps."""
        if self._line and not self._is_running:
            self.devices.wait()
            self.devices.begin()
            self._is_running, self._to_skip = True, 0
            self.waited_s = self.waited_s and 0.0

    def _meet(self) -> None:
        self.devices.find()
        self.devices.wait()
        self._report.first_s = self.first_began and time.perf_counter() - self.first_began
        self._pid, self._pauses = os.getpid(), Pauses.own()
        stack = traceback.walk_stack(None)
        self._loops = [
            (f, n) for f, n in stack if is_the_users(str(Path(f.f_code.co_filename).absolute()))
        ]
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)  # whatever default the script has set
        connection.connect(f"{settings().folder}/{LINE}")
        self._line = connection.makefile("rw")
        atexit.register(self._report_the_end)

    def _pause(self) -> None:
        if self._is_running:
            self._report.seconds += self.devices.seconds()
        self._is_running = False
        self._pauses.begin()
        if self._profiler:
            self._profiler.stop()
            self._profiler.export_chrome_trace(self._order["trace"])
            self._profiler = None
        line = ""
        with suppress(OSError):
            self._send()
            line = self._line.readline()
        if not line:  # the worker has died. An exception would let the script save its model
            time.sleep(_TIME_TO_BE_KILLED_S)
            os.killpg(0, signal.SIGKILL)
        self._order = json.loads(line)
        self._due = self.steps + self._order["steps"]
        self._report, self._counts = Report(), []
        if self._order.get("trace"):
            with suppress(RuntimeError):  # the script has a profiler of its own
                profiler = sys.modules["torch"].profiler.profile(record_shapes=True)
                profiler.start()
                self._profiler = profiler
        self._pauses.end()

    def _report_the_end(self) -> None:
        if os.getpid() != self._pid:
            return
        self.suspend()
        self._report.ended = True
        exits = (_exit_from_loop(frame, line) for frame, line in self._loops)
        self._report.gave_up = next(filter(None, exits), None)
        with suppress(OSError):
            self._send()

    def _send(self) -> None:
        report = self._report
        self.devices.find()
        report.rank, report.size = rank_and_size()
        report.source = self.source
        report.workers, report.batches_ahead = self.workers, max(self.batches_ahead, backlog())
        report.accelerator, report.device_mb = self.devices.model(), self.devices.peak_mb()
        if counts := [count() for count in self._counts]:
            report.samples, report.tokens = (_total(each) for each in zip(*counts, strict=True))
        versions = {name: getattr(sys.modules.get(name), "__version__", "") for name in _PACKAGES}
        report.software = {name: str(version) for name, version in versions.items() if version}
        report.software["python"] = "{}.{}.{}".format(*sys.version_info)
        for add in self.additions:
            add(report)
        print(json.dumps(vars(report)), file=self._line, flush=True)


stopwatch = Stopwatch()


def rank_and_size() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def _total(counts: tuple[float | None, ...]) -> float | None:
    """None if most steps could not be counted. The others did not feed the model."""
    known = [count for count in counts if count is not None]
    return sum(known) if 2 * len(known) > len(counts) else None


def _exit_from_loop(frame: FrameType, step_line: int) -> str | None:
    """The place, if this frame was unwound from inside the loop that took the steps."""
    code = frame.f_code
    if dis.opname[code.co_code[frame.f_lasti]].startswith(("RETURN", "YIELD")):
        return None
    with suppress(SyntaxError, TypeError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))):
            if isinstance(node, ast.For | ast.While):
                lines = range(node.lineno, (node.end_lineno or 0) + 1)
                if step_line in lines and frame.f_lineno in lines:
                    return f"{Path(code.co_filename).name}, line {frame.f_lineno}"
    return None
