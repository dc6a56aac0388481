"""MLflow's long CSV form, with a row for each value of each metric.

A chart's download has the columns Run, Run ID, metric, step, timestamp and value. A metric's own
page writes run_id, key, value, step and timestamp.
"""

import re

import pandas as pd

from trainmark.analysis.findings import some_of
from trainmark.parsing.table import plain, read_table
from trainmark.spec.errors import UserError
from trainmark.tools.imports.event_files import Scalar, of_a_loop, of_trainer
from trainmark.tools.imports.settings import Settings
from trainmark.tools.imports.steps import by_epoch
from trainmark.tools.imports.trainer import trainer_table
from trainmark.tools.imports.values import mark_of, number_at

LAYOUT = "mlflow"
_COLUMNS = {name: name for name in ("metric", "value", "step", "timestamp", "run", "group")}
_COLUMNS |= {"key": "metric", "runid": "id", "runuuid": "id"}
_NEEDED = {"metric", "value", "step"}
_HEADER_WITHIN = 20_000  # characters
_EARLIEST_MS = 10**11  # 1973. A smaller timestamp counts seconds, or is no date
_ROUNDED = "Its timestamps have lost their digits, as in a spreadsheet, so it has no times."


def _known(names: list[str]) -> int:
    return len({_COLUMNS.get(plain(name)) for name in names} & _NEEDED)


def read_long_form(text: str) -> pd.DataFrame | None:
    """Its rows as they are, or None if it is another kind of table."""
    top = text[:_HEADER_WITHIN].lower().splitlines()
    if not any(_known(re.findall(r"\w+", line)) == len(_NEEDED) for line in top):
        return None
    read = read_table(text, _known, len(_NEEDED))
    if _known(read.headers) < len(_NEEDED):
        return None
    read.check_rows()
    places = {_COLUMNS[plain(h)]: n for n, h in enumerate(read.headers) if plain(h) in _COLUMNS}
    rows = [[row.at(n) for n in places.values()] for row in read.rows]
    table = pd.DataFrame(rows, [f"line {row.line}" for row in read.rows], [*places], object)
    while len(table) > 1 and not table["metric"].iloc[-1]:  # totals and remarks under the table
        table = table.iloc[:-1]
    remarks = [f"line {row.line}" for row in read.rows[len(table) :]]
    table.attrs.update(layout=LAYOUT, delimiter=read.delimiter, notes=remarks)
    return table


def history_table(long: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    rows = _of_one_run(long, settings.run).drop_duplicates()
    of_the_system = rows["metric"].str.startswith("system/")  # these count steps of their own
    notes, rows = ["system/*"] * bool(of_the_system.any()), rows[~of_the_system]
    stamped = "timestamp" in rows and settings.times != "ignore"
    is_rounded = stamped and rows["timestamp"].str.fullmatch(r"(?i)\d[.,]?\d{0,8}e\+?\d+").all()
    is_timed = stamped and not is_rounded
    scalars = _scalars(rows, settings, is_timed=is_timed)
    tags = {scalar.tag for scalar in scalars}
    if len(scalars) > len(tags) and not any(scalar.step for scalar in scalars):
        raise UserError(
            "all its values are at step 0, as when log_metric is given no step. Number the steps."
        )
    if is_timed and "epoch" in tags and tags & {"train_runtime", "eval_runtime"}:
        table = trainer_table(of_trainer(scalars), settings)
    else:
        table = by_epoch(of_a_loop(scalars, "" if is_timed else None, settings), settings)
    table.attrs["layout"] = LAYOUT
    table.attrs["notes"] += [*notes, *long.attrs["notes"]]
    table.attrs["warnings"] += [_ROUNDED] * bool(is_rounded)
    return table


def _of_one_run(long: pd.DataFrame, wanted: str | None) -> pd.DataFrame:
    if "group" in long:
        raise UserError("it holds groups of runs. Turn off Group by in MLflow, and download again.")
    naming = [column for column in ("run", "id") if column in long]
    runs = long[naming].drop_duplicates().to_numpy().tolist() if naming else []
    names = [run[0] for run in runs]
    choices = some_of(names if len(set(names)) == len(names) else [run[-1] for run in runs], 8)
    if wanted is not None:
        long = long[long[naming].eq(wanted).any(axis=1)]
        if long.empty:
            raise UserError(f"it has no run '{wanted}'. Its runs are: {choices or 'not named'}.")
    if naming and (count := len(long[naming].drop_duplicates())) > 1:
        raise UserError(
            f"it holds {count} runs. Import each with its own axes, and choose it with "
            f"--set run=NAME, from: {choices}."
        )
    return long


def _scalars(rows: pd.DataFrame, settings: Settings, *, is_timed: bool) -> list[Scalar]:
    """In the order of logging. The file has one metric after the other."""
    numeric = ["step", "value", *["timestamp"] * is_timed]
    mark = mark_of(rows, [list(rows).index(column) for column in numeric], settings)
    found = []
    for place, tag, *cells in rows[["metric", *numeric]].itertuples():
        step, value, *stamps = (
            number_at(cell, place, column, mark)
            for column, cell in zip(numeric, cells, strict=True)
        )
        if step is None or not step.is_finite() or step != step.to_integral() or not tag:
            raise UserError(
                f"{place}: it needs a metric and a whole step. Correct it or remove it."
            )
        if not all(ms is not None and ms.is_finite() and ms >= _EARLIEST_MS for ms in stamps):
            raise UserError(
                f"{place}: its timestamp is not in milliseconds since 1970. Use the file as "
                "MLflow saved it, or add --set times=ignore."
            )
        if value is not None:
            written = float(stamps[0] or 0) if stamps else 0.0
            found.append((written, int(step), tag == "epoch", tag, float(value)))
    if not found:
        raise UserError("it has no values of training. Download a chart of its loss or accuracy.")
    found.sort(key=lambda each: each[:4])
    # Nothing says when the run began, so the time before its first value is unknown.
    first = found[0][0]
    return [Scalar("", tag, n, value, 0.0, (ms - first) / 1000) for ms, n, _, tag, value in found]
