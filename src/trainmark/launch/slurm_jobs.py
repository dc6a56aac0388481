"""Submitted jobs that no launcher and no invocation is left to answer for."""

import re
import time
from pathlib import Path

from trainmark.errors import UserError
from trainmark.launch import slurm
from trainmark.launch.filing import file_record, noted_launch, record_of
from trainmark.launch.launcher import announce, finished_since_planning
from trainmark.launch.node import Outcome
from trainmark.launch.ticket import Ticket

# The plugin makes a job's comment from its rule and wildcards.
_COMMENT = re.compile(r"rule_train_on_slurm_wildcards_(?P<token>[0-9a-f]+)_(?P<run>.+)")
_LONGEST_POLL_S = 60.0


def jobs_in_flight(queue: Path) -> dict[str, str]:
    """The ids of the jobs that earlier invocations submitted from here, by Job.run_dir."""
    jobs = {}
    for job, comment in slurm.live_jobs().items():
        if match := _COMMENT.fullmatch(comment):
            path = queue / match["token"] / "runs" / f"{match['run']}.json"
            if path.exists():
                jobs[Ticket.read(path).job.run_dir] = job
    return jobs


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
