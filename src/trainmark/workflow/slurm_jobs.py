"""Submitted jobs that no launcher and no invocation is left to answer for."""

import re
import time
from dataclasses import replace
from pathlib import Path

from trainmark.launch.filing import file_record, noted_launch, record_of
from trainmark.launch.launcher import announce, finished_since_planning
from trainmark.launch.node import Outcome
from trainmark.launch.queue import Queue
from trainmark.launch.ticket import Ticket
from trainmark.machine import slurm
from trainmark.spec.errors import UserError

# The plugin makes a job's comment from its rule and wildcards, joined by underscores.
_COMMENT = re.compile(r"rule_train_on_slurm_wildcards_(?P<token>[0-9a-f]+)_(?P<run>.+)")
_LONGEST_POLL_S = 60.0


def jobs_in_flight(queue: Path) -> dict[str, str]:
    """The ids of the jobs that earlier invocations submitted from here, by Job.run_dir."""
    matches = {job: _COMMENT.fullmatch(comment) for job, comment in slurm.live_jobs().items()}
    live = {(match["token"], match["run"]): job for job, match in matches.items() if match}
    jobs = {}
    for token in {token for token, _ in live}:
        for path in (runs := queue / token / "runs").rglob("*.json"):
            if job := live.get((token, "_".join(path.relative_to(runs).with_suffix("").parts))):
                leader = Ticket.read(path)
                for ticket in (leader, *(Ticket.read(Path(file)) for file in leader.company)):
                    jobs[ticket.job.run_dir] = ticket.earlier_job or job
    return jobs


def note_jobs_in_flight(queue: Queue) -> None:
    """So that their runs are awaited, and not submitted again."""
    if queue.site is not None and queue.tickets:
        in_flight = jobs_in_flight(queue.folder.parent)
        for name, ticket in queue.tickets.items():
            queue.tickets[name] = replace(ticket, earlier_job=in_flight.get(ticket.job.run_dir))


def await_job(ticket: Ticket) -> int:
    """Wait for `ticket.earlier_job` in place of submitting its run again."""
    print(f"{ticket.title}: waiting for SLURM job {ticket.earlier_job}, submitted earlier.")
    pause_s = 1.0
    while _may_be_live(ticket.earlier_job):
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.2, _LONGEST_POLL_S)
    file_if_out_of_memory(ticket)
    if finished := finished_since_planning(ticket):
        return announce(ticket, finished)
    raise UserError(
        f"{ticket.title}: SLURM job {ticket.earlier_job} ended without finishing the run. "
        f"Run the same command to try again. Log: {ticket.log}"
    )


def _may_be_live(job: str | None) -> bool:
    try:
        return job in slurm.live_jobs()
    except UserError:
        return True  # the controller is restarting


def file_if_out_of_memory(ticket: Ticket) -> None:
    """Some clusters kill a whole job that exceeds its memory, launcher and all."""
    launch = noted_launch(ticket)
    # When only the run's step is killed, the job itself may count as FAILED.
    if launch and launch.slurm_job and "OUT_OF_MEMORY" in slurm.states(launch.slurm_job):
        reason = f"Out of host memory: SLURM ended job {launch.slurm_job}. Raise slurm.mem_mb."
        file_record(ticket, record_of(ticket, Outcome("oom", reason), None))
