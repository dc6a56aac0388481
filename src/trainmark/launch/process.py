"""Running a task to its end: signals are passed on, and it never outlives its launcher."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from trainmark.launch.log import FilteredLog
from trainmark.launch.runtimes import Image, Runtime, Task
from trainmark.machine.cgroup import oom_kills
from trainmark.machine.programs import die_with_parent

Cause = Literal["signal", "stall", "time limit"]

TICK_S = 0.25
# The time to save a checkpoint in. A stalled task will not, so it gets less.
GRACE_S: dict[Cause, float] = {"signal": 60.0, "time limit": 60.0, "stall": 5.0}
# srun passes SIGUSR1 on to its tasks, whereas SIGTERM makes it kill them.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


@dataclass(frozen=True)
class Ending:
    exit_status: int
    stopped_for: Cause | None = None  # if the launcher asked it to stop
    out_of_memory: bool = False  # on the host, as the cgroup proves

    @property
    def signal(self) -> signal.Signals | None:
        """That killed it. Container engines and srun report signal N as 128 + N."""
        number = -self.exit_status if self.exit_status < 0 else self.exit_status - 128
        return next((known for known in signal.Signals if known == number), None)


class Stall:
    """Tells when a heartbeat has stood still for too long.

    It counts ticks, as the file's time is another host's and the job may have been suspended.
    """

    def __init__(self, heartbeat: Path, limit_s: float) -> None:
        self.heartbeat, self.limit_s = heartbeat, limit_s
        self.last_beat: int | None = None
        self.still_s = 0.0

    def tick(self) -> bool:
        self.still_s += TICK_S
        with suppress(OSError):
            if (beat := self.heartbeat.stat().st_mtime_ns) != self.last_beat:
                self.last_beat, self.still_s = beat, 0.0
        return self.still_s > self.limit_s


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Collect the signals that ask this process to stop, instead of dying of them."""
    received: list[int] = []
    before = {
        number: signal.signal(number, lambda caught, _: received.append(caught))
        for number in STOP_SIGNALS
        if signal.getsignal(number) != signal.SIG_IGN  # as SIGHUP is under nohup
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def supervise(
    runtime: Runtime,
    task: Task,
    image: Image | None,
    output: IO[Any] | None,
    watch: Callable[[], Cause | None] = lambda: None,
) -> Ending:
    """`watch` is called on each tick, and stops the task by naming a cause."""
    kills_before = oom_kills()
    with (
        stop_requests() as requests,
        closing(FilteredLog(output or sys.stdout)) as log,
        _guarded(runtime, task) as enlist,
    ):
        command = runtime.command(task, image)
        process = subprocess.Popen(
            command.argv,
            env=command.environment,
            stdin=subprocess.DEVNULL,
            stdout=log.unfiltered,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=enlist,
        )
        ends = _ending_within_a_tick(process, log.catch_up)
        cause: Cause | None = None
        while cause is None and not ends():
            cause = "signal" if requests else watch()
        if cause:
            _stop(runtime, task, process.pid, ends, GRACE_S[cause], requests)
        ending = Ending(process.wait(), "signal" if requests else cause)
    by_kernel = not cause and ending.signal == signal.SIGKILL and oom_kills() != kills_before
    return Ending(ending.exit_status, ending.stopped_for, by_kernel)


def _ending_within_a_tick(
    process: subprocess.Popen[bytes], on_tick: Callable[[], object]
) -> Callable[[], bool]:
    """`wait` with a timeout polls, and each look takes a core from the run that is being timed."""
    waiter = threading.Thread(target=process.wait, daemon=True)
    waiter.start()

    def ends() -> bool:
        waiter.join(TICK_S)
        on_tick()
        return not waiter.is_alive()

    return ends


def _stop(
    runtime: Runtime,
    task: Task,
    pid: int,
    ends: Callable[[], bool],
    grace_s: float,
    requests: list[int],
) -> None:
    runtime.signal(task, pid, signal.SIGTERM)
    for _ in range(round(grace_s / TICK_S)):
        if ends():
            return
        if requests.count(signal.SIGINT) > 1:
            break
    runtime.signal(task, pid, signal.SIGKILL)


@contextmanager
def _guarded(runtime: Runtime, task: Task) -> Iterator[Callable[[], None]]:
    """Fork a guard that kills what is left of the task once the launcher lets go of it, or dies.

    The guard shares the launcher's file locks, so no other run starts until that is done.
    """
    reading, writing = os.pipe()
    if (guard := os.fork()) == 0:
        try:
            os.setsid()
            os.close(writing)
            with os.fdopen(reading) as pipe:
                pid = pipe.read()
            if pid:
                runtime.signal(task, int(pid), signal.SIGKILL)
            runtime.clean_up(task)
        finally:
            os._exit(0)
    os.close(reading)

    def enlist() -> None:
        """Called in the task's process, so that there is no moment when it is unguarded."""
        os.write(writing, str(os.getpid()).encode())
        die_with_parent(signal.SIGTERM)  # in case the guard is killed along with the launcher

    try:
        yield enlist
    finally:
        os.close(writing)
        os.waitpid(guard, 0)
