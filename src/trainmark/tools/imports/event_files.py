"""TensorBoard's event files as a history. Each writer has its own way to mark an epoch."""

import hashlib
import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trainmark.parsing.table import plain
from trainmark.spec.errors import UserError
from trainmark.spec.files import file_digest
from trainmark.tools.imports.headers import HELD_OUT, quantity_of
from trainmark.tools.imports.settings import Settings
from trainmark.tools.imports.steps import Entry, by_epoch
from trainmark.tools.imports.trainer import trainer_table

MAX_EVENT_BYTES = 200 * 10**6  # more than for a table, as images and histograms share the files
_FIRST_EVENT = re.compile(rb"(?s).{21,25}brain\.Event:")
# Keras writes `train/` and `validation/`, and torch's `add_scalars` such as `Loss_train/`.
# By TensorFlow's number for it, a tensor's type and the field that holds its values.
_TENSOR_TYPES = {
    1: ("<f4", "float_val"),
    2: ("<f8", "double_val"),
    3: ("<i4", "int_val"),
    9: ("<i8", "int64_val"),
    19: ("<f2", "half_val"),
}
_SPLIT_FOLDER = re.compile(r"(.+_)?(train|training|val|valid|validation|eval|test)", re.I)
_OF_TRAINER = {"train/train_runtime", "eval/runtime", "args/text_summary"}


@dataclass(frozen=True)
class Scalar:
    folder: str  # within the run: empty, or the name of a split's folder
    tag: str
    step: int
    value: float
    opened: float  # when its file was
    written: float


@dataclass
class Events:
    scalars: list[Scalar] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    digest: str = ""


def holds_events(path: Path) -> bool:
    try:
        if path.is_dir() or not path.is_file():  # a pipe can be read only once
            return path.is_dir()
        with path.open("rb") as stream:
            return bool(_FIRST_EVENT.match(stream.read(64)))
    except OSError:
        return False


def read_run(path: Path) -> Events:
    run = Events()
    try:
        root, files = _files(path.resolve(), run.notes)
        if sum(file.stat().st_size for file in files) > MAX_EVENT_BYTES:
            raise UserError(
                f"its events are over {MAX_EVENT_BYTES // 10**6} MB, the limit. Export its scalars "
                "as a table."
            )
        for file in files:
            run.scalars += _scalars(
                file, "" if file.parent == root else file.parent.name, run.notes
            )
        run.digest = hashlib.sha256("".join(map(file_digest, files)).encode()).hexdigest()
    except OSError as error:
        raise UserError(f"it cannot be read ({error.strerror}). Name a history file.") from error
    run.scalars.sort(key=lambda scalar: scalar.written)
    run.notes = list(dict.fromkeys(run.notes))
    return run


def _within(folder: Path, pattern: str = "*tfevents*") -> list[Path]:
    # TensorFlow's profiler leaves a marker that is named like an event file.
    found = (path for path in folder.glob(pattern) if path.suffix != ".profile-empty")
    return sorted(path for path in found if path.is_file())


def _run_of(folder: Path) -> Path:
    return folder.parent if _SPLIT_FOLDER.fullmatch(folder.name) else folder


def _files(path: Path, notes: list[str]) -> tuple[Path, list[Path]]:
    """The run's folder and its files. One half of Keras's pair of folders stands for both."""
    folder = path if path.is_dir() else path.parent
    halves = [folder.parent / half for half in ("train", "validation")]
    if path.is_file() and _within(folder) != [path]:
        if "tfevents" in path.name:
            notes.append("the event files beside it (name the folder to join them)")
        return _run_of(folder) if folder in halves else folder, [path]
    if folder in halves and (files := [file for half in halves for file in _within(half)]):
        return folder.parent, files
    if path.is_file():
        return folder, [path]
    files = _within(folder, "**/*tfevents*")
    runs = sorted({folder if f.parent == folder else _run_of(f.parent) for f in files})
    if not runs:
        raise UserError("it is a folder with no TensorBoard event files. Name a history file.")
    if len(runs) > 1:
        raise UserError(
            f"it holds the events of {len(runs)} runs, such as {runs[0]} and {runs[1]}. Name the "
            "folder of each run."
        )
    return runs[0], files


def _scalars(file: Path, folder: str, notes: list[str]) -> Iterator[Scalar]:
    opened = None
    for event in _events(file, notes):
        opened = opened or event.wall_time
        for each in event.summary.value:
            kind = each.WhichOneof("value")
            plugin = each.metadata.plugin_data.plugin_name
            try:
                if kind == "simple_value":
                    value = np.float32(each.simple_value)
                elif kind == "tensor" and plugin in ("", "scalars"):
                    (value,) = _values_of(each.tensor)
                else:
                    raise ValueError(kind)
                # Through text, so that a single-precision 0.88 does not become 0.8799999952.
                number = float(str(value))
            except (ValueError, TypeError, KeyError):
                notes.append(each.tag)
            else:
                yield Scalar(folder, each.tag, event.step, number, opened, event.wall_time)


def _values_of(tensor: Any) -> np.ndarray:
    number, field = _TENSOR_TYPES[tensor.dtype]
    if tensor.tensor_content:
        return np.frombuffer(tensor.tensor_content, number)
    if any(axis.size != 1 for axis in tensor.tensor_shape.dim):
        raise ValueError("it is no scalar")
    values = getattr(tensor, field) or [0]
    return np.array(values, "<u2").view(number) if field == "half_val" else np.array(values, number)


@contextmanager
def _without_torch() -> Iterator[None]:
    """tensorboardX would import it for its writers, which takes seconds."""
    if is_hidden := "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules["torch"]


def _events(file: Path, notes: list[str]) -> Iterator[Any]:
    """Each is stored as its length and its message, both with a checksum."""
    from google.protobuf.message import DecodeError

    with _without_torch():
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

    def checked(size: int) -> bytes:
        content, checksum = stream.read(size), stream.read(4)
        if len(checksum) < 4:
            raise EOFError
        if int.from_bytes(checksum, "little") != masked_crc32c(content):
            raise DecodeError
        return content

    with file.open("rb") as stream:
        try:
            while stream.peek(1):
                size = int.from_bytes(checked(8), "little")
                yield Event.FromString(checked(min(size, file.stat().st_size)))
        except EOFError:  # a run that is killed, or is still going, leaves half an event
            notes.append(f"the unfinished last event of {file.name}")
        except DecodeError as error:
            raise UserError(f"{file.name} is damaged. Copy it again.") from error


def read_scalars(run: Events, settings: Settings) -> pd.DataFrame:
    scalars, notes = run.scalars, list(run.notes)
    if not scalars:
        raise UserError("its events hold no scalars. Name the folder of a run that logged a loss.")
    tags = {scalar.tag for scalar in scalars}
    # One folder keeps the time, as the files of the others are opened at other moments.
    folders = Counter(scalar.folder for scalar in scalars)
    clock = "train" if "train" in folders else folders.most_common(1)[0][0]
    if "train/epoch" in tags and not _OF_TRAINER.isdisjoint([*tags, *notes]):
        table = trainer_table(of_trainer(scalars), settings)
    elif "epoch_loss" in tags and folders.keys() <= {"train", "validation"}:
        notes += dict.fromkeys(s.tag for s in scalars if not s.tag.startswith("epoch_"))
        table = by_epoch(_of_keras(scalars, clock), settings, progress=True)
    else:
        table = by_epoch(of_a_loop(scalars, clock, settings), settings)
    table.attrs["layout"] = "tensorboard"
    table.attrs["notes"] += notes
    return table


def _entry(scalar: Scalar, name: str, clock: str | None) -> Entry:
    times = (scalar.opened, scalar.written) if scalar.folder == clock else None
    return Entry(f"step {scalar.step}", scalar.step, None, {name: scalar.value}, clock=times)


def of_trainer(scalars: list[Scalar]) -> list[Entry]:
    """The Trainer writes the values of one call to `log`, and then its epoch."""
    log = []
    values: dict[str, float] = {}
    for scalar in scalars:
        name = scalar.tag.removeprefix("train/").replace("/", "_", 1)
        if name == "epoch":
            log.append(
                replace(_entry(scalar, name, scalar.folder), epoch=scalar.value, values=values)
            )
            values = {}
        else:
            values[name] = scalar.value
    return log


def _of_keras(scalars: list[Scalar], clock: str) -> list[Entry]:
    log = []
    for scalar in scalars:
        if (name := scalar.tag.removeprefix("epoch_")) != scalar.tag:
            entry = _entry(scalar, f"val_{name}" if scalar.folder == "validation" else name, clock)
            log.append(replace(entry, step=scalar.step + 1, epoch=scalar.step + 1))
    return log


def of_a_loop(scalars: list[Scalar], clock: str | None, settings: Settings) -> list[Entry]:
    """Lightning's or a user's own, which may log the epoch, or use it as the step."""
    names = [_name(scalar) for scalar in scalars]
    log = [_entry(scalar, name, clock) for scalar, name in zip(scalars, names, strict=True)]
    quantities = {name: quantity_of(name, settings.column) for name in dict.fromkeys(names)}
    marks = {n for n, q in quantities.items() if q == "epoch" or plain(n) == "trainepoch"}
    if marks:
        return [
            replace(entry, epoch=entry.values[name], values={}) if name in marks else entry
            for entry, name in zip(log, names, strict=True)
        ]
    steps: dict[str, set[int]] = {name: set() for name in quantities}
    for scalar, name in zip(scalars, names, strict=True):
        steps[name].add(scalar.step)
    known = [name for name in names if quantities[name]]
    for name, quantity in quantities.items():
        if quantity and (quantity in HELD_OUT or "epoch" in plain(name)):
            last = max(steps[name])
            if _counts_epochs(name, steps[name], known):
                alike = {other for other in steps if max(steps[other]) <= last + 1}
                if not settings.steps_per_epoch or not alike.issuperset(known):
                    return _with_steps_as_epochs(log, alike)
    return log


def _name(scalar: Scalar) -> str:
    if not scalar.folder or plain(scalar.folder).startswith(plain(scalar.tag)):
        return scalar.folder or scalar.tag
    return f"{scalar.folder}/{scalar.tag}"


def _counts_epochs(name: str, steps: set[int], written: list[str]) -> bool:
    """Its steps go up by one from the start, and something else is logged between them."""
    if min(steps) > 1 or max(steps) - min(steps) + 1 != len(steps):
        return False
    alone = all(other == name for other in written)
    return alone or not any(a == b == name for a, b in itertools.pairwise(written))


def _with_steps_as_epochs(log: list[Entry], names: set[str]) -> list[Entry]:
    """The other names count batches, and take the epoch that ends after them."""
    marked, step = [], 0.0
    for entry in log:
        if names.isdisjoint(entry.values):
            step = entry.step
            marked.append(entry)
        else:
            marked.append(replace(entry, epoch=entry.step, step=step + 0.5))
    return marked
