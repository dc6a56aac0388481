"""Tables in text, such as the logs of Keras or Lightning, however a spreadsheet saved them."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator

import pandas as pd

from trainmark.importers.headers import plain, quantity_of
from trainmark.importers.numbers import looks_numeric
from trainmark.importers.settings import Columns
from trainmark.importers.sweeps import is_needed
from trainmark.spec.errors import UserError

_HEADER_WITHIN = 200  # lines
_APPENDED = (
    "as when a run with other columns is appended to a log. Put the appended run in a file of its "
    "own, under its own header."
)
Line = tuple[int, list[str]]  # its number and its values


def read_delimited(text: str, chosen: Columns) -> pd.DataFrame:
    lines = list(io.StringIO(text, newline=None))
    start, mark = _header(lines, chosen)
    (_, headers), *body = _rows(lines, start, mark)
    width = len(headers)
    quantities = [quantity_of(header, chosen) for header in headers]
    body = [(number, fields) for number, fields in body if _has_content(fields, headers)]
    epoch = quantities.index("epoch") if "epoch" in quantities else None
    remarks = []
    # Totals and remarks under the table.
    while body and _is_remark(body[-1][1], epoch, quantities[0]):
        remarks.append(f"line {body.pop()[0]}")
    for index, (number, fields) in enumerate(body):
        if epoch is not None and _is_header(fields, chosen):
            raise UserError(f"line {number} is a header with other columns, {_APPENDED}")
        if any(fields[width:]):
            raise _too_long(number, fields, width, mark, first=index == 0)
        # Only between delimiters does an empty value keep its place.
        cut = not lines[number - 1].endswith("\n")
        if len(fields) < width and (cut or mark == " " or len(fields) == 1):
            raise UserError(
                f"line {number} has {len(fields)} of {width} values, so it may be cut short. "
                "Complete it or remove it."
            )
    kept = {n: name for n, name in enumerate(headers) if n == 0 or is_needed(name, chosen)}
    rows = [[fields[n] if n < len(fields) else "" for n in kept] for _, fields in body]
    table = pd.DataFrame(rows, [f"line {number}" for number, _ in body], [*kept.values()], object)
    table.attrs = {
        "layout": "dawnbench" if "hours" in quantities else "csv",
        "notes": [
            *(name for n, name in enumerate(headers) if name and n not in kept),
            *remarks[::-1],
        ],
        "short_rows": _shifted(body, width),
    }
    return table


def _too_long(number: int, fields: list[str], width: int, mark: str, *, first: bool) -> UserError:
    found = f"line {number} has {len(fields)} values, and the header has {width}"
    if mark == "," and not any("." in field and looks_numeric(field) for field in fields):
        return UserError(
            f"{found}. If its decimal marks are commas, save it with semicolons between the "
            "values. If another run was appended there, put it in a file of its own."
        )
    return UserError(f"{found}. Name every column." if first else f"{found}, {_APPENDED}")


def _shifted(body: list[Line], width: int) -> str | None:
    """What to say if rows become shorter from some line on, so that their values may have moved.

    Rows that are short from the start, or now and then, only lack values that were not measured.
    """
    numeric = (n for _, row in body for n, field in enumerate(row) if field[-1:].isdigit())
    needed = max(numeric, default=0) + 1
    by_length = itertools.groupby(body, lambda line: min(len(line[1]), needed))
    stretches = [(length, list(lines)) for length, lines in by_length]
    times = Counter(length for length, _ in stretches)
    for length, lines in stretches[1:]:
        lone = len(lines) == 1 and lines[0] is not body[-1]
        if length < needed and times[length] == 1 and not lone:
            return (
                f"line {lines[0][0]} has {length} values, and the header has {width}, {_APPENDED} "
                "If only its last values are missing, add --set short_rows=pad."
            )
    return None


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
    again = len(fields) == len(headers) and all(
        plain(field) == plain(header) for field, header in zip(fields, headers, strict=True)
    )
    return not (drawn or again or fields[0].startswith("#"))


def _is_header(fields: list[str], chosen: Columns) -> bool:
    if any(field[:1].isdigit() for field in fields):
        return False
    return any(quantity_of(field, chosen) == "epoch" for field in fields)


def _is_remark(fields: list[str], epoch: int | None, first: str | None) -> bool:
    if epoch is not None:
        return not "".join(fields[epoch : epoch + 1])[:1].isdigit()
    return fields[0][:1].isalpha() and not looks_numeric(fields[0]) and first is not None
