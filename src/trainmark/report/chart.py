"""The one figure that shows the answer: each network's settings as bars, the best first.

It is plain values, so that a terminal draws it in characters and a page at any width.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from trainmark.analysis.grouping import grouped
from trainmark.analysis.load import CellRuns
from trainmark.analysis.search import quantity_of
from trainmark.analysis.summary import Row, Summary
from trainmark.stats.intervals import Estimate
from trainmark.stats.rounding import rounded, rounded_estimate

_MOST_BARS = 8
_WIDEST_BAR, _NARROWEST_BAR = 30, 8  # characters


@dataclass(frozen=True)
class Bar:
    name: str
    value: Estimate
    text: str
    cost: str = ""


@dataclass(frozen=True)
class Chart:
    subject: str  # a network, or several
    quantity: str
    bars: list[Bar]
    left_out: int  # slower settings
    devices: list[str]  # what each profile's name stands for

    @property
    def title(self) -> str:
        return f"{self.subject}: {self.quantity}"

    @property
    def end(self) -> float:
        """An interval that is too wide gets no whisker, or it would flatten every bar."""
        return max(max(bar.value.value, *whisker(bar.value)) for bar in self.bars)


def whisker(value: Estimate) -> tuple[float, float]:
    if value.low is None or value.high is None or value.is_too_wide:
        return value.value, value.value
    return value.low, value.high


def _cost(row: Row, seconds: Estimate | None) -> Estimate | None:
    return seconds.times(row.price_per_s) if seconds and row.price_per_s else None


def _million_samples_s(row: Row) -> Estimate | None:
    return row.samples_per_s and Estimate(1e6 / row.samples_per_s.value)


_QUANTITIES: dict[str, tuple[str, Callable[[Row], Estimate | None]]] = {
    "samples_per_s": ("samples a second, more is better", lambda row: row.samples_per_s),
    "epoch_s": ("seconds an epoch, less is better", lambda row: row.epoch_s),
    "time_to_target_s": ("seconds to the target, less is better", lambda r: r.time_to_target_s),
    "cost_to_target": (
        "cost to the target, less is better",
        lambda r: _cost(r, r.time_to_target_s),
    ),
    "cost_per_million_samples": (
        "cost of a million samples, less is better",
        lambda row: _cost(row, _million_samples_s(row)),
    ),
}


def charts(summary: Summary) -> list[Chart]:
    """One for each ranking. Networks that each have one setting are set against one another."""
    if any(row.of.shape.unit for row in summary.rows):
        return []  # a fleet has a page of its own
    labels, rankings = summary.labels, summary.rankings
    if summary.manifest.search:
        rows = [row for ranking in rankings for row in ranking]
        return list(_chart(summary, summary.manifest.name, rows, quantity_of(summary.manifest)))
    found = list[Chart]()
    for rows in rankings:
        name = labels.value(rows[0].of, "network")
        found += _chart(summary, name, rows, _speed_of(rows[0]))
    if all(len(rows) == 1 for rows in rankings):
        compared = {side for of, gain in summary.gains for side in (of, gain.over)}
        alone = grouped((_speed_of(row), row) for (row,) in rankings if row.of in compared)
        for quantity, rows in alone.items():
            found += _chart(summary, "Every network", rows, quantity)
    return found


def _speed_of(row: Row) -> str:
    return "samples_per_s" if row.samples_per_s else "epoch_s"


def _chart(summary: Summary, name: str, rows: list[Row], quantity: str) -> Iterator[Chart]:
    words, read = _QUANTITIES[quantity]
    values = {row: value for row in rows if (value := read(row))}
    if len(values) < 2:
        return
    labels = summary.labels
    axes = [a for a in labels.axes if len({labels.value(row.of, a) for row in values}) > 1]
    ranked = sorted(values, key=lambda row: values[row].value, reverse=quantity == "samples_per_s")
    bars = [
        Bar(
            labels.phrase(row.of, axes or labels.axes),
            values[row],
            "roughly " * values[row].is_too_wide + rounded_estimate(values[row])[0],
            _price(row),
        )
        for row in ranked[:_MOST_BARS]
    ]
    shown = (row.of for row in ranked[:_MOST_BARS] if row.of.hardware)
    devices = dict.fromkeys(f"{labels.value(of, 'device')}: {_hardware(of)}" for of in shown)
    yield Chart(name, words, bars, len(ranked) - len(bars), list(devices))


def _hardware(of: CellRuns) -> str:
    """What someone would buy or rent. A CPU's replicas share one machine."""
    on_cpu = of.shape.kind == "cpu"
    count = of.shape.nodes if on_cpu else of.replicas or 1
    shared = f", as {of.replicas} logical devices" * (on_cpu and (of.replicas or 1) > count)
    return f"{count} \N{MULTIPLICATION SIGN} " * (count > 1) + f"{of.hardware}{shared}"


def _price(row: Row) -> str:
    cost = _cost(row, _million_samples_s(row))
    return f"a million samples cost {rounded(cost.value, 2)}" if cost else ""


def in_characters(bars: Sequence[Bar], width: int = 80, encoding: str = "utf-8") -> list[str]:
    block = "\N{BLACK SQUARE}" if encoding.lower().startswith("utf") else "#"
    names, texts = (
        max(map(len, side)) for side in zip(*((b.name, b.text) for b in bars), strict=True)
    )
    room = max(_NARROWEST_BAR, min(_WIDEST_BAR, width - names - texts - 6))
    end = max(bar.value.value for bar in bars)
    drawn = ((bar, block * round(room * bar.value.value / end)) for bar in bars)
    return [f"  {bar.name:<{names}}  {bar.text:>{texts}}  {line}".rstrip() for bar, line in drawn]
