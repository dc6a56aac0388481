"""summary.csv, runs.csv and history.csv. docs/results.md explains each column."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

import msgspec

from trainmark.analysis.evidence import FIRST_EVIDENCE, OF_PYTORCH
from trainmark.analysis.load import PENDING, CellRuns, Results
from trainmark.analysis.run import Run, measure, observed
from trainmark.analysis.summary import Row, Summary, summarise
from trainmark.records.manifest import Manifest
from trainmark.records.record import Record
from trainmark.spec.cell import FIRST_AXES, Cell, as_typed, axes_of
from trainmark.spec.files import atomic_file, write_atomically
from trainmark.spec.run import DataSpec, RunSpec, Shape, Training
from trainmark.stats.intervals import Estimate

Value = str | int | float | bool | None
Columns = dict[str, Value]
_HISTORY = ("steps", "epoch_s", "learning_rate", "loss", "accuracy", "val_loss", "val_accuracy")
# A table with no rows still has its header, which comes from these.
_NO_SPEC = RunSpec(Cell("", "", 1), Shape("cpu"), DataSpec("", "", (), 0, 0, 0), Training())
_NO_CELL = CellRuns(_NO_SPEC.cell, "", _NO_SPEC.shape, PENDING)


class Csv(NamedTuple):
    header: list[str]
    rows: list[list[Value]]

    def write(self, path: Path) -> None:
        write_atomically(path, csv_line(self.header) + "".join(map(csv_line, self.rows)))


def axis_columns(of: CellRuns) -> Columns:
    levels = {axis: getattr(of.cell, axis) for axis in FIRST_AXES}
    return levels | {
        "batch": max(of.cell.batch, 0) or None
    }  # unless it is yet to be found or counted


def later_axis_columns(of: CellRuns) -> Columns:
    return {axis: level for axis, level in of.cell.levels.items() if axis not in FIRST_AXES}


def summary_columns(row: Row, summary: Summary) -> Columns:
    of, price = row.of, row.price_per_s
    return {
        **axis_columns(of),
        "hardware": of.hardware,
        "status": of.status,
        "reason": of.reason,
        "warnings": " ".join(map(str, row.cautions)),
        "runs": len(of.counted),
        "parameters": row.parameters,
        **_with_bounds("step_ms", row.step_ms),
        **_with_bounds("samples_per_s", row.samples_per_s),
        **_with_bounds("speedup", row.speedup.ratio if row.speedup else None),
        "speedup_over": row.speedup.over.name if row.speedup else None,
        "speedup_verdict": row.verdict,
        "speedup_notes": "; ".join(row.speedup_notes),
        **_with_bounds("scaling_efficiency", row.scaling.ratio if row.scaling else None),
        "compile_s": _value(row.compile_s),
        **_with_bounds("epoch_s", row.epoch_s),
        "train_s": _value(row.train_s),
        "train_loss": _value(row.train_loss),
        "loss": _value(row.loss),
        "accuracy": _value(row.accuracy),
        **_with_bounds("time_to_target_s", row.time_to_target_s),
        "reached_target": row.reached_target,
        "peak_memory_mb": row.peak_memory_mb,
        "host_memory_mb": row.host_memory_mb,
        "device_memory_mb": row.device_memory_mb,
        "forward_flops": row.forward_flops,
        "flops_per_s": row.flops_per_s,
        "ceiling_share": row.ceiling_share,
        "energy_j": row.energy_j,
        "joules_per_sample": row.joules_per_sample,
        "cost_per_run": row.cost_of(row.train_s),
        "cost_to_target": row.cost_of(row.time_to_target_s),
        "cost_per_million_samples": (
            price * 1e6 / row.samples_per_s.value if price and row.samples_per_s else None
        ),
        "audit": row.audit.verdict if of.runs else None,
        "audit_detail": row.audit.detail if of.runs else None,
        **{column: observed(of.counted, column) for column in FIRST_EVIDENCE},
        "cell": of.name,
        "label": summary.labels.cell(of),
        "key": of.key,
        "study": summary.manifest.name,
        "step_ms_median": _value(row.step_ms_median),
        "metric": _value(row.metric),
        "metric_name": of.metric_name,
        **_with_bounds("tokens_per_s", row.tokens_per_s),
        "mfu": row.mfu,
        "input_wait_share": _value(row.input_wait_share),
        **{column: observed(of.counted, column) for column in OF_PYTORCH},
        **_places(of.counted),
        "samples_per_step": row.samples_per_step,
        "trainable_parameters": row.trainable_parameters,
        **later_axis_columns(of),
    }


def run_columns(run: Run, of: CellRuns, study: str) -> Columns:
    record = run.record
    sensors = {name: v for name, v in vars(record.disturbance).items() if name.startswith("gpu_")}
    disturbance = {name: v for name, v in vars(record.disturbance).items() if name not in sensors}
    return {
        **axis_columns(of),
        "hardware": record.machine.hardware,
        "repeat": record.spec.repeat,
        "status": record.status,
        "reason": record.reason,
        "warnings": " ".join(record.warnings),
        "step_ms": run.step_ms,
        "samples_per_s": run.samples_per_s,
        "windows": len(record.timing.window_s) or None,
        "compile_s": record.timing.compile_s,
        "epoch_s": run.epoch_s,
        "train_s": run.train_s,
        "train_loss": run.train_loss,
        "loss": run.loss,
        "accuracy": run.accuracy,
        "time_to_target_s": run.time_to_target_s,
        "peak_memory_mb": run.peak_memory_mb,
        "energy_j": record.cost.energy_j,
        **disturbance,
        "throttling": " ".join(disturbance["throttling"] or []),
        "input_wait_share": record.evidence.input_wait_share if record.evidence else None,
        "resumed": bool(record.timing.resumed_at_steps),
        **{column: run.evidence.get(column, "") for column in FIRST_EVIDENCE},
        "runtime": record.launch.runtime,
        "image_digest": record.launch.image_digest,
        "host": record.machine.host,
        "invocation": record.launch.invocation,
        "started_at": record.started_at,
        "ended_at": record.ended_at,
        "imported_from": record.origin.file if record.origin else None,
        "log": record.launch.log,
        "record": record.id,
        "key": of.key,
        "study": study,
        "step_ms_median": run.step_ms_median,
        "metric": run.metric,
        "metric_name": None if run.metric is None else of.metric_name,
        "suspended": bool(record.timing.suspended_at_steps),
        "tokens_per_s": run.tokens_per_s,
        **{column: run.evidence.get(column, "") for column in OF_PYTORCH},
        **_places([run]),
        **sensors,
        "turns": record.launch.turns,
        "samples_per_step": run.samples_per_step,
        "script_commit": record.watched.commit if record.watched else None,
        **later_axis_columns(of),
    }


def _places(runs: list[Run]) -> Columns:
    machines = [run.record.machine for run in runs]
    return {
        name: " ".join(sorted({getattr(machine, name) for machine in machines} - {None})) or None
        for name in ("node", "gpu_uuid")
    }


def _value(estimate: Estimate | None) -> float | None:
    return estimate.value if estimate else None


def _with_bounds(name: str, estimate: Estimate | None) -> Columns:
    low, high = (estimate.low, estimate.high) if estimate else (None, None)
    return {name: _value(estimate), f"{name}_low": low, f"{name}_high": high}


def summary_csv(summary: Summary) -> Csv:
    blank = summarise(Results(Manifest(name=""), [_NO_CELL], [], [], []))
    rows = [summary_columns(row, summary) for row in summary.rows]
    return _filled(rows, summary_columns(blank.rows[0], blank))


def runs_csv(summary: Summary) -> Csv:
    blank = run_columns(measure(Record(status="ok", spec=_NO_SPEC)), _NO_CELL, "")
    cells, study = summary.results.cells, summary.manifest.name
    return _filled([run_columns(run, of, study) for of in cells for run in of.runs], blank)


def _filled(rows: list[Columns], blank: Columns) -> Csv:
    """Rows may differ in their dotted axes."""
    header = [*blank, *sorted(set().union(*rows) - set(blank))]
    return Csv(header, [list(map(row.get, header)) for row in rows])


def write_csv_files(summary: Summary, tables: Path) -> None:
    summary_csv(summary).write(tables / "summary.csv")
    runs_csv(summary).write(tables / "runs.csv")
    with atomic_file(tables / "history.csv") as stream:
        stream.writelines(line.encode() for line in _history(summary))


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
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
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
            lines = epochs[2:-2].replace("null", "").replace("],[", f",{end}{start},")
            yield f"{start},{lines},{end}"
