"""summary.csv, runs.csv and history.csv."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

import msgspec
import pandas as pd

from trainmark.analysis.labels import as_typed
from trainmark.analysis.load import PENDING, CellRuns, Results
from trainmark.analysis.run import measure
from trainmark.analysis.summary import Summary, summarise
from trainmark.records.manifest import Manifest
from trainmark.records.record import Record
from trainmark.report.tables.columns import (
    Columns,
    Value,
    axis_columns,
    run_columns,
    summary_columns,
)
from trainmark.spec.cell import FIRST_AXES, Cell, axes_of
from trainmark.spec.files import atomic_file, write_atomically
from trainmark.spec.run import DataSpec, RunSpec, Shape, Training

_HISTORY = ("steps", "epoch_s", "learning_rate", "loss", "accuracy", "val_loss", "val_accuracy")
# A table with no rows still has its header, which comes from these.
_NO_SPEC = RunSpec(Cell("", "", 1), Shape("cpu"), DataSpec("", "", (), 0, 0, 0), Training())
_NO_CELL = CellRuns(_NO_SPEC.cell, "", _NO_SPEC.shape, PENDING)


def summary_frame(summary: Summary) -> pd.DataFrame:
    blank = summarise(Results(Manifest(name=""), [_NO_CELL], [], [], []))
    rows = [summary_columns(row, summary) for row in summary.rows]
    return _frame(rows, summary_columns(blank.rows[0], blank))


def runs_frame(summary: Summary) -> pd.DataFrame:
    blank = run_columns(measure(Record(status="ok", spec=_NO_SPEC)), _NO_CELL, "")
    cells, study = summary.results.cells, summary.manifest.name
    rows = [run_columns(run, of, study) for of in cells for run in of.runs]
    return _frame(rows, blank)


def _frame(rows: list[Columns], blank: Columns) -> pd.DataFrame:
    """Rows may differ in their dotted axes."""
    empty = dict.fromkeys([*blank, *sorted({name for row in rows for name in row} - set(blank))])
    return pd.DataFrame([empty | row for row in rows], columns=list(empty), dtype=object)


def write_csv_files(summary: Summary, tables: Path) -> None:
    write_frame(summary_frame(summary), tables / "summary.csv")
    write_frame(runs_frame(summary), tables / "runs.csv")
    with atomic_file(tables / "history.csv") as stream:
        stream.writelines(line.encode() for line in _history(summary))


def write_frame(frame: pd.DataFrame, path: Path) -> None:
    # Python 3.11 quotes a carriage return in a value only if the line end has one.
    text = frame.map(_field).to_csv(index=False, lineterminator="\r\0\n")
    write_atomically(path, text.replace("\r\0\n", "\n"))


def csv_line(values: Iterable[Value]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(map(_field, values))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _field(value: Value) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.10g}"
    # A spreadsheet would run such text as a formula.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return as_typed(value)


def _history(summary: Summary) -> Iterator[str]:
    """A large study has a million lines. JSON's encoder writes numbers ten times as fast as csv."""
    later = axes_of(of.cell for of in summary.results.cells)[len(FIRST_AXES) :]
    middle = ["hardware", "repeat", "epoch", *_HISTORY, "status", "record", "study"]
    yield csv_line([*FIRST_AXES, *middle, *later])
    for of in summary.results.cells:
        for record in (run.record for run in of.runs if run.record.history.steps):
            start = csv_line([*axis_columns(of).values(), of.hardware, record.spec.repeat])[:-1]
            end = csv_line(
                [record.status, record.id, summary.manifest.name, *map(of.cell.value, later)]
            )
            columns = (getattr(record.history, name) for name in _HISTORY)
            epochs = msgspec.json.encode(list(zip(count(1), *columns, strict=False))).decode()
            lines = epochs[2:-2].replace("null", "").split("],[")
            yield "".join(f"{start},{line},{end}" for line in lines)
