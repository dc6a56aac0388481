"""A forecast in words, as a table and as JSON."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from trainmark.analysis.findings import some_of
from trainmark.analysis.grouping import grouped
from trainmark.analysis.labels import Labels
from trainmark.analysis.load import CellRuns
from trainmark.records.forecast import CellForecast
from trainmark.report.forecasts import gigabytes, small, step_range
from trainmark.report.tables.display import Column, Field, Table
from trainmark.spec.errors import counted
from trainmark.stats.rounding import rounded
from trainmark.study.study import Study
from trainmark.tools.scripts.view import plain_table

NOT_MEASURED = "This is a forecast: nothing was measured."
RANGES = "Brackets hold the range in which a measured step is expected."
PARTS = ("weights", "gradients", "optimizer", "activations")
_MOST_LISTED = 6


@dataclass(frozen=True)
class Answer:
    study: Study
    cells: list[CellForecast]

    @cached_property
    def labels(self) -> Labels:
        return Labels(self.study.settings.labels, list(map(as_row, self.cells)))

    @property
    def has_numbers(self) -> bool:
        return any(cell.memory for cell in self.cells)

    def name(self, cell: CellForecast) -> str:
        return self.labels.phrase(as_row(cell), self.labels.varying or self.labels.axes)

    def best(self, price: Callable[[CellForecast], float | None]) -> list[CellForecast]:
        """For each network, the cell that fits at the lowest price a sample."""
        able = (c for c in self.cells if c.fits in ("yes", "tight") and c.step_ms and price(c))
        return [
            min(own, key=lambda c: (price(c) or 0) / (c.samples_per_s or 1))
            for own in grouped((cell.cell.network, cell) for cell in able).values()
        ]

    @property
    def fastest(self) -> list[CellForecast]:
        return self.best(lambda _: 1.0)

    @property
    def cheapest(self) -> list[CellForecast]:
        return self.best(lambda cell: cell.price_per_hour)


def as_row(cell: CellForecast) -> CellRuns:
    return CellRuns(cell.cell, cell.key, cell.shape, "forecast")


def conclusions(answer: Answer) -> Iterator[str]:
    judged = [cell for cell in answer.cells if cell.fits]
    fitting = sum(cell.fits != "no" for cell in judged)
    if len(judged) == 1:
        (cell,) = judged
        verdict = {"yes": "It fits", "tight": "It barely fits", "no": "It does not fit"}
        yield f"{verdict[str(cell.fits)]} the {cell.card}: {_needs(cell)}."
    elif judged:
        others = len(answer.cells) - len(judged)
        yield f"{fitting} of {len(judged)} cells fit." + f" {others} more got no verdict." * bool(
            others
        )
    elif not answer.has_numbers:
        yield "No cell can be forecast."
    for cell in answer.fastest if len(judged) > 1 else ():
        also = " and cheapest" * (cell in answer.cheapest)
        yield f"Fastest{also} that fits: {answer.name(cell)}, {_pace(cell)}."
    for cell in answer.cheapest if len(judged) > 1 else ():
        if cell not in answer.fastest:
            yield f"Cheapest that fits: {answer.name(cell)}, {_pace(cell)}."


def _needs(cell: CellForecast) -> str:
    assert cell.memory
    needed, usable = gigabytes(cell.memory.total), gigabytes(cell.usable_bytes or 0)
    return f"it needs {needed} GB, and {usable} GB can be used"


def _pace(cell: CellForecast) -> str:
    rate, unit = (cell.tokens_per_s, "tokens") if cell.tokens else (cell.samples_per_s, "samples")
    said = f"about {rounded(rate or 0, 2)} {unit} a second"
    said += f", {_length(cell.hours)}" if cell.hours else ""
    said += f" at a cost of {small(cell.cost)}" if cell.cost else ""
    return said + ", though it is tight" * (cell.fits == "tight")


def _length(hours: float) -> str:
    value, unit = next(
        (hours * times, unit)
        for times, unit in ((1, "hours"), (60, "minutes"), (3600, "seconds"))
        if hours * times >= 2 or unit == "seconds"
    )
    return f"{rounded(value, 2)} {unit}"


def remarks(answer: Answer, most: int | None = None) -> Iterator[str]:
    """Each stands once, with the cells that it touches."""
    said = grouped((text, answer.name(cell)) for cell in answer.cells for text in _remarks(cell))
    assumed = {text for cell in answer.cells for text in cell.assumptions}
    for text, names in sorted(said.items(), key=lambda pair: pair[0] in assumed)[:most]:
        yield text if len(names) == len(answer.cells) else f"{some_of(names, 3, '; ')}: {text}"
    if most and len(said) > most:
        yield f"The report has {len(said) - most} more remarks."


def _remarks(cell: CellForecast) -> Iterator[str]:
    if cell.reason:
        yield cell.reason
    if cell.fits == "no":
        ways = "; or ".join(f"`{', '.join(each.changes)}`" for each in cell.remedies)
        alters = any(each.changes_the_training for each in cell.remedies)
        yield (
            f"It would fit with {ways}.{' That changes the training.' * alters}"
            if ways
            else "No change of its settings that was tried makes it fit."
        )
    if cell.scaled_from:
        yield "The time is scaled by how this study's other measured cells met their forecasts."
    yield from cell.assumptions


def _words(answer: Answer, heading: str, read: Callable[[CellForecast], Any]) -> Column:
    return Column(heading, [Field(read(cell) or "") for cell in answer.cells])


def _numbers(answer: Answer, heading: str, read: Callable[[CellForecast], Any]) -> Column:
    """Of the cells that may fit."""
    values = (cell.fits != "no" and read(cell) for cell in answer.cells)
    texts = (value if isinstance(value, str) else value and small(value) for value in values)
    return Column(heading, [Field(text or "") for text in texts], numeric=True)


def _memory(answer: Answer, heading: str, part: str) -> Column:
    sizes = (cell.memory and gigabytes(getattr(cell.memory, part)) for cell in answer.cells)
    return Column(heading, [Field(size or "") for size in sizes], numeric=True)


def _table(answer: Answer, title: str, columns: list[Column], notes: list[str]) -> Table:
    labels, rows = answer.labels, list(map(as_row, answer.cells))
    axes = [
        Column(labels.axis(axis), [Field(labels.value(row, axis)) for row in rows])
        for axis in labels.varying or labels.axes
    ]
    return Table(title, [*axes, *(c for c in columns if any(f.text for f in c.fields))], notes)


def main_table(answer: Answer) -> Table:
    has_tokens = any(cell.tokens for cell in answer.cells)
    columns = [
        _words(answer, "Fits", lambda cell: cell.fits),
        _memory(answer, "Peak (GB)", "total"),
        _numbers(answer, "Step (ms)", step_range),
        _numbers(answer, "Tokens/s", lambda cell: cell.tokens_per_s),
        _numbers(answer, "Samples/s", lambda cell: not has_tokens and cell.samples_per_s),
        _numbers(answer, "Hours", lambda cell: cell.hours),
        _numbers(answer, "Cost", lambda cell: cell.cost),
    ]
    return _table(answer, "Table", columns, [RANGES, *_of_the_hours(answer)])


def _of_the_hours(answer: Answer) -> list[str]:
    if not any(cell.hours for cell in answer.cells):
        return []
    settings = answer.study.settings
    length = counted(settings.steps, "step") if settings.steps else f"{settings.seconds} seconds"
    if settings.epochs:
        sizes = sorted({spec.data.train_samples for spec in answer.study.specs} - {0})
        length = f"{counted(settings.epochs, 'epoch')} of {' or '.join(f'{n:,}' for n in sizes)}"
        length += " samples"
    return [f"Hours and cost are for {length}."]


def detail_table(answer: Answer) -> Table:
    columns = [
        _words(answer, "Card", lambda cell: cell.card),
        *(_memory(answer, part.capitalize(), part) for part in PARTS),
        _words(answer, "Peak in", lambda cell: cell.memory and cell.memory.phase),
        _words(answer, "Time limited by", lambda cell: cell.limited_by),
    ]
    notes = ["The sizes are the gigabytes of one card, at the peak of a step."]
    return _table(answer, "Where the memory and the time go", columns, notes)


def as_text(answer: Answer) -> str:
    lines = [f"Forecast for {answer.study.name}. Nothing was measured.", *conclusions(answer)]
    lines += ["", plain_table(main_table(answer)), ""] if answer.has_numbers else []
    if len(answer.cells) == 1 and (peak := answer.cells[0].memory):
        parts = ", ".join(f"{part} {gigabytes(getattr(peak, part))}" for part in PARTS)
        where = "the update" if peak.phase == "update" else f"the {peak.phase} pass"
        lines.append(f"The peak is in {where}: {parts} GB.")
    lines += [*_of_the_hours(answer), *remarks(answer, _MOST_LISTED)]
    lines += [f"Report: {answer.study.folder.forecast / 'report.html'}"] * answer.has_numbers
    return "\n".join(lines)


def fields_of(cell: CellForecast, study: str) -> dict[str, Any]:
    low, high = cell.step_ms_range or (None, None)
    peak = cell.memory
    return {
        "study": study,
        **cell.cell.levels,
        "card": cell.card,
        "fits": cell.fits,
        "peak_allocated_bytes": peak and peak.total,
        **{f"{part}_bytes": peak and getattr(peak, part) for part in PARTS},
        "peak_phase": peak and peak.phase,
        "usable_bytes": cell.usable_bytes,
        "step_ms": cell.step_ms,
        "step_ms_low": low,
        "step_ms_high": high,
        "limited_by": cell.limited_by or None,
        "samples_per_s": cell.samples_per_s,
        "tokens_per_s": cell.tokens_per_s,
        "hours": cell.hours,
        "cost": cell.cost,
        "parameters": cell.parameters,
        "trainable_parameters": cell.trainable_parameters,
        "reason": cell.reason or None,
    }


def as_json(answers: list[Answer]) -> str:
    cells = [
        fields_of(cell, answer.study.name)
        | {
            "remedies": list(map(asdict, cell.remedies)),
            "assumptions": cell.assumptions,
            "scaled_from": cell.scaled_from,
            "fastest": cell in fastest,
            "cheapest": cell in cheapest,
        }
        for answer in answers
        for fastest, cheapest in [(answer.fastest, answer.cheapest)]
        for cell in answer.cells
    ]
    return json.dumps({"cells": cells}, indent=2, allow_nan=False)
