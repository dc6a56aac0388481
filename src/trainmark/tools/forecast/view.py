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
from trainmark.report.forecasts import gigabytes, step_range
from trainmark.report.tables.display import Column, Field, Table
from trainmark.stats.rounding import rounded
from trainmark.study.study import Study
from trainmark.tools.scripts.view import plain_table

NOT_MEASURED = "This is a forecast: nothing was measured."
RANGES = "Brackets hold the range in which a measured step is expected."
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
        yield f"{fitting} of {len(judged)} cells fit."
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
    return f"it needs {gigabytes(cell.memory.total)} of {gigabytes(cell.usable_bytes or 0)} GB"


def _pace(cell: CellForecast) -> str:
    rate, unit = (cell.tokens_per_s, "tokens") if cell.tokens else (cell.samples_per_s, "samples")
    said = f"about {rounded(rate or 0, 2)} {unit} a second"
    said += f", {_length(cell.hours)}" if cell.hours else ""
    said += f" at a cost of {rounded(cell.cost, 2)}" if cell.cost else ""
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
    for text, names in list(said.items())[:most]:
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


def table_of(answer: Answer) -> Table:
    labels, cells = answer.labels, answer.cells

    def numbers(heading: str, read: Callable[[CellForecast], Any], essential: bool) -> Column:
        values = map(read, cells)
        fields = [Field(rounded(v, 2), v) if v else Field() for v in values]
        return Column(heading, fields, numeric=True, essential=essential)

    def memory(heading: str, part: str) -> Column:
        sizes = [cell.memory and getattr(cell.memory, part) for cell in cells]
        fields = [Field() if size is None else Field(gigabytes(size), size) for size in sizes]
        return Column(heading, fields, numeric=True)

    def words(heading: str, read: Callable[[CellForecast], Any], essential: bool = True) -> Column:
        return Column(heading, [Field(read(cell) or "") for cell in cells], essential=essential)

    def if_it_fits(read: Callable[[CellForecast], Any]) -> Callable[[CellForecast], Any]:
        return lambda cell: cell.fits != "no" and read(cell)

    steps = [Field(step_range(c), c.step_ms) if c.fits != "no" else Field() for c in cells]
    has_tokens = any(cell.tokens for cell in cells)
    columns = [
        *(
            words(labels.axis(axis), lambda c, axis=axis: labels.value(as_row(c), axis), is_telling)  # type: ignore[misc]
            for axis in labels.axes
            for is_telling in [axis in (labels.varying or labels.axes)]
        ),
        words("Card", lambda cell: cell.card, False),
        words("Fits", lambda cell: cell.fits),
        memory("Peak (GB)", "total"),
        *(memory(part.capitalize(), part) for part in PARTS),
        words("Peak in", lambda cell: cell.memory and cell.memory.phase, False),
        Column("Step (ms)", steps, numeric=True),
        words("Limited by", if_it_fits(lambda cell: cell.limited_by), False),
        numbers("Tokens/s", if_it_fits(lambda cell: cell.tokens_per_s), False),
        numbers("Samples/s", if_it_fits(lambda c: not has_tokens and c.samples_per_s), False),
        numbers("Hours", lambda cell: cell.hours, True),
        numbers("Cost", lambda cell: cell.cost, True),
    ]
    filled = [column for column in columns if any(field.text for field in column.fields)]
    return Table(f"Forecast for {answer.study.name}", filled, [NOT_MEASURED, RANGES])


PARTS = ("weights", "gradients", "optimizer", "activations")


def as_text(answer: Answer) -> str:
    table = table_of(answer).narrow()
    is_one = len(answer.cells) == 1
    kept = [c for c in table.columns if is_one or c.heading.lower() not in PARTS]
    lines = [f"{table.title}. Nothing was measured.", *conclusions(answer)]
    lines += ["", plain_table(Table("", kept, [])), ""] if answer.has_numbers else []
    lines += remarks(answer, _MOST_LISTED)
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
