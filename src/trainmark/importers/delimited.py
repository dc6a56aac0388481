"""Tables in text: Keras's CSVLogger and DAWNBench's TSV, however a spreadsheet saved them."""

import csv
import io
import itertools
import re
from collections.abc import Iterator

import pandas as pd

from trainmark.importers.headers import quantity_of
from trainmark.importers.numbers import looks_numeric
from trainmark.importers.settings import Columns
from trainmark.spec.errors import UserError

_HEADER_WITHIN = 200  # lines
Line = tuple[int, list[str]]  # its number and its values


def read_delimited(text: str, chosen: Columns) -> pd.DataFrame:
    lines = list(io.StringIO(text, newline=None))
    start, mark = _header(lines, chosen)
    (_, headers), *body = _rows(lines, start, mark)
    width = len(headers)
    quantities = [quantity_of(header, chosen) for header in headers]
    body = [(number, fields) for number, fields in body if _has_content(fields, headers)]
    notes: list[str] = []
    # Totals and remarks under the table.
    while body and _is_remark(body[-1][1], quantities):
        notes.insert(0, f"line {body.pop()[0]}")
    for number, fields in body:
        if any(fields[width:]):
            raise UserError(
                f"line {number} has {len(fields)} values, and the header has {width}. If its "
                "decimal marks are commas, save it with semicolons between the values."
            )
        # Only between delimiters does an empty value keep its place.
        cut = not lines[number - 1].endswith("\n")
        if len(fields) < width and (cut or mark == " " or len(fields) == 1):
            raise UserError(
                f"line {number} has {len(fields)} of {width} values, so it may be cut short. "
                "Complete it or remove it."
            )
    rows = {f"line {number}": [*fields, *[""] * width][:width] for number, fields in body}
    table = pd.DataFrame(list(rows.values()), list(rows), headers, dtype=object)
    table.attrs = {"layout": "dawnbench" if "hours" in quantities else "csv", "notes": notes}
    return table


def _rows(lines: list[str], start: int, mark: str) -> Iterator[Line]:
    """Not by pandas, which fills a short row up and so hides that a log was cut."""
    if mark == " ":
        lines = [line.replace("\t", " ").strip() + "\n" for line in lines]
    reader = csv.reader(lines[start:], delimiter=mark, skipinitialspace=True)
    number = start + 1
    try:
        for fields in reader:
            # An unclosed quote swallows the rows after it, where a remark may have a line break.
            if any(mark in field and re.search(r"\n\d", field) for field in fields):
                raise UserError(
                    f"line {number} opens a quote that runs on over other rows. Close it."
                )
            yield number, [field.strip() for field in fields]
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"line {number} cannot be read ({error}). Check its quotes.") from error


def _header(lines: list[str], chosen: Columns) -> tuple[int, str]:
    """The line that names the most known columns, and the mark between those names."""

    def values(line: str, mark: str) -> list[str]:
        return next(_rows([line[:10_000].rstrip("\n")], 0, mark))[1]

    def score(candidate: tuple[int, str]) -> tuple[bool, int, bool]:
        start, mark = candidate
        names = values(lines[start], mark)
        known = [quantity for name in names if (quantity := quantity_of(name, chosen))]
        if not known or any(map(looks_numeric, names)):
            return False, 0, False
        below = (values(line, mark) for line in lines[start + 1 : start + 20])
        numbers = next((row for row in below if any(map(looks_numeric, row))), [])
        fits = len(known) <= len(numbers) and not any(numbers[len(names) :])
        # `Val Loss;Val Acc` also splits at its spaces, and so does a title in plain words.
        return fits, len(set(known)), mark != " "

    starts = range(min(len(lines), _HEADER_WITHIN))
    best = max(itertools.product(starts, ",;\t| "), key=score, default=None)
    if best is None or not score(best)[1]:
        raise UserError(
            "it has no header row with known columns, such as epoch, loss, accuracy, hours or "
            "top1Accuracy. Add one, or name its columns with --set column.QUANTITY=NAME."
        )
    return best


def _has_content(fields: list[str], headers: list[str]) -> bool:
    """Not a blank line, a comment, a rule, or the header again where two logs were joined."""
    drawn = all(set(field) <= set("-=:+") for field in fields)
    return not (drawn or fields[0].startswith("#") or fields == headers)


def _is_remark(fields: list[str], quantities: list[str | None]) -> bool:
    if "epoch" in quantities:
        return not "".join(fields[quantities.index("epoch") :][:1])[:1].isdigit()
    return fields[0][:1].isalpha() and not looks_numeric(fields[0]) and quantities[0] is not None
