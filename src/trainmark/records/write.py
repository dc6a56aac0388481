"""Writing records. The worker uses this too: standard library only."""

import json
from dataclasses import asdict
from pathlib import Path

from trainmark.records.filtering import filtered
from trainmark.records.record import Record
from trainmark.spec.files import write_atomically
from trainmark.spec.paths import StudyFolder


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
