"""Submitted jobs for which no launcher answers: left by another invocation, killed, or stuck."""

import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from trainmark.events import Notice, emit
from trainmark.job import Job
from trainmark.launch.launcher import RunGroup
from trainmark.launch.node import Outcome
from trainmark.launch.store import announce, final_record, last_launch, store_outcome
from trainmark.machine import slurm
from trainmark.records.record import UNFINISHED
from trainmark.spec.errors import UserError

# The plugin makes a job's comment from its rule and wildcards, joined by underscores.
_COMMENT = re.compile(r"rule_train\w*?_on_slurm_wildcards_(?P<token>[0-9a-f]+)_(?P<group>.+)")
_LONGEST_POLL_S = 60.0


def jobs_in_flight(queues: Path) -> dict[str, str]:
    """The ids of the jobs that earlier invocations submitted from here, by Job.run_dir."""
    matches = {job: _COMMENT.fullmatch(comment) for job, comment in slurm.live_jobs().items()}
    live = {(match["token"], match["group"]): job for job, match in matches.items() if match}
    found: dict[str, str] = {}
    for token in {token for token, _ in live}:
        for folder in (queues / token / "alone", queues / token / "rounds"):
            for path in folder.rglob("*.json"):
                wildcards = "_".join(path.relative_to(folder).with_suffix("").parts)
                if slurm_job := live.get((token, wildcards)):
                    found |= {job.run_dir: slurm_job for job in RunGroup.read(path).jobs}
    return found


def await_job(group: RunGroup) -> int:
    """Wait for `group.earlier_job` in place of submitting its runs again."""
    title = group.jobs[0].title
    emit(Notice(f"{title}: waiting for SLURM job {group.earlier_job}, submitted earlier."))
    pause_s = 1.0
    while _may_be_live(group.earlier_job):
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.2, _LONGEST_POLL_S)
    unfinished = []
    for job in group.jobs:
        store_if_out_of_memory(job)
        if (record := final_record(job)) and record.status not in UNFINISHED:
            announce(job, record)
        else:
            unfinished.append(job)
    if unfinished:
        raise UserError(
            f"{unfinished[0].title}: SLURM job {group.earlier_job} ended without finishing the "
            f"run. Run the same command to try again. Log: {unfinished[0].log}"
        )
    return 0


def _may_be_live(slurm_job: str | None) -> bool:
    try:
        return slurm_job in slurm.live_jobs()
    except UserError:
        return True  # the controller is restarting


def store_if_out_of_memory(job: Job) -> None:
    """Some clusters kill a whole job that exceeds its memory, launcher and all."""
    launch = last_launch(job)
    # When only the run's step is killed, the job itself may count as FAILED.
    if launch and launch.slurm_job and "OUT_OF_MEMORY" in slurm.states(launch.slurm_job):
        reason = f"Out of host memory: SLURM ended job {launch.slurm_job}. Raise slurm.mem_mb."
        announce(job, store_outcome(job, Outcome("oom", reason)))


class Patience:
    """A node is busy if our jobs have waited for it too long while none of them ran there."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._waiting_since: dict[str, float] = {}
        self._given_up: set[str] = set()

    def run_out(self, jobs: Mapping[str, tuple[RunGroup, bool]]) -> list[str]:
        """From each live job's group and whether it is pending, the ids of those to give up."""
        now = self._clock()
        nodes = {job: _nodes(group) for job, (group, _) in jobs.items()}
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


def _nodes(group: RunGroup) -> tuple[str, ...]:
    unit = group.jobs[0].spec.shape.unit
    return unit.nodes if unit else ()
