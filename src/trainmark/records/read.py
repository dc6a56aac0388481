"""Reading records, and choosing those that count."""

import gc
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TypeVar

import msgspec

from trainmark.paths import RunFolder, StudyFolder
from trainmark.records.record import FORMAT, NEWEST_FORMAT, UNFINISHED, Record, now
from trainmark.spec.cell import COUNTED
from trainmark.spec.errors import UserError
from trainmark.spec.files import joint_digest, stamp_of

Stored = TypeVar("Stored")


@dataclass(frozen=True)
class _Version:
    format: int


def read_versioned(path: Path | str, layout: type[Stored]) -> Stored:
    """A record or a study.json, or a UserError that says why it cannot be used."""
    try:
        with open(path, "rb", buffering=0) as stream:  # noqa: PTH123
            text = stream.read().removeprefix(b"\xef\xbb\xbf")
        try:
            stored = msgspec.json.decode(text, type=layout)
        except msgspec.ValidationError:
            _check_format(path, msgspec.json.decode(text, type=_Version))
            raise
        _check_format(path, stored)
        return stored
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(f"{path} is damaged: {error}.") from error


def _check_format(path: Path | str, stored: object) -> None:
    if (version := getattr(stored, "format", FORMAT)) > NEWEST_FORMAT:
        raise UserError(
            f"{path} has format {version}, and this trainmark reads up to format "
            f"{NEWEST_FORMAT}. Upgrade trainmark to use it."
        )


def readable_draft(run: RunFolder) -> Record | None:
    try:
        return read_record(run.draft)
    except UserError:
        return None


def read_record(path: Path | str) -> Record:
    record = read_versioned(path, Record)
    if problem := _inconsistency(record):
        raise UserError(f"{path} is damaged: {problem}.")
    return record


def _inconsistency(record: Record) -> str | None:
    timing = record.timing
    if record.spec.cell.batch < 1 and not (
        record.spec.cell.batch == COUNTED and record.spec.network.command
    ):
        return "its batch is not positive"
    if len(timing.window_s) != len(timing.window_steps):
        return "its windows have more times than step counts, or fewer"
    if {len(timing.window_samples), len(timing.window_tokens)} - {0, len(timing.window_s)}:
        return "its windows have more counts of samples than times, or fewer"
    if timing.window_s and (min(timing.window_s) <= 0 or min(timing.window_steps) <= 0):
        return "one of its windows has no steps or took no time"
    if len({len(column) for column in vars(record.history).values()}) > 1:
        return "the columns of its history differ in length"
    if len(record.curve.step) != len(record.curve.loss):
        return "the columns of its loss curve differ in length"
    return None


@dataclass(frozen=True)
class StoredRecords:
    """A study's records by the key of their spec, and a sentence for each unusable file."""

    records: dict[str, list[Record]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def read_records(folder: StudyFolder, keys: Iterable[str] | None = None) -> StoredRecords:
    """Every record under runs/, or only those with one of `keys`, superseded or not."""
    on_disk, by_hash = StoredRecords(), keys is not None
    if keys is None:
        keys = sorted(path.name for path in folder.runs.glob("*/"))
    with without_collecting():
        for key in keys:
            # Earlier releases named a cell with the home path in it, under the same hash.
            is_respelled = by_hash and key[-18:-17] == "."
            places = folder.runs.glob(f"*{key[-13:]}") if is_respelled else [folder.runs / key]
            found: dict[str, Record] = {}  # by id: a file copied under a second name counts once
            for path in sorted(file for place in places for file in _record_files(place)):
                try:
                    record = read_record(path)
                    found[record.id] = record
                except UserError as error:
                    on_disk.problems.append(str(error))
            if found:
                on_disk.records[key] = sorted(found.values(), key=_order)
    return on_disk


def _record_files(folder: Path) -> list[str]:
    """As text, since ten thousand Path objects take a fifth of the time to read their files."""
    try:
        names = os.listdir(folder)  # noqa: PTH208
    except OSError:
        return []
    return [f"{folder}/{name}" for name in names if name.endswith(".json") and name[0] != "."]


@contextmanager
def without_collecting() -> Iterator[None]:
    """Records hold millions of floats and no cycles: the collector would only rescan them."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.freeze()  # these two move them to the generation that is seldom scanned
            gc.unfreeze()
            gc.enable()


def read_runs(folder: StudyFolder, key: str, repeat: int | None = None) -> list[Record]:
    """A cell's records. A damaged one does not count, so its run is measured again."""
    records = read_records(folder, [key]).records.get(key, [])
    return [record for record in records if repeat in (None, record.spec.repeat)]


def _order(record: Record) -> tuple[int, str, str, str]:
    """A resumed run keeps the start of the attempt that was killed."""
    return record.spec.repeat, record.started_at or "", record.ended_at or "", record.id


def has_other_files(
    record: Record, directory: Path, stamp: Callable[[Path], str] = stamp_of
) -> bool:
    """Whether any file that a command was seen to read has changed since."""
    if not (watched := record.watched):
        return False
    paths = (directory / Path(name).expanduser() for name in watched.files)
    return joint_digest(map(stamp, paths)) != watched.digest


def has_other_code(record: Record, directory: Path) -> bool:
    """Whether a Python file among those was written after the run had begun."""
    names = (
        name for name in (record.watched.files if record.watched else ()) if name.endswith(".py")
    )
    paths = [directory / Path(name).expanduser() for name in names]
    began = datetime.fromisoformat(record.started_at or now()).timestamp()
    is_newer = any(path.exists() and path.stat().st_mtime > began for path in paths)
    return is_newer and has_other_files(record, directory)


def current(records: list[Record]) -> list[Record]:
    """The records that no later one replaced. A crash never replaces a measurement."""
    by_any = {earlier for record in records for earlier in record.supersedes}
    by_finished = {
        earlier
        for record in records
        if record.status not in UNFINISHED
        for earlier in record.supersedes
    }
    return [
        record
        for record in records
        if record.id not in (by_any if record.status in UNFINISHED else by_finished)
    ]
