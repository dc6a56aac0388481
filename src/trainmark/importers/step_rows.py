"""Tables with several rows for an epoch, such as Lightning's metrics.csv."""

from typing import Any

import pandas as pd

from trainmark.importers.entries import Entry
from trainmark.importers.headers import counts_steps, names_the_split, quantity_of
from trainmark.importers.settings import Settings
from trainmark.importers.steps import by_epoch
from trainmark.importers.values import mark_of, number_at
from trainmark.parsing.table import plain
from trainmark.spec.errors import UserError

_ROWS_AS_EPOCHS = (
    "Each row is read as an epoch. If the rows are steps, use --set steps_per_epoch=N."
)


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
