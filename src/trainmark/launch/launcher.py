"""What Snakemake starts: it measures one run, or the runs of a round, that have no record yet.

It starts often, so it imports nothing heavy.
"""

import json
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainmark.events import Notice, emit
from trainmark.job import Job
from trainmark.launch.attempt import CHECKPOINT_MARGIN_S, Attempt, Result
from trainmark.launch.node import Outcome
from trainmark.launch.process import Supervisor, supervising
from trainmark.launch.store import announce, final_record, recover_draft, store_outcome
from trainmark.machine import slurm
from trainmark.machine.locks import host_lock
from trainmark.records.read import has_other_code, read_runs
from trainmark.records.record import UNFINISHED, Record
from trainmark.spec.errors import UserError

STOPPED = 130


@dataclass(frozen=True)
class RunGroup:
    """The runs of one Snakemake job: one alone, or those of a round that take turns."""

    jobs: list[Job]
    inputs: list[str]  # the outputs of the rules that prepare their data and images
    resources: dict[str, int | str] | None = None  # for Snakemake, if the group is submitted
    wait_s: float = 600.0  # for its node, if it is pinned to one
    earlier_job: str | None = None  # of SLURM, which an invocation that died submitted for them

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(vars(self) | {"jobs": [job.to_dict() for job in self.jobs]}))

    @classmethod
    def read(cls, path: Path) -> "RunGroup":
        raw: dict[str, Any] = json.loads(path.read_text())
        return cls([Job.from_dict(job) for job in raw.pop("jobs")], **raw)


def launch(jobs: list[Job], threads: int) -> int:
    """Returns the exit status."""
    with nullcontext() if jobs[0].is_submitted else host_lock(exclusive=True):
        jobs = [job for job in jobs if not _is_measured(job)]
        checkpoints = [job.run.checkpoints()[-1:] for job in jobs]
        with supervising() as supervisor:
            results = _measure(jobs, threads, supervisor)
        left = [job for job in jobs if results.get(job.run_dir) not in ("stored", "failed")]
        if left and not supervisor.requests:
            saved = checkpoints != [job.run.checkpoints()[-1:] for job in jobs]
            return _go_on_later(left, progressed=saved or "stored" in results.values())
    return STOPPED if left else int("failed" in results.values())


def _measure(jobs: list[Job], threads: int, supervisor: Supervisor) -> dict[str, Result]:
    """In turns, as many at a time as there is room for. Then alone, whatever is left."""
    results: dict[str, Result] = {}

    def must_stop() -> bool:
        return bool(supervisor.requests) or "out of time" in results.values()

    if len(jobs) > 1:
        from trainmark.launch.turns import can_take_turns, take_turns, that_fit

        waiting = list(filter(can_take_turns, jobs))
        while not must_stop() and len(group := that_fit(waiting)) > 1:
            for job in group:
                _check_unedited(job)
            early = _have_fitted_together(group)
            attempts = [
                Attempt(
                    replace(job, takes_turns=True, starts_early=early),
                    threads,
                    supervisor,
                    len(group) - 1,
                )
                for job in group
            ]
            take_turns(attempts, supervisor)
            results |= {attempt.job.run_dir: attempt.finish() for attempt in attempts}
            waiting = [job for job in waiting if job.run_dir not in results]
    for job in jobs:
        if not must_stop() and results.get(job.run_dir, "again alone") == "again alone":
            _check_unedited(job)
            results[job.run_dir] = Attempt(job, threads, supervisor).finish()
    return results


def _have_fitted_together(jobs: list[Job]) -> bool:
    """Then commands start side by side, as most of a short round goes into importing."""
    if not all(job.spec.network.command for job in jobs):
        return False
    turns = [
        {each.launch.turns for each in _earlier_runs(job) if each.status == "ok"} for job in jobs
    ]
    return bool(set.intersection(*turns) - {None})


def _earlier_runs(job: Job) -> list[Record]:
    """Of its cell, in this invocation."""
    stored = read_runs(job.study, job.spec.key)
    return [record for record in stored if record.launch.invocation == job.launch.invocation]


def _is_measured(job: Job) -> bool:
    """The job of an invocation that was killed may have finished the run meanwhile."""
    recover_draft(job)
    record = final_record(job)
    if record is None or record.status in UNFINISHED:
        return False
    announce(job, record)
    return True


def _check_unedited(job: Job) -> None:
    """Or the new code's timings would be stored under the old code's hash."""
    if not job.network:
        return
    from trainmark.study.config import Network
    from trainmark.study.networks import identified

    network = Network(**job.network)
    is_edited = identified("", network, Path()).spec.digest != job.spec.network.digest
    for record in _earlier_runs(job)[:1] if network.command else ():
        is_edited |= has_other_code(record, Path(job.workdir or ""))
    if is_edited:
        raise UserError(
            f"{job.title}: {network.source or network.command} was edited after this run was "
            "planned. Run the same command again to measure the new code."
        )


def _go_on_later(jobs: list[Job], progressed: bool) -> int:
    """At SLURM's time limit, put this job back in the queue, or else store why not.

    Snakemake's `retries` could not tell a time limit from a crash or from scancel, and would stop
    after a fixed number of attempts.
    """
    obstacle = "This attempt got no further than the last, so raise slurm.minutes."
    if progressed and (allocation := slurm.allocation()):
        emit(Notice(f"{jobs[0].title}: saved a checkpoint before the time limit; requeueing."))
        try:
            slurm.ask("scontrol", "requeue", allocation.job)
        except UserError as error:
            obstacle = f"It could not be requeued ({error}). The next invocation resumes it."
        else:
            # SLURM now ends this process. Were it to exit first, the job might count as failed.
            time.sleep(CHECKPOINT_MARGIN_S)
            return STOPPED
    outcome = Outcome("timeout", f"It reached the job's time limit. {obstacle}")
    return max(announce(job, store_outcome(job, outcome)) for job in jobs)
