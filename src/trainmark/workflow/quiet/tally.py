"""How far an invocation has come, told from its tickets and from what their runs have stored."""

import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from trainmark.launch.filing import noted_launch
from trainmark.launch.ticket import Ticket
from trainmark.records.read import read_runs
from trainmark.records.record import UNFINISHED, Record

_TAIL_BYTES = 400


class Tally:
    """Several runs may be alive at once, and a later wave adds to the total."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.total = 0
        self.ended: dict[str, Record] = {}  # by the run's folder
        self.alive: list[Ticket] = []
        self._clock = clock
        self._first_start: float | None = None
        self._last_end = 0.0
        self._nearly_ended = 0  # those that were alive beside the run that ended last

    def update(self, tickets: Iterable[Ticket]) -> list[tuple[Ticket, Record]]:
        """Returns the runs that have ended since the last call."""
        runs = {ticket.job.run_dir: ticket for ticket in tickets}
        waiting = [ticket for name, ticket in runs.items() if name not in self.ended]
        ended = [(ticket, record) for ticket in waiting if (record := _outcome(ticket))]
        self.ended |= {ticket.job.run_dir: record for ticket, record in ended}
        before = {ticket.job.run_dir for ticket in self.alive}
        self.alive = [t for t in waiting if t.job.run_dir not in self.ended and _has_begun(t)]
        self.total = len(runs)
        if self._first_start is None and self.alive:
            self._first_start = self._clock()
        if ended:
            self._last_end = self._clock()
            self._nearly_ended = sum(ticket.job.run_dir in before for ticket in self.alive)
        return sorted(ended, key=lambda pair: pair[1].ended_at or "")

    @property
    def seconds_left(self) -> float | None:
        """At the pace of the runs that have ended. None where that pace tells nothing."""
        if not self.ended or self._first_start is None:
            return None
        done = len(self.ended) + self._nearly_ended
        each_s = (self._last_end - self._first_start) / done
        left_s = each_s * (self.total - done) - (self._clock() - self._last_end)
        return left_s if left_s > 0 else None


def _outcome(ticket: Ticket) -> Record | None:
    spec = ticket.job.spec
    # Names first, as reading every waiting run's earlier records would load the machine.
    stored = (ticket.folder.runs / spec.key).glob(f"{spec.repeat}-*.json")
    if all(path.stem.partition("-")[2] in ticket.supersedes for path in stored):
        return None
    for record in reversed(read_runs(ticket.folder, spec.key, spec.repeat)):
        # What a killed invocation left is stored as failed, and then measured again.
        settles = record.status not in UNFINISHED or record.launch.invocation == ticket.invocation
        if settles and record.id not in ticket.supersedes:
            return record
    return None


def _has_begun(ticket: Ticket) -> bool:
    launch = noted_launch(ticket)
    return launch is not None and launch.invocation == ticket.invocation


def own_estimate(ticket: Ticket) -> str:
    """What the worker last logged of its time left, which is all there is in a long first run."""
    with suppress(OSError), ticket.log.open("rb") as log:
        log.seek(max(log.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        if found := re.search(rb"(about [\w:, ]+ left)\s*$", log.read()):
            return "" if found[1].endswith(b" 0:00:00 left") else found[1].decode()
    return ""
