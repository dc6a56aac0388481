"""The job of one run, or of a round that takes turns: it measures what has no record yet.

It starts once a run, so it imports nothing heavy.
"""

from contextlib import nullcontext
from pathlib import Path

from trainmark.launch.attempt import STOPPED, announce, attempt
from trainmark.launch.filing import file_record, read_draft
from trainmark.launch.ticket import Ticket
from trainmark.machine.locks import host_lock
from trainmark.records.read import read_runs, readable_draft
from trainmark.records.record import UNFINISHED, Record
from trainmark.spec.errors import UserError

__all__ = ["STOPPED", "announce", "finished_since_planning", "launch"]


def launch(ticket: Ticket, threads: int) -> int:
    """Returns the job's exit status."""
    with nullcontext() if ticket.slurm else host_lock(exclusive=True):
        if ticket.led_by and (tried := _tried_by_its_leader(ticket)):
            return int(tried.status in UNFINISHED)
        others = (Ticket.read(Path(file)) for file in ticket.company)
        tickets = [ticket, *(other for other in others if not other.earlier_job)]
        open_runs = [each for each in tickets if not _is_settled(each)]
        for each in open_runs:
            _check_unedited(each)
        if len(open_runs) > 1:
            from trainmark.launch.rounds import run_round

            statuses = run_round(open_runs, threads)
        else:
            statuses = {each.name: attempt(each, threads) for each in open_runs}
        if STOPPED in statuses.values():
            return STOPPED
        # On the host, each of the others has a job of its own that fails for it.
        return max(statuses.values(), default=0) if ticket.slurm else statuses.get(ticket.name, 0)


def _is_settled(ticket: Ticket) -> bool:
    # Its launcher was killed, or the disk was full. A checkpoint holds a cut-off run better.
    draft = read_draft(ticket) if ticket.run.checkpoints() else readable_draft(ticket.run)
    if draft:
        file_record(ticket, draft)
    # The job of an invocation that was killed may have finished the run meanwhile.
    if finished := finished_since_planning(ticket):
        announce(ticket, finished)
    return finished is not None


def _tried_by_its_leader(ticket: Ticket) -> Record | None:
    records = read_runs(ticket.folder, ticket.job.spec.key, ticket.job.spec.repeat)
    new = (record for record in records[::-1] if record.id not in ticket.supersedes)
    return next((record for record in new if record.launch.invocation == ticket.invocation), None)


def _check_unedited(ticket: Ticket) -> None:
    """Or the new code's timings would be stored under the old code's hash."""
    if not (written := ticket.network_source or ticket.network_command):
        return
    from trainmark.study.config import Network
    from trainmark.study.networks import identified

    network = Network(
        source=ticket.network_source, command=ticket.network_command, files=ticket.network_files
    )
    if identified("", network, Path()).spec.digest != ticket.job.spec.network.digest:
        raise UserError(
            f"{ticket.title}: {written} was edited after this run was planned. "
            "Run the same command again to measure the new code."
        )


def finished_since_planning(ticket: Ticket) -> Record | None:
    spec = ticket.job.spec
    records = read_runs(ticket.folder, spec.key, spec.repeat)
    new = (record for record in records if record.id not in ticket.supersedes)
    return next((record for record in new if record.status not in UNFINISHED), None)
