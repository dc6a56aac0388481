"""Which measured rows belong to which forecasts."""

from collections.abc import Iterable

from trainmark.analysis.grouping import grouped
from trainmark.analysis.summary import Row
from trainmark.machine.cards import card_of
from trainmark.records.forecast import CellForecast, forecast_key


def measured_by_key(rows: Iterable[Row]) -> dict[str, list[Row]]:
    ran = (row for row in rows if row.of.counted and row.of.status in ("ok", "oom"))
    return grouped((forecast_key(row.of.counted[0].record.spec), row) for row in ran)


def ran_on_its_card(row: Row, forecast: CellForecast) -> bool:
    """A card that the user described has the name that they gave it."""
    listed, name = card_of(row.of.hardware), forecast.card or ""
    if card_of(name) and listed:
        return listed == card_of(name)
    return name.lower() in (row.of.hardware or "").lower()
