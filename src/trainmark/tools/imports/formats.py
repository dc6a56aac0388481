"""Telling from a file's content which reader it needs."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from trainmark.parsing.table import refuse_other_formats
from trainmark.parsing.text import decode_text
from trainmark.spec.errors import UserError
from trainmark.spec.files import read_at_most
from trainmark.tools.imports import delimited, event_files, mlflow, mlperf, trainer
from trainmark.tools.imports.delimited import read_delimited
from trainmark.tools.imports.event_files import read_scalars
from trainmark.tools.imports.settings import Columns, Settings
from trainmark.tools.imports.structured import read_json, read_pickle

MAX_FILE_BYTES = 20 * 10**6


@dataclass(frozen=True)
class Format:
    """A file is of this format if it has one of the suffixes, or begins with the pattern."""

    suffixes: tuple[str, ...]
    start: bytes | str  # as text, if `read` takes text
    read: Callable[[Any, Columns], pd.DataFrame]


# The first that fits reads the file. If none does, it is a table in text.
FORMATS = [
    Format((".pkl", ".pickle"), rb"\x80", read_pickle),
    Format((), trainer.START, trainer.read_trainer_state),
    Format((), mlperf.START, mlperf.read_mlperf),
    Format((), delimited.START, delimited.read_timm),
    Format((".json", ".jsonl"), r"\s*(\{|\[\s*\{)", read_json),
]


def read_source(path: Path, settings: Settings) -> tuple[pd.DataFrame, str]:
    """The table, and a digest of what it was read from. A run's events may fill several files."""
    if not event_files.holds_events(path):
        content = read_content(path)
        table = read_table(content, path.suffix, settings.column, settings.encoding)
        if table.attrs["layout"] == mlflow.LAYOUT:
            table = mlflow.history_table(table, settings)
        return table, hashlib.sha256(content).hexdigest()
    run = event_files.read_run(path)
    return read_scalars(run, settings), run.digest


def read_content(path: Path) -> bytes:
    try:
        content = read_at_most(path, MAX_FILE_BYTES)
    except OSError as error:
        raise UserError(f"it cannot be read ({error.strerror}). Name a history file.") from error
    if content is None:
        raise UserError(
            f"it is over {MAX_FILE_BYTES // 10**6} MB, the limit for a history. Save only the "
            "values of each epoch."
        )
    return content


def read_table(
    content: bytes, suffix: str, chosen: Columns, encoding: str | None = None
) -> pd.DataFrame:
    """Values as the file has them, by their place in it, such as "line 7".

    Its `attrs` hold the `layout`, `notes` on what was left out, and any dates. They may hold
    `warnings`, settings that the file has `stated`, and others that are `assumed` for its format.
    """
    refuse_other_formats(content)
    if not content.strip():
        raise UserError("it is empty. Copy it again.")
    text = cache(lambda: decode_text(content, encoding, "--encoding"))
    for kind in FORMATS:
        source: Any = content if isinstance(kind.start, bytes) else text()
        if suffix.lower() in kind.suffixes or re.match(kind.start, source):
            return kind.read(source, chosen)
    if (long := mlflow.read_long_form(text())) is not None:
        return long
    return read_delimited(text(), chosen)
