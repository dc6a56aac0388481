"""One attempt at one run: start its worker, watch it, and see to it that it ends in a record."""

import signal
import time
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from trainmark.events import Paused, Progressed, Started, emit
from trainmark.job import Job
from trainmark.launch.node import Outcome, Worker, image_of, start_worker
from trainmark.launch.process import TICK_S, Cause, Ending, Supervisor
from trainmark.launch.ranks import start_ranks
from trainmark.launch.store import announce, record_of, store_record, whole_draft
from trainmark.machine import slurm
from trainmark.machine.hardware import take_every_gpu
from trainmark.records.record import Launch, Record, now
from trainmark.spec.errors import UserError
from trainmark.spec.files import write_atomically

# After the first two the run has a record. "failed" also fails the launcher.
Result = Literal["stored", "failed", "again alone", "out of time", "stopped"]
CHECKPOINT_MARGIN_S = 120


class Attempt:
    def __init__(self, job: Job, threads: int, supervisor: Supervisor, rivals: int = 0) -> None:
        """`rivals` is the number of runs with which it takes turns."""
        allocation = slurm.allocation()
        self.job = job = replace(job, launch=_launch_facts(job, allocation))
        self.worker: Worker | None = None  # unless it could not be started
        self._supervisor, self._rivals, self._started_at = supervisor, rivals, now()
        self._result: Result | None = None
        self._refusal = Outcome()
        job.run.draft.unlink(missing_ok=True)
        write_atomically(job.run.job, job.to_json())
        job.log.parent.mkdir(exist_ok=True)
        emit(Started(job.run_dir, job.title, str(job.log), resumes=bool(job.run.checkpoints())))
        self._log = job.log.open("a")
        print(f"--- attempt started at {self._started_at}", file=self._log, flush=True)
        elsewhere = job.spec.shape.nodes > 1 or slurm.outside_allocation()
        if job.takes_every_gpu and not elsewhere:
            take_every_gpu()
        start = start_ranks if elsewhere else start_worker
        try:
            self.worker = start(job, threads, supervisor, self._log, Watchdog(job, allocation))
        except UserError as error:
            self._refusal = Outcome(reason=str(error))

    def note_turns(self, shared_id: str) -> None:
        self.job = replace(self.job, launch=replace(self.job.launch, turns=shared_id))
        write_atomically(self.job.run.job, self.job.to_json())

    def finish(self) -> Result:
        """Wait for the worker, and store what it left. A second call only gives the result."""
        if self._result is None:
            outcome = self._refusal
            if self.worker:
                outcome = self.worker.outcome(self._supervisor.ending_of(self.worker.process))
            self._log.close()
            self._result = self._judged(outcome)
        return self._result

    def _judged(self, outcome: Outcome) -> Result:
        job = self.job
        if outcome.stopped_for == "time limit" and not whole_draft(job):
            emit(Paused(job.run_dir, ""))
            return "out of time"
        if outcome.stopped_for == "signal" and not whole_draft(job):
            job.run.draft.unlink(missing_ok=True)  # what it had measured is in its checkpoint
            emit(Paused(job.run_dir, f"{job.title}: stopped. Run the same command again to go on."))
            return "stopped"
        record = record_of(job, outcome, self._started_at)
        if self._rivals and _may_be_for_rivals(record, outcome):
            job.run.draft.unlink(missing_ok=True)
            why = f"{record.status} beside other runs, so it will run alone."
            emit(Paused(job.run_dir, f"{job.title}: {why}"))
            return "again alone"
        if held := record.disturbance.other_gpu_processes:
            strangers = replace(record.disturbance, other_gpu_processes=max(0, held - self._rivals))
            record = replace(record, disturbance=strangers)
        return "failed" if announce(job, store_record(job, record)) else "stored"


class Watchdog:
    """It stops a worker whose heartbeat stands still, or whose SLURM job is near its time limit.

    It counts ticks, as the file's time is another host's and the job may have been suspended.
    """

    def __init__(self, job: Job, allocation: slurm.Allocation | None) -> None:
        self._job, self._deadline = job, float("inf")
        self._last_beat: int | None = None
        self._still_s, self._seconds_left = 0.0, ""
        # In the user's own allocation, SLURM's SIGTERM at the limit saves the checkpoint.
        if job.is_submitted and allocation and allocation.limit_s and allocation.left_s is not None:
            margin_s = min(CHECKPOINT_MARGIN_S, allocation.limit_s / 4)
            self._deadline = time.monotonic() + allocation.left_s - margin_s

    def __call__(self) -> Cause | None:
        heartbeat = self._job.run.heartbeat
        self._still_s += TICK_S
        with suppress(OSError):
            if (beat := heartbeat.stat().st_mtime_ns) != self._last_beat:
                self._last_beat, self._still_s = beat, 0.0
                if (left := heartbeat.read_text()).isdigit() and left != self._seconds_left:
                    self._seconds_left = left
                    emit(Progressed(self._job.run_dir, int(left)))
        if time.monotonic() > self._deadline:
            return "time limit"
        return "stall" if self._still_s > self._job.stall_s else None


def _may_be_for_rivals(record: Record, outcome: Outcome) -> bool:
    """Memory may have run out, a GPU may admit only one process, or a port may be taken."""
    was_killed = Ending(outcome.exit_status).signal == signal.SIGKILL
    on_gpu = record.spec.shape.kind == "gpu"
    signs = ("ddress already in use", "script was killed by signal 9")
    is_suspect = was_killed or on_gpu or any(sign in record.reason for sign in signs)
    return record.status == "oom" or (record.status == "failed" and is_suspect)


def _launch_facts(job: Job, allocation: slurm.Allocation | None) -> Launch:
    image = image_of(job)
    facts = replace(
        job.launch,
        runtime=image.runtime if image else "host",
        image_digest=image.digest if image else None,
        log=str(job.log.relative_to(job.study.root)),
    )
    if allocation is None:
        return facts
    nodes = allocation.nodes[: job.spec.shape.nodes]
    return replace(facts, slurm_job=allocation.job, nodes=nodes, exclusive=allocation.exclusive)
