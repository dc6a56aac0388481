"""Several runs alive at once, each under a launcher of its own, that take turns on the hardware."""

import os
import select
import signal
import sys
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import psutil

from trainmark.launch.filing import note_launch, noted_launch
from trainmark.launch.process import STOP_SIGNALS, TICK_S, stop_requests
from trainmark.launch.ticket import Ticket
from trainmark.launch.turn_order import TurnOrder
from trainmark.machine.memory import host_memory_bytes
from trainmark.machine.programs import die_with_parent
from trainmark.records.record import new_id

# A process and its launchers hold 0.2 to 0.4 GB once the framework is imported. The figure for
# an accelerator allows for its driver, and is a guess.
_IDLE_CPU_BYTES, _IDLE_ACCELERATOR_BYTES = 400 * 2**20, 2**30
# A run is let in if there is this much room, relative to the most that one has taken so far.
_HEADROOM = 1.5
_MOST_AUDITS = 4  # at once, so that none is slowed enough to look stalled


class _Stopped(Exception):
    """The launcher was asked to stop."""


class Member:
    """It waits with a `stage` and its `progress`, or has ended with a `status`."""

    def __init__(self, ticket: Ticket, attempt: Callable[[Ticket], int]) -> None:
        self.ticket = ticket = replace(ticket, job=replace(ticket.job, takes_turns=True))
        self.stage: str | None = None
        self.progress = 0.0
        self.status: int | None = None
        # Opened for both ends, so that neither side ever waits for the other to open it.
        self._wanted = os.open(ticket.run.turn_wanted, os.O_RDWR)
        self._granted = os.open(ticket.run.turn_granted, os.O_RDWR)
        self._alive, held = os.pipe()
        if (pid := os.fork()) == 0:
            _live(ticket, attempt)
        self.pid = pid
        os.close(held)

    def listen(self, requests: list[int]) -> None:
        """Until it asks for a turn, or ends."""
        while not (ready := select.select([self._wanted, self._alive], [], [], TICK_S)[0]):
            if requests:
                raise _Stopped
        if self._alive in ready:
            self.reap()
        else:
            self.stage, progress = os.read(self._wanted, 256).decode().split()[-2:]
            self.progress = float(progress)
        if requests:
            raise _Stopped

    def let_go(self) -> None:
        os.write(self._granted, b".")

    def take_turn(self, requests: list[int]) -> None:
        self.let_go()
        self.listen(requests)

    def has_ended(self, wait_s: float) -> bool:
        if self.status is None and select.select([self._alive], [], [], wait_s)[0]:
            self.reap()
        return self.status is not None

    def reap(self) -> None:
        self.stage, self.status = None, os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        for descriptor in (self._wanted, self._granted, self._alive):
            os.close(descriptor)


def _live(ticket: Ticket, attempt: Callable[[Ticket], int]) -> None:
    status = 1
    try:
        os.setpgid(0, 0)  # or Ctrl-C would reach it twice, which means to kill
        die_with_parent(signal.SIGKILL)
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
        status = attempt(ticket)
    except Exception:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(status)


def can_take_turns(ticket: Ticket) -> bool:
    """It makes the run's pipes. They do not reach into the virtual machine of a Mac's engine."""
    try:
        ticket.run.root.mkdir(parents=True, exist_ok=True)
        for pipe in (ticket.run.turn_wanted, ticket.run.turn_granted):
            pipe.unlink(missing_ok=True)
            os.mkfifo(pipe)
    except OSError:
        return False
    return sys.platform == "linux" or not ticket.image_receipt


def that_fit(tickets: list[Ticket]) -> list[Ticket]:
    """The first ones, whose idle processes take at most half of the free memory."""
    room, fitting = _free_bytes() / 2, list[Ticket]()
    for ticket in tickets:
        spec = ticket.job.spec
        idle = _IDLE_CPU_BYTES if spec.shape.kind == "cpu" else _IDLE_ACCELERATOR_BYTES
        room -= idle * spec.processes_a_node
        if room >= 0 or not fitting:
            fitting.append(ticket)
    return fitting


def take_turns(tickets: list[Ticket], attempt: Callable[[Ticket], int]) -> list[int]:
    """The exit status of each one's `attempt`."""
    with stop_requests() as requests:
        members = [Member(ticket, attempt) for ticket in tickets]
        with suppress(_Stopped):
            for member in members:
                member.listen(requests)
            while waiting := [member for member in members if member.stage]:
                company, most_bytes = _loaded(waiting, requests)
                _train_together(company, requests)
                _audit([member for member in company if member.stage], most_bytes, requests)
        passed_on = 0
        while living := [member for member in members if not member.has_ended(0)]:
            for number in requests[passed_on:]:
                passed_on += 1
                for member in living:
                    os.kill(member.pid, number)
            living[0].has_ended(TICK_S)
    return [member.status or 0 for member in members]


def _loaded(waiting: list[Member], requests: list[int]) -> tuple[list[Member], float]:
    """Those that found room, and the most that one took. They go in turn, as compiling is timed."""
    company, most_bytes = list[Member](), 0.0
    for member in waiting:
        free = _free_bytes()
        if company and free < _HEADROOM * most_bytes:
            break
        member.take_turn(requests)
        most_bytes = max(most_bytes, free - _free_bytes())
        company += [member] if member.stage else []
    return company, most_bytes


def _train_together(company: list[Member], requests: list[int]) -> None:
    together = new_id()
    for member in company if len(company) > 1 else ():
        if launch := noted_launch(member.ticket):
            note_launch(member.ticket, replace(launch, turns=together))
    order = TurnOrder({member: member.ticket.job.spec for member in company})
    while training := {member: member.progress for member in company if member.stage == "train"}:
        for member in order.next_turns(training):
            member.take_turn(requests)
    for member in company:  # a profiler would slow whatever ran beside it
        if member.stage:
            member.take_turn(requests)


def _audit(company: list[Member], most_bytes: float, requests: list[int]) -> None:
    """TensorFlow traces its step again, on one core. PyTorch's threads would spin side by side."""
    specs = [member.ticket.job.spec for member in company]
    can_share = all(
        (spec.cell.framework, spec.shape.kind) == ("tensorflow", "cpu") for spec in specs
    )
    room = int(_free_bytes() / (_HEADROOM * max(most_bytes, _IDLE_CPU_BYTES)))
    at_once = max(1, min(room, _MOST_AUDITS)) if can_share else 1
    going = deque[Member]()
    for member in company:
        if len(going) == at_once:
            going.popleft().listen(requests)
        member.let_go()
        going.append(member)
    for member in going:
        member.listen(requests)


def _free_bytes() -> float:
    """Of the machine, and of what this job was granted."""
    used = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            memory = process.memory_info()
            used += memory.rss - getattr(memory, "shared", 0)
    return min(psutil.virtual_memory().available, host_memory_bytes() - used)
