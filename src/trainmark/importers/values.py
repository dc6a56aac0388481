"""The numbers in a history's cells, and its times as seconds."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal

import pandas as pd

from trainmark.importers.headers import quantity_of
from trainmark.importers.settings import Settings
from trainmark.parsing.numbers import (
    TwoReadings,
    decimal_mark,
    parse_duration,
    parse_number,
    seconds_in,
)
from trainmark.spec.errors import UserError


def mark_of(table: pd.DataFrame, columns: Iterable[int], settings: Settings) -> str | None:
    values = table.to_numpy()[:, list(columns)].flat
    delimiter, unused = table.attrs.get("delimiter", ","), table.attrs.get("unused", ())
    return decimal_mark(values, settings.decimal, delimiter, unused)


@contextmanager
def _naming(place: object, header: object) -> Iterator[None]:
    try:
        yield
    except TwoReadings as error:
        advice = "Add --set decimal=comma or --set decimal=point."
        raise UserError(f"{place}: {header} {error} {advice}") from error
    except UserError as error:
        raise UserError(f"{place}: {header} {error} Correct it, or leave it empty.") from error


def number_at(value: object, place: str, header: object, mark: str | None) -> Decimal | None:
    with _naming(place, header):
        return parse_number(value, mark)


def with_seconds(table: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    """Times such as 00:44 or 950 ms, and those under a header such as time_ms, become seconds."""
    quantities = {n: quantity_of(str(name), settings.column) for n, name in enumerate(table)}
    timed = [n for n, quantity in quantities.items() if quantity == "epoch_s"]
    if not timed or settings.times == "ignore":
        return table
    mark = mark_of(table, (n for n in quantities if quantities[n]), settings)
    table = table.copy()
    for n in timed:
        header, column = str(table.columns[n]), table.iloc[:, n]
        size = seconds_in(["", *re.findall(r"[^\W_]+", header.lower())][-1]) or 1
        seconds = []
        for place, value in column.items():
            with _naming(place, header):
                time = parse_duration(value, mark) if isinstance(value, str) else None
                if time is None and size != 1 and (bare := parse_number(value, mark)) is not None:
                    time = bare * size
            seconds.append(value if time is None else float(time))
        if not settings.times and _may_be_times_of_day(column.tolist(), seconds):
            raise UserError(
                f"its {header} rises like a clock. Add --set times=ignore if it is the time of "
                "day, --set times=cumulative if it is the time so far, or --set times=each."
            )
        table.isetitem(n, pd.array(seconds, object))
    return table


def _may_be_times_of_day(written: list[object], seconds: list[object]) -> bool:
    times = [time for time in seconds if isinstance(time, float)]
    hourly = any(re.fullmatch(r"0?[1-9]\d?:\d\d:\d\d.*", str(value)) for value in written)
    return hourly and len(times) > 1 and times == sorted(times) and times[-1] > times[0]
