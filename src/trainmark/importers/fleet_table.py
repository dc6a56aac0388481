"""The rows of a site's table of timings, however a program or a spreadsheet saved it."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from trainmark.importers.headers import plain
from trainmark.spec.errors import UserError, suggestion
from trainmark.spec.files import read_at_most
from trainmark.text import decode_text

_MOST_MB = 200
_HEADER_WITHIN = 50  # lines


@dataclass(frozen=True)
class Table:
    headers: list[str]
    lines: list[int]  # each row's number in the file
    rows: list[list[str]]
    delimiter: str

    def column(self, name: str) -> list[str]:
        places = _places(name, self.headers)
        if len(places) > 1:
            raise UserError(f"{len(places)} columns are called '{name}'. Rename all but one.")
        return [row[places[0]] for row in self.rows]


def read_table(path: Path, wanted: Sequence[str]) -> Table:
    """`wanted` names columns that it must have. The header is the first line that has them."""
    try:
        content = read_at_most(path, _MOST_MB * 10**6)
    except OSError as error:
        raise UserError(f"it cannot be read: {error.strerror}.") from error
    if content is None:
        raise UserError(f"it is over {_MOST_MB} MB. Keep one row for each run, not for each step.")
    if content.startswith((b"PK\x03\x04", b"PAR1", b"\x1f\x8b", b"\xd0\xcf")):
        raise UserError("it is a workbook, an archive or Parquet. Save it as CSV.")
    lines = list(io.StringIO(decode_text(content), newline=None))
    start, delimiter = _header(lines, wanted)
    (_, headers), *body = _rows(lines, start, delimiter)
    table = Table(headers, [], [], delimiter)
    for number, fields in body:
        if fields == headers or all(set(field) <= set("-=:+") for field in fields):
            continue  # a blank line, a rule, or the header again where two files were joined
        if sum(map(bool, fields)) == 1 and fields[0].startswith("#"):
            continue
        if any(fields[len(headers) :]):
            raise UserError(
                f"line {number} has {len(fields)} values, and the header has {len(headers)}. If "
                "its decimal marks are commas, save it with semicolons between the values."
            )
        if len(fields) < len(headers) and not lines[number - 1].endswith("\n") and fields[1:]:
            raise UserError(f"line {number} is cut short. Complete it or remove it.")
        table.lines.append(number)
        table.rows.append(fields + [""] * (len(headers) - len(fields)))
    if not table.rows:
        raise UserError("it has a header, but no rows.")
    return table


def _places(name: str, headers: list[str]) -> list[int]:
    """The exact name, or else the name without case and punctuation."""
    exact = [n for n, header in enumerate(headers) if header == name]
    return exact or [n for n, header in enumerate(headers) if plain(header) == plain(name) != ""]


def _header(lines: list[str], wanted: Sequence[str]) -> tuple[int, str]:
    def names(start: int, delimiter: str) -> list[str]:
        return next(_rows([lines[start][:100_000]], 0, delimiter))[1]

    def score(candidate: tuple[int, str]) -> tuple[int, bool]:
        found = names(*candidate)
        return sum(bool(_places(name, found)) for name in wanted), len(found) > 1

    starts = range(min(len(lines), _HEADER_WITHIN))
    best = max(product(starts, ",;\t| "), key=score, default=None)
    if best is None:
        raise UserError("it is empty.")
    headers = [name[:40] for name in names(*best)[:100] if name]
    for name in wanted:
        if not _places(name, names(*best)):
            raise UserError(f"it has no column '{name}'. {suggestion(name, headers)}")
    return best


def _rows(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Not by pandas, which loses line numbers and fills a short row up."""
    rest = lines[start:]
    if delimiter == " ":
        rest = [line.replace("\t", " ").strip() + "\n" for line in rest]
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=len(rest) > 1)
    number = start + 1
    try:
        for fields in reader:
            yield number, [field.strip() for field in fields]
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"line {number} cannot be read ({error}). Check its quotes.") from error
