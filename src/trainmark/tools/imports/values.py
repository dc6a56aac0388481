"""The numbers in a history's cells, and its times as seconds."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from statistics import median

import pandas as pd

from trainmark.parsing.numbers import (
    TwoReadings,
    decimal_mark,
    parse_duration,
    parse_number,
    seconds_in,
)
from trainmark.parsing.table import plain
from trainmark.spec.errors import UserError
from trainmark.tools.imports.headers import quantity_of
from trainmark.tools.imports.settings import Settings

MAX_EPOCHS = 100_000
SPREAD = "Its file does not time each epoch, so the time that it gives is spread evenly."
Span = tuple[float, float, float]  # from and to, in epochs done, and the seconds between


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


def check_length(epochs: float) -> None:
    if not abs(epochs) <= MAX_EPOCHS:
        raise UserError(f"it has over {MAX_EPOCHS:,} epochs, the limit. Import a part of it.")


def may_be_a_clock(header: str, by_epoch: Mapping[int, Decimal]) -> bool:
    """Times of single epochs scatter. A clock climbs by even steps, and falls only at a restart."""
    name, times = plain(header), [float(time) for time in by_epoch.values()]
    # koshian2's `times` are of single epochs. `Time (s)` has the same letters, and may not be.
    if header.strip().lower() == "times" or "epoch" in name or len(times) < 2:
        return False
    pairs = list(itertools.pairwise(zip(by_epoch, times, strict=True)))
    rises = [(after - before) / (b - a) for (a, before), (b, after) in pairs if after > before]
    others = len(pairs) - len(rises)
    if not others and times[-1] > times[0] * 1.5:
        return len(times) > 2 or "duration" not in name
    if len(rises) <= others or "duration" in name:
        return False
    step = median(rises)
    even = sum(abs(rise - step) <= step / 4 for rise in rises) >= 0.75 * len(rises)
    if not others:  # a slow start hides how much the clock has grown
        return "elapsed" in name or len(rises) > 3 or (even and len(rises) > 1)
    long_climbs = len(rises) >= max(4, 3 * others) and times[1] > times[0]
    return step > min(times) * 0.5 if not even else long_climbs or step > min(times) * 0.3


def spread(spans: Iterable[Span]) -> dict[int, float]:
    """Seconds by epoch, for the epochs that the spans cover. The last may end early."""
    seconds: dict[int, float] = defaultdict(float)
    covered: dict[int, float] = defaultdict(float)
    last = -math.inf
    for begin, end, duration in spans:
        check_length(end - min(begin, 0))
        if end <= begin:
            seconds[math.ceil(end)] += duration
            continue
        last = max(last, end)
        for epoch in range(math.floor(begin) + 1, math.ceil(end) + 1):
            share = min(end, epoch) - max(begin, epoch - 1)
            seconds[epoch] += duration * share / (end - begin)
            covered[epoch] += share
    whole = (e for e in covered if math.isclose(covered[e], min(1, last - e + 1), abs_tol=1e-3))
    return {epoch: float(f"{seconds[epoch]:.14g}") for epoch in whole if seconds[epoch] > 0}
