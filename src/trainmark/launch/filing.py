"""From what an attempt left in its run folder to a stored record."""

import shutil
from collections import deque
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import msgspec

from trainmark.launch.node import Outcome
from trainmark.launch.ticket import Ticket
from trainmark.records.read import read_runs, readable_draft
from trainmark.records.record import CUT_OFF, UNFINISHED, Launch, Record, now
from trainmark.records.write import store
from trainmark.spec.files import write_atomically

_LAST_LINES = 3


def _launch_file(ticket: Ticket) -> Path:
    return ticket.run.root / "launch.json"


def note_launch(ticket: Ticket, launch: Launch) -> None:
    """So that the attempt can still be filed if its launcher is killed."""
    write_atomically(_launch_file(ticket), msgspec.json.encode(launch).decode())


def noted_launch(ticket: Ticket) -> Launch | None:
    try:
        return msgspec.json.decode(_launch_file(ticket).read_bytes(), type=Launch)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def read_draft(ticket: Ticket) -> Record | None:
    """The worker's record, if it got as far as to end the run itself."""
    draft = readable_draft(ticket.run)
    return draft if draft and draft.reason != CUT_OFF else None


def record_of(ticket: Ticket, outcome: Outcome, started_at: str | None) -> Record:
    """A worker that was killed leaves the windows that it had timed, and where it ran."""
    record = readable_draft(ticket.run) or Record(
        status="failed", reason=CUT_OFF, spec=ticket.job.spec, started_at=started_at
    )
    if record.reason == CUT_OFF:
        record = replace(record, status=outcome.status, reason=outcome.reason, ended_at=now())
    if record.status == "failed" and outcome.diagnosis:
        record = replace(record, reason=f"{outcome.diagnosis} {record.reason}")
    if record.status in UNFINISHED and record.spec.network.command:
        record = replace(record, reason=f"{record.reason} {_last_words(ticket.log)}".strip())
    if record.disturbance.other_gpu_processes is None:
        others = replace(record.disturbance, other_gpu_processes=outcome.other_gpu_processes)
        record = replace(record, disturbance=others)
    return record


def _last_words(log: Path) -> str:
    """Of a user's script, in this attempt."""
    with suppress(OSError), log.open(errors="replace") as stream:
        lines = [line.strip() for line in deque(stream, maxlen=50)]
        attempt = takewhile(lambda line: not line.startswith("--- attempt"), reversed(lines))
        own = [line for line in attempt if not line.startswith(("failed: ", "Compiled in "))]
        if said := [line[:200] for line in own if line.strip("^~=- ")][:_LAST_LINES]:
            return f"Its log ends: {' | '.join(reversed(said))}"
    return ""


def file_record(ticket: Ticket, record: Record) -> None:
    """Store it, and only then let go of the draft. Safe to repeat after a kill at any point."""
    spec, run = ticket.job.spec, ticket.run
    stored = read_runs(ticket.folder, spec.key, spec.repeat)
    if run.trace.exists():
        ticket.folder.traces.mkdir(exist_ok=True)
        run.trace.replace(ticket.folder.traces / f"{spec.key}.json")
    if all(earlier.id != record.id for earlier in stored):
        launch = noted_launch(ticket) or Launch()
        supersedes = [earlier.id for earlier in stored]
        store(ticket.folder, replace(record, launch=launch, supersedes=supersedes))
    if record.status in UNFINISHED:
        run.draft.unlink(missing_ok=True)
        _launch_file(ticket).unlink(missing_ok=True)
        return
    # The draft is what marks these checkpoints as spent, so it goes last.
    for checkpoint in run.checkpoints():
        checkpoint.unlink()
    shutil.rmtree(run.root, ignore_errors=True)
