"""A table in delimited text, however a program or a spreadsheet saved it.

It is read with the csv module. pandas loses line numbers, and fills up a row that was cut short.
"""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import takewhile
from statistics import median_low

from trainmark.parsing.numbers import looks_numeric
from trainmark.spec.errors import UserError, suggestion

DELIMITERS = ",;\t| "
OTHER_FORMATS = {
    b"PK\3\4": "a spreadsheet or a zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
    b"\x1f\x8b": "compressed. Unpack it with gunzip",
    b"PAR1\x15": "Parquet. Save it as CSV",
    b"\x93NUMPY": "a NumPy file. Save it as CSV",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file with git lfs pull",
}
_HEADER_WITHIN, _ROWS_TO_FIT = 200, 20  # lines
_QUOTED = r' *+"(?:[^"]++|"")*+" *+'
_SUMMARY = re.compile(
    r"(grand|sub)?total[es]?|totaal|sum(me|a)?|somme|gesamt(summe|ergebnis)?|итого|всего|[合总總小][计計]"
    r"|합계|overall|mean|average|avg|median|mittelwert|durchschnitt|moyenne"
)

csv.field_size_limit(2**31 - 1)  # one value may be a whole document


@dataclass(frozen=True)
class Row:
    line: int
    values: list[str]  # as many as the file has, which may be fewer than the headers

    def at(self, place: int) -> str:
        return self.values[place] if place < len(self.values) else ""


@dataclass(frozen=True)
class Table:
    header: Row
    rows: list[Row]
    delimiter: str
    unended_line: int | None  # the last, if no line end follows it
    has_title: bool

    @property
    def headers(self) -> list[str]:
        return self.header.values

    def column(self, name: str) -> list[str]:
        place = place_of(name, self.headers)
        return [row.at(place) for row in self.rows]

    def without(self, lines: Collection[int]) -> "Table":
        return replace(self, rows=[row for row in self.rows if row.line not in lines])

    def check_rows(self) -> None:
        width = len(self.headers)
        if not self.rows:
            raise UserError("it has a header, but no rows.")
        for row in self.rows:
            found = f"line {row.line} has {len(row.values)} values, and the header has {width}"
            if any(row.values[width:]):
                raise UserError(
                    f"{found}. Name every column, and put quotes around a value that holds "
                    f"{self.delimiter!r}, such as a text or a number with a decimal comma."
                )
            # Only between delimiters does an empty value keep its place.
            if len(row.values) < width and (row.line == self.unended_line or self.delimiter == " "):
                raise UserError(f"{found}, so it may be cut short. Complete it or remove it.")


def plain(header: str) -> str:
    """Without case, spaces and punctuation: `Val. Loss` is `val_loss`."""
    return re.sub(r"[\W_]+", "", header.casefold())


def places_of(name: str, headers: Sequence[str]) -> list[int]:
    """The exact name, or else the name without case and punctuation."""
    exact, key = [n for n, header in enumerate(headers) if header == name], _key(name)
    return exact or [n for n, header in enumerate(headers) if _key(header) == key]


def count_named(wanted: Sequence[str], headers: Sequence[str]) -> int:
    keys = set(map(_key, headers))
    return sum(_key(name) in keys for name in wanted)


@lru_cache(maxsize=2**16)
def _key(name: str) -> str:
    """In a name with no letter, punctuation counts: -1.5 is not 15."""
    return plain(name) if any(map(str.isalpha, name)) else name.strip()


def place_of(name: str, headers: Sequence[str]) -> int:
    if not (places := places_of(name, headers)):
        shown = [header[:40] for header in headers[:100] if header]
        raise UserError(f"it has no column '{name}'. {suggestion(name, shown)}")
    if len(places) > 1:
        raise UserError(f"{len(places)} columns are called '{name}'. Rename all but one.")
    return places[0]


def names_a_summary(value: str) -> bool:
    """Whether it is a word with which spreadsheets label a row of totals or means."""
    return bool(_SUMMARY.fullmatch(plain(value)))


def refuse_other_formats(content: bytes) -> None:
    for start, what in OTHER_FORMATS.items():
        if content.startswith(start):
            raise UserError(f"it is {what}.")


def table_with(text: str, wanted: Sequence[str], delimiters: str = DELIMITERS) -> Table:
    """The table whose header has all these names."""
    table = read_table(text, partial(count_named, wanted), len(wanted), delimiters)
    for name in wanted:
        place_of(name, table.headers)
    return table


def read_table(
    text: str, known: Callable[[list[str]], int], least: int = 1, delimiters: str = DELIMITERS
) -> Table:
    """`known` counts the names on a line that its reader looks for, and a header has `least`.

    Titles, blank lines, rules, comments and repeated headers are left out.
    """
    if not text.strip():
        raise UserError("it is empty.")
    lines = list(io.StringIO(text, newline=None))
    start, delimiter = _find_header(lines, known, least, delimiters)
    header, *body = _rows(lines, start, delimiter)
    names = [_key(name) for name in header.values]
    rows = [row for row in body if _has_content(row, names, first=row is body[0])]
    unended = None if lines[-1].endswith("\n") else len(lines)
    has_title = any(plain(line) not in ("", "sep") for line in lines[:start])  # Excel's `sep=;`
    return Table(header, rows, delimiter, unended, has_title)


def _has_content(row: Row, names: list[str], *, first: bool) -> bool:
    values = row.values
    if len(names) == 1 and not first:  # in a list of texts, any line may be one
        return any(values)
    drawn = not any(value.strip("-=:+") for value in values)
    # A spreadsheet fills a comment up with empty values, but `#1,` may be a text.
    sign = "#" if len(values) == 1 else "# "
    comment = len(names) > 1 and row.at(0).startswith(sign) and not any(values[1:])
    again = len(values) == len(names) > 1 and all(map(str.__eq__, map(_key, values), names))
    again = again and not all(map(looks_numeric, filter(None, values)))
    return not (drawn or comment or again)


def _find_header(
    lines: list[str], known: Callable[[list[str]], int], least: int, delimiters: str
) -> tuple[int, str]:
    """The first of the lines that best name the columns of the rows below, and its delimiter."""
    top = lines[: _HEADER_WITHIN + _ROWS_TO_FIT]
    scores = {}
    for delimiter in delimiters:
        # A name may hold a line break.
        split = [next(_reader(top[n : n + 3], delimiter)) for n in range(len(top))]
        filled = [(n, [v.strip() for v in row]) for n, row in enumerate(split) if any(row)]
        for index, (start, names) in enumerate(filled[:_HEADER_WITHIN]):
            below = [row for _, row in filled[index + 1 : index + 1 + _ROWS_TO_FIT]]
            count = known(names)
            if count and index and _is_data(names, filled[index - 1][1], below, known):
                count = 0
            width = median_low(map(len, below)) if below else 0
            fits = max(count, 1) <= width and median_low(map(_extent, below)) <= _extent(names)
            # `Val Loss;Val Acc` also splits at its spaces, and so does a title in plain words.
            rank = count >= least, fits, count, width > 1, delimiter != " ", -start
            scores[start, delimiter] = rank
    return max(scores, key=scores.__getitem__, default=(0, delimiters[0]))


def _is_data(
    row: list[str], above: list[str], below: list[list[str]], known: Callable[[list[str]], int]
) -> bool:
    """Whether it has a wanted name only as a value, as when a class is given for its column."""
    if sum(map(bool, above)) != sum(map(bool, row)):
        return False
    again = (other for other in below if other != row and known(other) >= known(row))
    return any(map(looks_numeric, row)) or any(again)


def _extent(values: list[str]) -> int:
    return len(values) - len(list(takewhile(lambda value: not value, reversed(values))))


def _reader(lines: Sequence[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == " ":
        lines = [line.replace("\t", " ").strip() + "\n" for line in lines]
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _rows(lines: list[str], start: int, delimiter: str) -> Iterator[Row]:
    rest = lines[start:]
    if delimiter == "\t" and _quotes_are_text(rest):
        for number, line in enumerate(rest, start + 1):
            yield Row(number, [value.strip() for value in line.split("\t")])
        return
    mark = r" \t" if delimiter == " " else re.escape(delimiter)
    value = rf'(?:{_QUOTED}|(?! *")[^{mark}\n]*+)'
    between = r"(?:[ \t]|(?<= )(?=\S))" if delimiter == " " else mark
    well_quoted = re.compile(rf"{value}(?:{between}{value})*+\n?")
    reader, done = _reader(rest, delimiter), 0
    for values in reader:
        begin, done = done, reader.line_num  # type: ignore[attr-defined]
        written = "".join(rest[begin:done])
        is_comment = written.startswith("# ") and done == begin + 1
        if '"' in written and not is_comment and not well_quoted.fullmatch(written):
            raise UserError(
                f"line {start + begin + 1} opens a quote that does not close at the end of its "
                'value. Put the whole value in quotes, and write "" for each quote within it.'
            )
        yield Row(start + begin + 1, list(map(str.strip, values)))


def _quotes_are_text(lines: list[str]) -> bool:
    """Spreadsheets quote values between tabs as CSV does, and most programs quote nothing.

    Nothing is quoted if each line is a whole row, and a quote stands where no spreadsheet puts one.
    """
    if lines[0].startswith('"') or not any('"' in line for line in lines):
        return False
    tabs = lines[0].count("\t")
    if any(line.count("\t") != tabs for line in lines if '"' in line):
        return False
    # With one column, a value that goes on over several lines looks like several rows.
    quoted = _QUOTED.replace('[^"]', r'[^"\t\n]') if tabs else _QUOTED
    return not re.fullmatch(rf'(?:(?:{quoted}|[^"\t\n]*+)(?:[\t\n]|\Z))*+', "".join(lines))
