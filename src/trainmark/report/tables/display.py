"""The summary as people read it: one table of text, which each format then only has to escape."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from trainmark.analysis.labels import one_line, status_words
from trainmark.analysis.run import observed
from trainmark.analysis.summary import UNLIKE, Row, Summary
from trainmark.stats.intervals import Estimate
from trainmark.stats.rounding import (
    CANNOT_TELL,
    ratio_in_words,
    rounded,
    rounded_estimate,
    with_interval,
)

REHEARSAL = "This is a rehearsal: a shrunken run on the CPU, whose timings describe no accelerator."
INTERVALS = "Brackets hold 95% intervals over runs."
SEQUENTIAL = "They are widened to allow for stopping once the runs showed enough."
TOGETHER = "Speed-ups allow for the number of comparisons, so that all verdicts hold together."
_MARKS = {
    "=": "The same as the baseline, within {resolution}.",
    "?": "Not settled: the runs cannot tell whether it differs from the baseline.",
    "~": "The runs cannot tell whether it differs from the baseline.",
    "!": "This cell or its baseline disagrees in the equivalence audit.",
    "*": "Compared across invocations, nodes or software, so drift does not cancel.",
}
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}


@dataclass(frozen=True)
class Field:
    text: str = ""
    order: float | None = None  # what a number sorts by
    marks: str = ""


@dataclass(frozen=True)
class Column:
    heading: str
    fields: list[Field]
    numeric: bool = False
    essential: bool = True  # False: left out where the page is narrow


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    notes: list[str]

    @property
    def lines(self) -> list[tuple[Field, ...]]:
        return list(zip(*(column.fields for column in self.columns), strict=True))

    def narrow(self) -> "Table":
        return replace(self, columns=[column for column in self.columns if column.essential])


def summary_table(summary: Summary) -> Table:
    rows, cells, labels = summary.rows, summary.results.cells, summary.labels
    columns = []
    for axis in labels.axes:
        numeric, telling = axis == "batch", axis in (labels.varying or labels.axes)
        fields = [Field(labels.value(of, axis), of.cell.batch if numeric else None) for of in cells]
        columns.append(Column(labels.axis(axis), fields, numeric, essential=telling))
    all_ok = all(row.of.status == "ok" for row in rows)
    statuses = [Field(status_words(row.of.status)) for row in rows]
    columns.append(Column("Status", statuses, essential=not all_ok))
    kernels = [observed(row.of.counted, "ran_rnn_kernel") for row in rows]
    if set(kernels) - {"", "none", "unknown"}:
        columns.append(Column("Kernel that ran", [Field(kernel) for kernel in kernels]))
    if any(row.trainable_parameters not in (None, row.parameters) for row in rows):
        counts = [row.trainable_parameters for row in rows]
        fields = [Field(f"{count:,}", count) if count else Field() for count in counts]
        columns.append(Column("Trainable parameters", fields, numeric=True, essential=False))
    timed = any(row.step_ms for row in rows)
    for heading, read, essential in _NUMBERS:
        fields = [read(row) for row in rows]
        if any(field.text for field in fields):
            stands_in = heading == "Epoch (s)" and not timed
            if read is _accuracy:
                heading = summary.metric_words[0].upper() + summary.metric_words[1:]
            columns.append(Column(heading, fields, numeric=True, essential=essential or stands_in))
    return Table(summary.manifest.name, columns, _notes(summary, columns))


def paper_table(summary: Summary) -> Table:
    """Narrow enough for a page: a status other than ok is said where the first number goes."""
    table = summary_table(summary)
    status = table.columns[len(summary.labels.axes)]
    columns = [column for column in table.narrow().columns if column is not status]
    numbers = (c for c in table.columns[len(summary.labels.axes) :] if c.numeric and c.essential)
    if (first := next(numbers, None)) is None:
        return table.narrow()
    fields = [
        number
        if said.text == "ok"
        else Field(f"{number.text} ({said.text})" if number.text else said.text)
        for number, said in zip(first.fields, status.fields, strict=True)
    ]
    return replace(table, columns=[replace(c, fields=fields) if c is first else c for c in columns])


def _notes(summary: Summary, columns: list[Column]) -> list[str]:
    numbers = [field for column in columns if column.numeric for field in column.fields]
    marks = {mark for field in numbers for mark in field.marks}
    notes = [REHEARSAL] if summary.manifest.rehearsal else []
    if any("[" in field.text for field in numbers):
        notes.append(f"{INTERVALS} {SEQUENTIAL}" if summary.manifest.is_sequential else INTERVALS)
        gains = [row.speedup for row in summary.rows if row.speedup and row.verdict != "baseline"]
        if sum(gain.ratio.low is not None for gain in gains) > 1:
            notes.append(TOGETHER)
        if any(gain.ratio.low is None for gain in gains):
            notes.append("A speed-up with no brackets has too few rounds beside its baseline.")
    scored = (run.record.spec for row in summary.rows if row.metric for run in row.of.counted)
    if len(summary.rows) > 1 and any(spec.training.seconds for spec in scored):
        notes.append("Each run trained for a fixed time, so a faster cell has taken more steps.")
    resolution = f"{100 * summary.verdicts.resolution:g}%"
    used = (f"{mark} {meaning}" for mark, meaning in _MARKS.items() if mark in marks)
    return notes + [note.format(resolution=resolution) for note in used]


def _interval(estimate: Estimate | None) -> Field:
    return Field(with_interval(estimate), estimate.value) if estimate else Field()


def _point(estimate: Estimate | None) -> Field:
    return Field(rounded_estimate(estimate)[0], estimate.value) if estimate else Field()


def _plain(value: float | None, factor: float = 1) -> Field:
    return Field() if value is None else Field(rounded(value * factor), value)


def _speedup(row: Row) -> Field:
    if row.speedup is None:
        return Field(UNLIKE if row.unlike else "")
    if row.verdict == "baseline":
        return Field("baseline", 1)
    ratio, verdicts = (
        row.speedup.ratio,
        {"no clear difference": "~", "same": "=", "not settled": "?"},
    )
    marks = (
        verdicts.get(row.verdict or "", "") * (not ratio.tells_nothing)
        + "!" * row.unequal
        + "*" * any(note.startswith("across") for note in row.speedup.notes)
    )
    return Field(ratio_in_words(ratio), None if ratio.tells_nothing else ratio.value, marks)


def _accuracy(row: Row) -> Field:
    return Field(f"{row.metric.value:.3f}", row.metric.value) if row.metric else Field()


def _input_wait(row: Row) -> Field:
    """Of a script's own loader. That of trainmark's feed gets a warning where it matters."""
    share = row.input_wait_share
    if share is None or not row.of.counted[0].record.spec.network.command:
        return Field()
    return Field(f"{100 * share.value:.1f}", share.value)


def _to_target(row: Row) -> Field:
    if row.reached is None or row.time_to_target_s is None:
        return Field(row.reached_target or "")
    field = _point(row.time_to_target_s)
    return Field("{} ({}/{})".format(field.text, *row.reached), field.order)


_NUMBERS: list[tuple[str, Callable[[Row], Field], bool]] = [
    ("Runs", lambda row: Field(str(n), n) if (n := len(row.of.counted)) else Field(), False),
    ("Step (ms)", lambda row: _interval(row.step_ms), True),
    ("Samples/s", lambda row: _point(row.samples_per_s), True),
    ("Tokens/s", lambda row: _point(row.tokens_per_s), True),
    ("Input wait (%)", _input_wait, True),
    ("Epoch (s)", lambda row: _point(row.epoch_s), False),
    ("Speed-up", _speedup, True),
    ("Scaling", lambda row: _interval(row.scaling.ratio if row.scaling else None), False),
    ("Compile (s)", lambda row: _point(row.compile_s), False),
    ("Train loss", lambda row: _plain(row.train_loss.value if row.train_loss else None), False),
    ("Accuracy", _accuracy, True),
    ("To target (s)", _to_target, True),
    ("Memory (MB)", lambda row: _plain(row.peak_memory_mb), False),
    ("GFLOP/s", lambda row: _plain(row.flops_per_s, 1e-9), False),
    ("Of ceiling (%)", lambda row: _plain(row.ceiling_share, 100), False),
    ("MFU (%)", lambda row: _plain(row.mfu, 100), True),
    ("Energy (J)", lambda row: _plain(row.energy_j), False),
    ("Cost a run", lambda row: _plain(row.cost_of(row.train_s)), False),
]


def markdown(table: Table) -> str:
    lines = zip(*map(_column, table.columns), strict=True)
    grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n\n".join([f"**{escaped(table.title)}**", grid, *map(escaped, table.notes)]) + "\n"


def _column(column: Column) -> list[str]:
    rule = "---:" if column.numeric else ":---"
    return [escaped(column.heading), rule, *(_text(f, column.numeric) for f in column.fields)]


def _text(field: Field, numeric: bool) -> str:
    """An interval's brackets make no link, and read better bare."""
    text = escaped(field.text + field.marks)
    is_number = numeric and re.fullmatch(rf"[-+\d.,e]+ \[([-+\d.,e ]+|{CANNOT_TELL})\]", field.text)
    return field.text + escaped(field.marks) if is_number else text


def escaped(text: str) -> str:
    return re.sub(
        r"[\\`*_\[\]|$~&<>]", lambda found: _ENTITIES.get(found[0], "\\" + found[0]), one_line(text)
    )
