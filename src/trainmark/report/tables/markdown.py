"""A table in GitHub's Markdown."""

import re

from trainmark.analysis.labels import one_line
from trainmark.report.tables.display import Column, Field, Table

_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}


def markdown(table: Table) -> str:
    lines = zip(*map(_column, table.columns), strict=True)
    grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n\n".join([f"**{_escaped(table.title)}**", grid, *map(_escaped, table.notes)]) + "\n"


def _column(column: Column) -> list[str]:
    rule = "---:" if column.numeric else ":---"
    return [_escaped(column.heading), rule, *(_text(f, column.numeric) for f in column.fields)]


def _text(field: Field, numeric: bool) -> str:
    """An interval's brackets make no link, and read better bare."""
    text = _escaped(field.text + field.marks)
    is_number = numeric and re.fullmatch(r"[-+\d.,e]+ \[[-+\d.,e ]+\]", field.text)
    return field.text + _escaped(field.marks) if is_number else text


def _escaped(text: str) -> str:
    return re.sub(
        r"[\\`*_\[\]|$~&<>]", lambda found: _ENTITIES.get(found[0], "\\" + found[0]), one_line(text)
    )
