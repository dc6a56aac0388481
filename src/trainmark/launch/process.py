"""Running tasks to their end: signals are passed on, and none outlives its launcher."""

import os
import pickle
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any, Literal

from trainmark.launch.log import FilteredLog
from trainmark.launch.runtimes.task import Image, Runtime, Task
from trainmark.machine import family
from trainmark.machine.limits import oom_kills
from trainmark.machine.programs import die_with_parent

Cause = Literal["signal", "stall", "time limit"]
# It is called on each tick, and stops its task by naming a cause.
Watch = Callable[[], Cause | None]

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


class Process:
    """One task. It has an `ending` once it has ended and nothing is left of it."""

    def __init__(
        self,
        runtime: Runtime,
        task: Task,
        image: Image | None,
        output: IO[Any] | None,
        watch: Watch,
        guard: "_Guard",
    ) -> None:
        self.ending: Ending | None = None
        self._runtime, self._task, self._watch, self._guard = runtime, task, watch, guard
        self._cause: Cause | None = None
        self._grace_s, self._kills_before = 0.0, oom_kills()
        guard.tell(runtime, task, 0)
        command = runtime.command(task, image)
        self._log = FilteredLog(output or sys.stdout)
        self._popen = subprocess.Popen(
            command.argv,
            env=command.environment,
            stdin=subprocess.DEVNULL,
            stdout=self._log.unfiltered,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=self._enlist,
        )

    def _enlist(self) -> None:
        """Called in the task's process, so that there is no moment when it is unguarded."""
        self._guard.tell(self._runtime, self._task, os.getpid())
        die_with_parent(signal.SIGTERM)  # in case the guard is killed along with the launcher

    def look(self, requests: list[int], is_tick: bool) -> None:
        if (status := self._popen.poll()) is not None:
            self._end(Ending(status, "signal" if requests else self._cause))
            return
        if is_tick:
            self._log.catch_up()
        if self._cause is None:
            self._cause = "signal" if requests else self._watch() if is_tick else None
            if self._cause:
                self._grace_s = GRACE_S[self._cause]
                self._runtime.signal(self._task, self._popen.pid, signal.SIGTERM)
            return
        self._grace_s -= TICK_S * is_tick
        if self._grace_s <= 0 or requests.count(signal.SIGINT) > 1:
            self._runtime.signal(self._task, self._popen.pid, signal.SIGKILL)

    def _end(self, ending: Ending) -> None:
        is_killed = not self._cause and ending.signal == signal.SIGKILL
        by_kernel = is_killed and oom_kills() != self._kills_before
        _clear_away(self._runtime, self._task, self._popen.pid)
        self._guard.tell(self._runtime, self._task, None)
        self._log.close()
        self.ending = Ending(ending.exit_status, ending.stopped_for, by_kernel)


class Supervisor:
    """It sleeps between ticks, as each look takes a core from the run that is being timed."""

    def __init__(self, requests: list[int], wakeup: int, guard: "_Guard") -> None:
        self.requests = requests  # the signals that have asked the launcher to stop
        self._wakeup, self._guard = wakeup, guard
        self._running: list[Process] = []
        self._next_tick = time.monotonic() + TICK_S

    def start(
        self,
        runtime: Runtime,
        task: Task,
        image: Image | None,
        output: IO[Any] | None,
        watch: Watch = lambda: None,
    ) -> Process:
        self._running.append(Process(runtime, task, image, output, watch, self._guard))
        return self._running[-1]

    def wait(self, process: Process, pipes: Sequence[int] = ()) -> Ending | None:
        """Until it ends, or one of the pipes has something to read. All others are looked after."""
        while not process.ending:
            pause_s = max(0.0, self._next_tick - time.monotonic())
            ready = select.select([self._wakeup, *pipes], [], [], pause_s)[0]
            if has_signal := self._wakeup in ready:
                os.read(self._wakeup, 4096)
            if is_tick := time.monotonic() >= self._next_tick:
                self._next_tick = time.monotonic() + TICK_S
            if has_signal or is_tick:
                for each in self._running:
                    each.look(self.requests, is_tick)
                self._running = [each for each in self._running if not each.ending]
            if any(pipe in ready for pipe in pipes):
                break
        return process.ending

    def ending_of(self, process: Process) -> Ending:
        ending = self.wait(process)
        assert ending
        return ending


@contextmanager
def supervising() -> Iterator[Supervisor]:
    with stop_requests() as requests, _Guard() as guard:
        wakeup, waker = os.pipe()
        os.set_blocking(waker, False)
        before = signal.signal(signal.SIGCHLD, lambda *_: None), signal.set_wakeup_fd(waker)
        try:
            yield Supervisor(requests, wakeup, guard)
        finally:
            signal.signal(signal.SIGCHLD, before[0])
            signal.set_wakeup_fd(before[1])
            os.close(wakeup)
            os.close(waker)


def supervise(
    runtime: Runtime,
    task: Task,
    image: Image | None,
    output: IO[Any] | None,
    watch: Watch = lambda: None,
) -> Ending:
    """One task by itself."""
    with supervising() as supervisor:
        return supervisor.ending_of(supervisor.start(runtime, task, image, output, watch))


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


class _Guard:
    """A process that kills what is left of the tasks once the launcher lets go of it, or dies.

    It shares the launcher's file locks, so no other run starts until that is done.
    """

    def __enter__(self) -> "_Guard":
        reading, self._pipe = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                os.setsid()
                os.close(self._pipe)
                self._keep_watch(os.fdopen(reading, "rb"))
            finally:
                os._exit(0)
        self._pid = pid
        os.close(reading)
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._pipe)
        os.waitpid(self._pid, 0)

    def tell(self, runtime: Runtime, task: Task, pid: int | None) -> None:
        """`pid` is 0 before the task has started, and None once it is gone."""
        with suppress(BrokenPipeError), open(self._pipe, "wb", closefd=False) as pipe:
            pickle.dump((runtime, task, pid), pipe)

    @staticmethod
    def _keep_watch(pipe: IO[bytes]) -> None:
        tasks = {}
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                runtime, task, pid = pickle.load(pipe)
                tasks[task.name] = runtime, task, pid
        for runtime, task, pid in tasks.values():
            if pid is not None:
                _clear_away(runtime, task, pid)


def _clear_away(runtime: Runtime, task: Task, pid: int) -> None:
    if task.inherits_all:  # a user's script, whose processes may have left the group
        family.kill(lambda: family.of_task(str(task.scratch)))
    if pid:
        runtime.signal(task, pid, signal.SIGKILL)
    runtime.clean_up(task)
