"""From what a worker left in its run folder to a stored record, and whether a run has ended."""

import shutil
from collections import deque
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import msgspec

from trainmark.events import Ended, emit
from trainmark.job import Job
from trainmark.launch.node import Outcome
from trainmark.records.read import read_runs, readable_draft
from trainmark.records.record import CUT_OFF, UNFINISHED, Launch, Record, now
from trainmark.records.write import filtered, store

_LAST_LINES = 3


def final_record(job: Job) -> Record | None:
    """The record with which the run has ended since it was planned, if it has.

    A measurement ends it, whoever took it. A failure ends it only for the invocation that saw it.
    """
    stored = read_runs(job.study, job.spec.key, job.spec.repeat)
    new = [record for record in stored if record.id not in job.supersedes]
    measured = [record for record in new if record.status not in UNFINISHED]
    own = [record for record in new if record.launch.invocation == job.launch.invocation]
    return (measured or own)[-1] if measured or own else None


def announce(job: Job, record: Record) -> int:
    """Returns the exit status. One broken unit of a fleet must not keep the others waiting."""
    emit(Ended(job.run_dir, job.title, str(job.log), record.status, record.reason))
    return int(record.status in UNFINISHED and not (record.spec.shape.unit or job.may_fail))


def whole_draft(job: Job) -> Record | None:
    """The worker's record, if it got as far as to end the run itself."""
    draft = readable_draft(job.run)
    return draft if draft and draft.reason != CUT_OFF else None


def recover_draft(job: Job) -> None:
    """Its launcher was killed, or the disk was full. A checkpoint holds a cut-off run better."""
    draft = whole_draft(job) if job.run.checkpoints() else readable_draft(job.run)
    if draft:
        store_record(job, draft)


def store_outcome(job: Job, outcome: Outcome) -> Record:
    """For a run that no attempt saw to its end."""
    return store_record(job, record_of(job, outcome, None))


def record_of(job: Job, outcome: Outcome, started_at: str | None) -> Record:
    """A worker that was killed leaves the windows that it had timed, and where it ran."""
    record = readable_draft(job.run) or Record(
        status="failed", reason=CUT_OFF, spec=job.spec, started_at=started_at
    )
    if record.reason == CUT_OFF:
        record = replace(record, status=outcome.status, reason=outcome.reason, ended_at=now())
    if record.status == "failed" and outcome.diagnosis:
        record = replace(record, reason=f"{outcome.diagnosis} {record.reason}")
    if record.status in UNFINISHED and record.spec.network.command:
        record = replace(record, reason=f"{record.reason} {_last_words(job.log)}".strip())
    if record.disturbance.other_gpu_processes is None:
        others = replace(record.disturbance, other_gpu_processes=outcome.other_gpu_processes)
        record = replace(record, disturbance=others)
    return record


def store_record(job: Job, record: Record) -> Record:
    """Store it, and only then let go of the draft. Safe to repeat after a kill at any point."""
    spec, run = job.spec, job.run
    stored = [each.id for each in read_runs(job.study, spec.key, spec.repeat)]
    record = filtered(replace(record, launch=last_launch(job) or job.launch, supersedes=stored))
    if run.trace.exists():
        job.study.traces.mkdir(exist_ok=True)
        run.trace.replace(job.study.traces / f"{spec.key}.json")
    if record.id not in stored:
        store(job.study, record)
        if record.status != "ok":
            with suppress(OSError), job.log.open("a") as log:
                print(f"--- {record.status}: {record.reason}", file=log)
    if record.status in UNFINISHED:
        run.draft.unlink(missing_ok=True)
        run.job.unlink(missing_ok=True)
        return record
    # The draft is what marks these checkpoints as spent, so it goes last.
    for checkpoint in run.checkpoints():
        checkpoint.unlink()
    shutil.rmtree(run.root, ignore_errors=True)
    return record


def last_launch(job: Job) -> Launch | None:
    """Of the attempt that the run folder is from, which another invocation may have made."""
    with suppress(OSError, ValueError, TypeError, KeyError, msgspec.DecodeError):
        if (launch := Job.read(job.run.job).launch).runtime:
            return launch
        # Where the run folders of earlier releases have it.
        return msgspec.json.decode((job.run.root / "launch.json").read_bytes(), type=Launch)
    return None


def _last_words(log: Path) -> str:
    """Of a user's script, in this attempt."""
    with suppress(OSError), log.open(errors="replace") as stream:
        lines = [line.strip() for line in deque(stream, maxlen=50)]
        attempt = takewhile(lambda line: not line.startswith("--- attempt"), reversed(lines))
        own = [
            line
            for line in attempt
            if not line.startswith(("failed: ", "timeout: ", "Compiled in ", "Warmed up in "))
        ]
        if said := [line[:200] for line in own if line.strip("^~=- ")][:_LAST_LINES]:
            return f"Its log ends: {' | '.join(reversed(said))}"
    return ""
