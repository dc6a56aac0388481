"""Jobs that are pinned to a node. One that cannot run there is noted, and holds nothing up."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trainmark.launch.filing import file_record, record_of
from trainmark.launch.node import Outcome
from trainmark.launch.ticket import Ticket
from trainmark.records.read import read_runs
from trainmark.records.record import Status


def pinned_ticket(job: Any) -> Ticket | None:
    if "--nodelist" not in str(job.resources.get("slurm_extra")):
        return None
    ticket = Ticket.read(Path(job.params.ticket))
    return ticket if ticket.job.spec.shape.unit else None


def excuse(job: Any, ticket: Ticket, status: Status, reason: str) -> None:
    """Leave a record of why it was not measured, and the receipt that lets the study go on."""
    spec = ticket.job.spec
    if all(
        each.id in ticket.supersedes for each in read_runs(ticket.folder, spec.key, spec.repeat)
    ):
        file_record(ticket, record_of(ticket, Outcome(status, reason), None))
    for receipt in job.output:
        Path(receipt).touch()


class Patience:
    """A node is busy if our jobs have waited for it too long while none of them ran there."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._waiting_since: dict[str, float] = {}
        self._given_up: set[str] = set()

    def run_out(self, jobs: Mapping[str, tuple[Ticket, bool]]) -> list[str]:
        """From each live job's ticket and whether it is pending, the ids of those to give up."""
        now = self._clock()
        nodes = {job: _nodes(ticket) for job, (ticket, _) in jobs.items()}
        pending = [job for job, (_, is_pending) in jobs.items() if is_pending]
        served = {node for job in jobs.keys() - pending for node in nodes[job]}
        self._given_up -= served
        wanted = {node for job in pending for node in nodes[job]} - served | self._given_up
        self._waiting_since = {node: self._waiting_since.get(node, now) for node in wanted}
        late = [
            job
            for job in pending
            if all(now - self._waiting_since.get(n, now) > jobs[job][0].wait_s for n in nodes[job])
        ]
        self._given_up |= {nodes[job][0] for job in late if len(nodes[job]) == 1}
        return late


def _nodes(ticket: Ticket) -> tuple[str, ...]:
    unit = ticket.job.spec.shape.unit
    return unit.nodes if unit else ()
