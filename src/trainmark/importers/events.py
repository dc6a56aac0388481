"""Finding the event files of one TensorBoard run, and reading the scalars in them."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from trainmark.spec.errors import UserError
from trainmark.spec.files import file_digest

MAX_EVENT_BYTES = 200 * 10**6  # more than for a table, as images and histograms share the files
_FIRST_EVENT = re.compile(rb"(?s).{21,25}brain\.Event:")
# Keras writes `train/` and `validation/`, and torch's `add_scalars` such as `Loss_train/`.
_SPLIT_FOLDER = re.compile(r"(.+_)?(train|training|val|valid|validation|eval|test)", re.I)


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
    from tensorboard.util.tensor_util import make_ndarray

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
                    (value,) = make_ndarray(each.tensor).flat
                else:
                    raise ValueError(kind)
                # Through text, so that a single-precision 0.88 does not become 0.8799999952.
                number = float(str(value))
            except (ValueError, TypeError, KeyError):
                notes.append(each.tag)
            else:
                yield Scalar(folder, each.tag, event.step, number, opened, event.wall_time)


def _events(file: Path, notes: list[str]) -> Iterator[Any]:
    """By TensorBoard's own reader of records: its loaders would import TensorFlow."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow

    reader = pywrap_tensorflow.PyRecordReader_New(str(file))
    try:
        while True:
            reader.GetNext()
            yield Event.FromString(reader.record())
    except errors.OutOfRangeError:
        return
    except (errors.DataLossError, DecodeError) as error:
        # A run that is killed, or is still going, leaves half an event at the end.
        if "has truncated record" not in str(error):
            raise UserError(f"{file.name} is damaged. Copy it again.") from error
        notes.append(f"the unfinished last event of {file.name}")
