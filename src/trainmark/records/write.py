"""Writing records, without secrets. The worker uses this too: standard library only."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

from trainmark.paths import RunFolder, StudyFolder
from trainmark.records.record import CUT_OFF, Record, now
from trainmark.spec.files import write_atomically
from trainmark.spec.home import each_text, without_home
from trainmark.spec.secrets import ALIAS, known_secrets
from trainmark.spec.world import World

# The thread that ends a run keeps this, so that no other replaces its record.
DRAFTING = threading.RLock()


def to_json(record: Record) -> str:
    """One line a field, so that a person can read a record and `grep` can search many."""
    stated = asdict(filtered(record)) | {"format": max(record.format, record.spec.least_format)}
    lines = (
        f"  {json.dumps(name)}: {json.dumps(value, allow_nan=False)}"
        for name, value in stated.items()
    )
    return "{\n" + ",\n".join(lines) + "\n}\n"


def store(folder: StudyFolder, record: Record) -> Path:
    """Add a record to a study. Its id makes the name unique, so nothing is overwritten."""
    path = folder.runs / record.spec.key / f"{record.spec.repeat}-{record.id}.json"
    write_atomically(path, to_json(record))
    return path


def write_draft(run: RunFolder, world: World, record: Record) -> None:
    """The record as the worker leaves it for the launcher."""
    if world.rank == 0:
        with DRAFTING:
            write_atomically(run.draft, to_json(replace(record, ended_at=now())))


def keep_draft(run: RunFolder, world: World, record: Record) -> None:
    """What stands if the process is killed now. A full disk costs this, not the run."""
    with suppress(OSError):
        write_draft(run, world, replace(record, status="failed", reason=CUT_OFF))


def filtered(record: Record, text: Callable[[str], str] | None = None) -> Record:
    """Its spec already has aliases, and keeps its hash."""
    text = text or known_secrets().filtered
    spec, evidence, origin = record.spec, record.evidence, record.origin
    levels = spec.cell.environment if spec.cell.dotted else {}
    hidden = {name: level for name, level in levels.items() if ALIAS.search(level)}
    settings = {name: hidden.get(name) or text(v) for name, v in record.machine.settings.items()}
    return replace(
        record,
        reason=record.reason if record.reason == CUT_OFF else text(record.reason),
        warnings=list(map(text, record.warnings)),
        # A dataset's name, which may hold a tokenizer's path, is no part of the hash.
        spec=replace(spec, data=each_text(spec.data, without_home)),
        machine=replace(record.machine, settings=settings),
        evidence=evidence and replace(evidence, top_ops=each_text(evidence.top_ops, text)),
        watched=record.watched and each_text(record.watched, cache(text)),
        split=record.split and each_text(record.split, cache(text)),
        origin=origin and replace(origin, file=text(origin.file)),
    )
