"""From a table as it was saved to a record's history: seconds, fractions, one entry an epoch."""

import itertools
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, TypeAlias

import pandas as pd

from trainmark.parsing.numbers import has_percent_sign
from trainmark.parsing.table import plain
from trainmark.records.record import History
from trainmark.spec.errors import UserError
from trainmark.tools.imports.headers import (
    TIMES,
    counts_steps,
    match_headers,
    names_the_split,
    quantity_of,
    refuse_runs,
)
from trainmark.tools.imports.settings import Settings
from trainmark.tools.imports.steps import Entry, by_epoch
from trainmark.tools.imports.values import (
    MAX_EPOCHS,
    check_length,
    mark_of,
    may_be_a_clock,
    number_at,
    with_seconds,
)

_LONGEST_EPOCH_S = 10**8  # three years: anything above is a timestamp
_LARGEST = Decimal("1e300")
Values = dict[int, Decimal]  # by epoch, from 1
Column: TypeAlias = "pd.Series[Any]"  # as the file has it, by place and epoch
_ROWS_AS_EPOCHS = (
    "Each row is read as an epoch. If the rows are steps, use --set steps_per_epoch=N."
)


@dataclass(frozen=True)
class Imported:
    history: History
    diverged: bool
    warnings: list[str]
    left_out: list[str]
    remarks: list[str] = field(default_factory=list)


def history_of(table: pd.DataFrame, settings: Settings) -> Imported:
    if table.attrs.get("short_rows") and not settings.short_rows:
        raise UserError(table.attrs["short_rows"])
    if not settings.one_run:
        refuse_runs(table, settings.column)
    table = with_epoch_rows(with_seconds(table, settings), settings.for_file(table.attrs))
    asked, settings = settings, settings.for_file(table.attrs)
    notes, warnings = list(table.attrs["notes"]), list(table.attrs.get("warnings", []))
    positions = match_headers(list(table.columns), settings.column, notes)
    if settings.times == "ignore":
        positions = {name: n for name, n in positions.items() if name not in TIMES}
    check_length(len(table))
    mark = mark_of(table, positions.values(), settings)
    places = _places(table, positions, mark, settings, notes, restarts=bool(asked.resumed))
    rows = table.loc[list(places.values())].set_index([pd.Index(places)], append=True)
    columns = {name: rows.iloc[:, n] for name, n in positions.items() if name != "epoch"}
    given = {name: _numbers(column, mark) for name, column in columns.items()}
    found = {name: {e: n for e, n in given[name].items() if _finite(n)} for name in given}
    diverged = bool(given.get("loss")) and max(given["loss"]) not in found["loss"]
    if not any(found.values()) and not diverged:
        raise UserError(
            "it has no epoch with a loss, an accuracy or a time. If its columns have other "
            "names, add --set column.QUANTITY=NAME."
        )
    for name in ("accuracy", "val_accuracy"):
        if name in columns:
            found[name] = _fractions(columns[name], found[name], settings)
    if timed := next((name for name in TIMES if name in columns), None):
        seconds = _seconds(
            columns[timed], found[timed], settings, warnings, in_hours=timed == "hours"
        )
        if seconds.keys() - found[timed].keys():
            warnings.append("Its file skips epochs, so the time between rows is spread evenly.")
        found["epoch_s"] = seconds
    epochs = range(1, max(places) + 1)
    history: dict[str, Any] = {
        name: [float(found[name][e]) if e in found.get(name, ()) else None for e in epochs]
        for name in vars(History())
    }
    if steps := table.attrs.get("steps"):
        history["steps"] = [steps[0]] * (len(epochs) - 1) + [steps[1]]
        warnings.append(f"Its log ends within an epoch, after {steps[1]} of {steps[0]} steps.")
    unused = [name for n, name in enumerate(table.columns) if name and n not in positions.values()]
    remarks = table.attrs.get("remarks", [])
    return Imported(History(**history), diverged, warnings, [*unused, *notes], remarks)


def _numbers(column: Column, mark: str | None) -> Values:
    cells = zip(column.index, column, strict=True)
    numbers = {epoch: number_at(value, place, column.name, mark) for (place, epoch), value in cells}
    return {epoch: number for epoch, number in numbers.items() if number is not None}


def _wrong(column: Column, epoch: int, problem: str) -> UserError:
    ((place, value),) = column.xs(epoch, level=1).items()
    return UserError(f"{place}: {column.name} is {value}, {problem}")


def _finite(number: Decimal) -> bool:
    return number.is_finite() and abs(number) < _LARGEST


def _places(
    table: pd.DataFrame,
    positions: dict[str, int],
    mark: str | None,
    settings: Settings,
    notes: list[str],
    *,
    restarts: bool,
) -> dict[int, str]:
    """Where in the file each epoch is. Only with `restarts` may a run resume at its first."""
    if "epoch" not in positions or table.empty:
        return dict(enumerate(table.index, 1))
    values = dict(zip(table.index, table.to_numpy().tolist(), strict=True))
    rows: dict[int, str] = {}
    for place, row in values.items():
        epoch = number_at(row[positions["epoch"]], place, "the epoch", mark)
        if epoch is None or not (_finite(epoch) and 0 <= epoch <= MAX_EPOCHS and epoch % 1 == 0):
            raise UserError(
                f"{place}: the epoch is {str(row[positions['epoch']])!r}. It must be a "
                f"whole number from 0 to {MAX_EPOCHS:,}; keep only the rows that end an epoch."
            )
        if values[earlier := rows.setdefault(int(epoch), place)] == row:
            continue
        if not (restarts or (settings.resumed and epoch != next(iter(rows)))):
            raise UserError(
                f"epoch {epoch} is on {earlier} and again on {place}, as when a log is appended "
                "to. Put each run in a file of its own. If one run was resumed there, add "
                "--set resumed=true to keep the later rows."
            )
        lost = [rows.popitem()[1]]
        while lost[-1] != earlier:
            lost.append(rows.popitem()[1])
        notes.append(
            f"{' to '.join(dict.fromkeys([earlier, lost[0]]))} (done again after resuming)"
        )
        rows[int(epoch)] = place
    cumulative = "hours" in positions
    # An evaluation before any training is not an epoch.
    from_zero = cumulative and {0, 1} <= rows.keys()
    if from_zero and not number_at(values[rows[0]][positions["hours"]], rows[0], "hours", mark):
        del rows[0]
    first = settings.epochs_from
    if first is None and min(rows) > 1:
        first = table.attrs.get("counts_from")
    if first is None and min(rows) > 1 and not cumulative:
        raise UserError(
            f"its first epoch is {min(rows)}, so it cannot be told where its count starts. Add "
            "--set epochs_from=0 (as Keras's CSVLogger counts) or --set epochs_from=1."
        )
    first = min(rows.keys() | {1 if first is None else first})
    return {epoch + 1 - first: rows[epoch] for epoch in sorted(rows)}


def _fractions(column: Column, values: Values, settings: Settings) -> Values:
    header, signed = str(column.name), column.droplevel(0).map(has_percent_sign).to_dict()
    bare = {epoch: value for epoch, value in values.items() if not signed[epoch]}
    percent = settings.accuracy == "percent"
    if bare and not settings.accuracy:
        said = "%" in header or plain(header).startswith(("top1", "evaltop1"))
        percent = max(bare.values()) > 1
        # A percentage is rarely below 1 for long, nor a fraction ever above it.
        doubtful = sum(0 < value <= 1 for value in bare.values()) * 2 > len(bare)
        if doubtful and (percent or said):
            raise UserError(
                f"its {header} is mostly below 1, so it may be a fraction or in percent. "
                "Correct it, or add --set accuracy=fraction or --set accuracy=percent."
            )
    fractions = values | {epoch: value / 100 for epoch, value in bare.items() if percent}
    for epoch, value in fractions.items():
        if not 0 <= value <= 1:
            raise _wrong(column, epoch, "which no accuracy can be. Correct it.")
    return fractions


def _seconds(
    column: Column, values: Values, settings: Settings, warnings: list[str], *, in_hours: bool
) -> Values:
    header = str(column.name)
    times = {epoch: value * (3600 if in_hours else 1) for epoch, value in values.items()}
    for epoch, time in times.items():
        if not 0 < time < _LONGEST_EPOCH_S:
            raise _wrong(column, epoch, "which is not a duration. Correct it, or leave it empty.")
    kind = settings.times or ("cumulative" if in_hours else None)
    if kind is None and may_be_a_clock(header, times):
        raise UserError(
            f"its {header} rises like a clock, so it may be the time of each epoch or the time "
            "so far. Add --set times=each or --set times=cumulative."
        )
    if kind != "cumulative":
        return times
    each: Values = {}
    for (start, before), (end, after) in itertools.pairwise([(0, Decimal(0)), *times.items()]):
        if after < before and settings.times:
            warnings.append(f"Its clock starts again at epoch {end}, as after resuming.")
            before = Decimal(0)
        if after <= before:
            raise _wrong(
                column,
                end,
                "no more than before it, yet it should be the time so far. Save it with more "
                "digits, or add --set times=each if it is the time of each epoch, or "
                "--set times=cumulative if its clock started again.",
            )
        each |= dict.fromkeys(range(start + 1, end + 1), (after - before) / (end - start))
    return each


def with_epoch_rows(table: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    """The table itself, if it has one row per epoch already."""
    headers, rows = [str(header) for header in table.columns], table.to_numpy().tolist()
    quantities = {n: q for n, h in enumerate(headers) if (q := quantity_of(h, settings.column))}
    others = {n: header for n, header in enumerate(headers) if n not in quantities}
    epoch = next((n for n, quantity in quantities.items() if quantity == "epoch"), None)
    split = next((n for n, h in others.items() if names_the_split(h) and _varies(rows, n)), None)
    step = _step_column(others, rows)
    if step is None and split is not None:
        step = epoch
    if step is None or not rows:
        return table
    distinct = {tuple(map(str, row)) for row in rows}
    counts = [row[step if epoch is None else epoch] for row in distinct]
    if len(set(counts)) == len(counts):
        if epoch is not None and all(count.removesuffix(".0").isdigit() for count in counts):
            return table
        if epoch is None and not (settings.steps_per_epoch or table.attrs.get("in_steps")):
            table.attrs["remarks"] = [_ROWS_AS_EPOCHS]
            return table
    mark = mark_of(table, quantities, settings)
    scores = {n for n in quantities if split is not None and quantities[n] in ("loss", "accuracy")}
    log = []
    for place, row in zip(table.index, rows, strict=True):
        cells = {n: number_at(row[n], place, headers[n], mark) for n in [step, *quantities]}
        values = {n: float(number) for n, number in cells.items() if number is not None}
        if step not in values:
            raise UserError(f"{place}: it has no {headers[step]}. Complete it or remove it.")
        named = {
            f"{row[split]}_{headers[n]}" if n in scores else headers[n]: value
            for n, value in values.items()
            if n not in (step, epoch)
        }
        log.append(Entry(place, values[step], None if epoch is None else values.get(epoch), named))
    reduced = by_epoch(log, settings)
    unused = [header for n, header in others.items() if header and n not in (step, split)]
    reduced.attrs["notes"] += [*unused, *table.attrs["notes"]]
    reduced.attrs["warnings"] += table.attrs.get("warnings", [])
    return reduced


def _varies(rows: list[list[Any]], column: int) -> bool:
    return len({str(row[column]) for row in rows}) > 1


def _step_column(headers: dict[int, str], rows: list[list[Any]]) -> int | None:
    # `batch` may as well be a size, which would not change.
    counters = [n for n, header in headers.items() if counts_steps(header)]
    counters = [n for n in counters if plain(headers[n]) != "batch" or _varies(rows, n)]
    return min(counters, key=lambda n: "batch" in plain(headers[n]), default=None)
