"""The runs of a round, all alive at once, take turns on the hardware. worker/pacer.py asks."""

import os
import random
import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Generic, TypeVar

import psutil

from trainmark.job import Job
from trainmark.launch.attempt import Attempt
from trainmark.launch.node import image_of
from trainmark.launch.process import Supervisor
from trainmark.machine.limits import host_memory_bytes
from trainmark.records.record import new_id
from trainmark.spec.run import RunSpec

# A worker holds 0.2 to 0.4 GB once the framework is imported. The figure for an accelerator
# allows for its driver, and is a guess.
_IDLE_CPU_BYTES, _IDLE_ACCELERATOR_BYTES = 400 * 2**20, 2**30
_MOST_RUNS = 200  # each holds four of the launcher's 1,024 file descriptors
# A run is let in if there is this much room, relative to the most that one has taken so far.
_HEADROOM = 1.5
_MOST_AUDITS = 4  # at once, so that none is slowed enough to look stalled

Run = TypeVar("Run")


class Member:
    """A run of the round. It waits for its `stage`, which is None once it has ended."""

    def __init__(self, attempt: Attempt, supervisor: Supervisor) -> None:
        self.attempt, self.spec, self._supervisor = attempt, attempt.job.spec, supervisor
        self.stage: str | None = None
        self.share_done = 0.0
        # Opened for both ends, so that neither side ever waits for the other to open it.
        self._wanted = os.open(attempt.job.run.turn_wanted, os.O_RDWR)
        self._granted = os.open(attempt.job.run.turn_granted, os.O_RDWR)

    def listen(self) -> None:
        """Until it asks for a turn, or ends."""
        worker = self.attempt.worker
        if worker and not self._supervisor.wait(worker.process, [self._wanted]):
            self.stage, share = os.read(self._wanted, 4096).decode().split()[-2:]
            self.share_done = float(share)
            return
        self.stage = None
        os.close(self._wanted)
        os.close(self._granted)
        self.attempt.finish()

    def let_go(self) -> None:
        os.write(self._granted, b".")

    def take_turn(self) -> None:
        self.let_go()
        self.listen()


def can_take_turns(job: Job) -> bool:
    """It makes the run's pipes. They do not reach into the virtual machine of a Mac's engine."""
    try:
        job.run.root.mkdir(parents=True, exist_ok=True)
        for pipe in (job.run.turn_wanted, job.run.turn_granted):
            pipe.unlink(missing_ok=True)
            os.mkfifo(pipe)
    except OSError:
        return False
    return sys.platform == "linux" or not (image := image_of(job)) or image.runtime == "host"


def that_fit(jobs: list[Job]) -> list[Job]:
    """The first ones, whose idle processes take at most half of the free memory."""
    room, fitting = _free_bytes() / 2, list[Job]()
    for job in jobs[:_MOST_RUNS]:
        idle = _IDLE_CPU_BYTES if job.spec.shape.kind == "cpu" else _IDLE_ACCELERATOR_BYTES
        room -= idle * job.spec.processes_a_node
        if room >= 0 or not fitting:
            fitting.append(job)
    return fitting


def take_turns(attempts: list[Attempt], supervisor: Supervisor) -> None:
    """Until all have ended."""
    members = [Member(attempt, supervisor) for attempt in attempts]
    for member in members:
        member.listen()
    while waiting := [member for member in members if member.stage]:
        loaded, most_bytes = _load(waiting)
        _train(loaded)
        _audit([member for member in loaded if member.stage], most_bytes)


def _load(waiting: list[Member]) -> tuple[list[Member], float]:
    """Those that found room, and the most that one took. They go in turn, as compiling is timed."""
    loaded, most_bytes = list[Member](), 0.0
    for member in waiting:
        free = _free_bytes()
        if loaded and free < _HEADROOM * most_bytes:
            break
        member.take_turn()
        most_bytes = max(most_bytes, free - _free_bytes())
        loaded += [member] if member.stage else []
    return loaded, most_bytes


def _train(members: list[Member]) -> None:
    shared_id = new_id()
    for member in members if len(members) > 1 else ():
        if not member.attempt.job.launch.turns:
            member.attempt.note_turns(shared_id)
    order = TurnOrder({member: member.spec for member in members})
    while training := {each: each.share_done for each in members if each.stage == "train"}:
        for member in order.next_turns(training):
            member.take_turn()
    for member in members:  # a profiler would slow whatever ran beside it
        if member.stage:
            member.take_turn()


def _audit(members: list[Member], most_bytes: float) -> None:
    """TensorFlow traces its step again, on one core. PyTorch's threads would spin side by side."""
    kinds = {(member.spec.cell.framework, member.spec.shape.kind) for member in members}
    room = int(_free_bytes() / (_HEADROOM * max(most_bytes, _IDLE_CPU_BYTES)))
    at_once = max(1, min(room, _MOST_AUDITS)) if kinds == {("tensorflow", "cpu")} else 1
    if all(member.spec.network.command for member in members):
        at_once = min(len(members), _MOST_AUDITS)  # they have all been alive together
    going = deque[Member]()
    for member in members:
        if len(going) == at_once:
            going.popleft().listen()
        member.let_go()
        going.append(member)
    for member in going:
        member.listen()


def _free_bytes() -> float:
    """Of the machine, and of what this job was granted."""
    used = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            memory = process.memory_info()
            used += memory.rss - getattr(memory, "shared", 0)
    return min(psutil.virtual_memory().available, host_memory_bytes() - used)


class TurnOrder(Generic[Run]):
    """All runs keep the same pace, and those that do the same work stay close."""

    def __init__(self, specs: Mapping[Run, RunSpec]) -> None:
        self._work = {run: (spec.cell.network, spec.cell.batch) for run, spec in specs.items()}
        self._random = random.Random(min((spec.run_seed for spec in specs.values()), default=0))
        self._before: dict[Run, float] = {}
        self._stride = dict.fromkeys(specs, 0.0)  # the share of a run that its last turn took

    def next_turns(self, progress: Mapping[Run, float]) -> list[Run]:
        """The run that lags, with those of its kind that it would otherwise overtake, shuffled."""
        for run, done in progress.items():
            if done > self._before.setdefault(run, done):
                self._stride[run], self._before[run] = done - self._before[run], done
        due = {
            run: done + self._random.random() * self._stride[run] for run, done in progress.items()
        }
        last = min(due, key=lambda run: (due[run], self._random.random()))
        turns = [
            run
            for run, done in progress.items()
            if self._work[run] == self._work[last]
            and done <= progress[last] + self._stride[last] / 2
        ]
        self._random.shuffle(turns)
        return turns
