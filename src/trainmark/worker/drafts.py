"""The record as the worker leaves it for the launcher."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainmark.records.record import CUT_OFF, Record, now
from trainmark.records.write import to_json
from trainmark.spec.files import write_atomically
from trainmark.spec.job import Job
from trainmark.spec.paths import RunFolder
from trainmark.spec.world import World


def write_draft(job: Job, world: World, record: Record) -> None:
    if world.rank == 0:
        draft = RunFolder(Path(job.run_dir)).draft
        write_atomically(draft, to_json(replace(record, ended_at=now())))


def draft_so_far(job: Job, world: World, record: Record) -> None:
    """What stands if the process is killed now. A full disk costs this, not the run."""
    with suppress(OSError):
        write_draft(job, world, replace(record, status="failed", reason=CUT_OFF))
