"""Forecasts beside what was later measured, in a table of their own."""

from collections.abc import Sequence

from trainmark.analysis.forecasts import measured_by_key, ran_on_its_card
from trainmark.analysis.labels import status_words
from trainmark.analysis.summary import Row, Summary
from trainmark.records.forecast import CellForecast
from trainmark.report.tables.display import Column, Field, Table
from trainmark.stats.rounding import rounded, with_interval

_HEADINGS = ["Cell", "Forecast to fit", "Outcome", "Forecast peak (GB)", "Measured peak (GB)"]
_HEADINGS += ["Forecast step (ms)", "Measured step (ms)", "Within the range"]


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f}" if size >= 1e9 else small(size / 1e9)


def small(value: float) -> str:
    """To two digits, down to a thousandth."""
    return "0" if not value else "<0.001" if value < 0.001 else rounded(value, 2)


def step_range(cell: CellForecast) -> str:
    if not (cell.step_ms and cell.step_ms_range):
        return ""
    return "{} [{} to {}]".format(*(rounded(ms, 2) for ms in (cell.step_ms, *cell.step_ms_range)))


def beside_forecasts(summary: Summary, forecasts: Sequence[CellForecast]) -> Table | None:
    measured = measured_by_key(summary.rows if forecasts else ())
    lines = [
        [summary.labels.cell(row.of), *_compared(forecast, row)]
        for forecast in forecasts
        for row in measured.get(forecast.key, ())
        if forecast.fits and ran_on_its_card(row, forecast)
    ]
    columns = [
        Column(heading, [Field(line[at]) for line in lines], numeric="(" in heading)
        for at, heading in enumerate(_HEADINGS)
    ]
    notes = ["Both peaks include the data that a run keeps on the card."]
    return Table("Forecast and measurement", columns, notes) if lines else None


def _compared(forecast: CellForecast, row: Row) -> list[str]:
    assert forecast.memory
    ends, step = forecast.step_ms_range, row.step_ms
    return [
        str(forecast.fits),
        status_words(row.of.status),
        gigabytes(forecast.memory.total + forecast.data_bytes),
        gigabytes(row.device_memory_mb * 2**20) if row.device_memory_mb else "",
        step_range(forecast),
        with_interval(step) if step else "",
        ("yes" if ends[0] <= step.value <= ends[1] else "no") if ends and step else "",
    ]
