"""A table in delimited text, JSON or Parquet: columns of numbers, or one of text, and a target."""

import codecs
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from trainmark.data.limits import check_size
from trainmark.data.listing import JSON_SUFFIXES
from trainmark.data.store import Array
from trainmark.parsing.numbers import (
    TWO_READINGS,
    TwoReadings,
    decimal_mark,
    looks_numeric,
    parse_number,
)
from trainmark.parsing.table import (
    Row,
    Table,
    count_named,
    names_a_summary,
    place_of,
    read_table,
    refuse_other_formats,
    table_with,
)
from trainmark.parsing.text import decode_text, json_values
from trainmark.sections import Dataset
from trainmark.spec.errors import UserError

Column: TypeAlias = "pd.Series[Any]"
TEXT_COLUMNS = ("messages", "prompt", "completion", "text")
_BYTES_AT_ONCE = 2**20
_EVIDENCE = 1000  # different values of each column, which show the decimal mark


@dataclass(frozen=True)
class Frame:
    """Values stay as the file has them, until a column is known to be numbers."""

    cells: pd.DataFrame  # its index counts what it is named after, such as the line
    entry: Dataset
    delimiter: str = ","

    @property
    def headers(self) -> list[str]:
        return list(self.cells.columns)

    def column(self, name: str) -> Column:
        return self.cells.iloc[:, place_of(name, self.headers)]

    def place(self, row: int) -> str:
        return f"{self.cells.index.name} {self.cells.index[row]}"

    @cached_property
    def mark(self) -> str | None:
        def values(places: Iterable[int]) -> Iterator[object]:
            for place in places:
                yield from self.cells.iloc[:, place].astype(str).unique()[:_EVIDENCE]

        entry, every = self.entry, set(range(len(self.headers)))
        named = filter(None, [entry.target, *entry.inputs])
        used = {place_of(name, self.headers) for name in named}
        used = used if entry.inputs or entry.is_text else every
        return decimal_mark(values(used), entry.decimal, self.delimiter, values(every - used))


def read_text(path: Path, entry: Dataset) -> str:
    check_size(path.name, path.stat().st_size)
    refuse_other_formats(content := path.read_bytes())
    return decode_text(content, entry.encoding, "encoding:")


def read_frame(path: Path, entry: Dataset, left_out: list[str]) -> Frame:
    if path.suffix.lower() == ".parquet":
        return Frame(next(_of_parquet(path)), entry)
    text = read_text(path, entry)
    if path.suffix.lower() in JSON_SUFFIXES or re.match(r'\s*\{\s*"', text):
        return Frame(_of_json(text), entry)
    table = _delimited(text, entry, "\t,;|" if path.suffix.lower() != ".csv" else ",;\t|")
    if table.has_title:
        left_out.append(f"what is above the header on line {table.header.line}")
    footer = _footer(table)
    left_out += [f"line {row.line} ({' '.join(row.values).strip()[:30]})" for row in footer]
    table = table.without({row.line for row in footer})
    table.check_rows()
    if entry.target:
        _check_no_row_is_swallowed(table, set(table.column(entry.target)))
    width, lines = len(table.headers), pd.Index([row.line for row in table.rows], name="line")
    rows = [row.values[:width] + [""] * (width - len(row.values)) for row in table.rows]
    return Frame(pd.DataFrame(rows, lines, table.headers, object), entry, table.delimiter)


def read_frames(path: Path, entry: Dataset, left_out: list[str]) -> Iterator[Frame]:
    """In parts, if it is Parquet or JSON Lines, so that memory does not grow with the file."""
    if path.suffix.lower() == ".parquet":
        yield from (Frame(cells, entry) for cells in _of_parquet(path, in_parts=True))
    elif _has_an_object_a_line(path, entry):
        with path.open("rb") as stream:
            first = 1
            while lines := stream.readlines(_BYTES_AT_ONCE):
                if (text := decode_text(b"".join(lines), entry.encoding, "encoding:")).strip():
                    yield Frame(_of_json(text, first), entry)
                first += len(lines)
    else:
        yield read_frame(path, entry, left_out)


def _has_an_object_a_line(path: Path, entry: Dataset) -> bool:
    """Any other file is read whole, which names what is wrong with it or finds its layout."""
    check_size(path.name, path.stat().st_size)
    with path.open("rb") as stream:
        if entry.encoding and stream.peek().startswith(codecs.BOM_UTF8):
            return False
        try:
            lines = (decode_text(line, entry.encoding).strip() for line in stream)
            return all(re.match(r'\{\s*"', line) and line[-1] == "}" for line in lines if line)
        except UserError:
            return False


def _delimited(text: str, entry: Dataset, delimiters: str) -> Table:
    wanted = list(filter(None, (entry.text, entry.target, *entry.inputs)))
    if wanted:
        return table_with(text, wanted, delimiters)
    return read_table(text, partial(count_named, TEXT_COLUMNS), 1, delimiters)


def _check_no_row_is_swallowed(table: Table, targets: set[str]) -> None:
    """Two stray quotes can make valid CSV, in which one value holds the rows between them."""

    def is_row(line: str) -> bool:
        return table.delimiter in line and not targets.isdisjoint(line.split(table.delimiter))

    ends = [row.line - 1 for row in table.rows[1:]]
    for row, end in zip(table.rows, [*ends, None], strict=True):
        for value in row.values if end != row.line else ():
            lines = value.split("\n")
            if lines[1:] and (all(map(is_row, lines[1:])) or all(map(is_row, lines[:-1]))):
                raise UserError(
                    f"line {row.line} opens a quote that runs on over other rows. Close it, or "
                    "save the table as JSON Lines or Parquet if this is one value."
                )


def _footer(table: Table) -> list[Row]:
    """Totals and remarks under the table. Neither may look like the rows above."""

    def is_footer(row: Row, above: list[Row]) -> bool:
        place, label = next((n, value) for n, value in enumerate(row.values) if value)
        others = [value for value in row.values[place + 1 :] if value]
        column = (other.at(place) for other in above)
        if names_a_summary(label) and others and all(map(looks_numeric, others)):
            # `average` may also be a class, or a text that has a class like any other.
            known = (
                any(other.at(n) == v for other in above)
                for n, v in enumerate(row.values)
                if n > place and v
            )
            return label not in column and not all(known)
        if others or looks_numeric(label) or len(table.headers) < 2:
            return False
        after_a_gap = row.line > above[-1].line + 1 and len(above) == above[-1].line - first + 1
        return after_a_gap or looks_numeric(next(column))

    rows, first = table.rows, table.rows[0].line if table.rows else 0
    for start in range(max(len(rows) - 10, 1), len(rows)):
        if all(is_footer(row, rows[:start]) for row in rows[start:]):
            return rows[start:]
    return []


def _of_parquet(path: Path, in_parts: bool = False) -> Iterator[pd.DataFrame]:
    """By arro3, which is a tenth of the size of pyarrow."""
    from arro3.core import DataType
    from arro3.io import read_parquet

    def values_of(column: Any) -> Array:
        is_plain = DataType.is_integer(column.type) or DataType.is_floating(column.type)
        if is_plain and not column.null_count:
            return np.asarray(column.to_numpy())
        return np.fromiter(column.to_pylist(), object, len(column))

    check_size(path.name, path.stat().st_size)
    with path.open("rb") as stream:
        stream.seek(max(0, path.stat().st_size - 4))
        if stream.read() != b"PAR1":  # on which arro3 would panic
            raise UserError("it cannot be read as a table, as it is not a whole Parquet file.")

    def cells_of(table: Any, first: int) -> pd.DataFrame:
        of_pandas = json.loads(metadata.get(b"pandas", b"{}"))
        columns = [
            (name, values_of(each))
            for name, each in zip(table.column_names, table.columns, strict=True)
            if name not in of_pandas.get("index_columns", [])
        ]
        rows = pd.RangeIndex(first, first + table.num_rows, name="row")
        cells = pd.DataFrame(dict(enumerate(values for _, values in columns)), rows)
        return cells.set_axis([name.strip() for name, _ in columns], axis="columns")

    try:
        reader, first = read_parquet(path), 1
        metadata = reader.schema.metadata
        for part in reader if in_parts else [reader.read_all()]:
            yield cells_of(part, first)
            first += part.num_rows
    except (GeneratorExit, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in arro3 is no Exception
        cause = str(error).strip().partition("\n")[0].rstrip(".")[:120]
        raise UserError(f"it cannot be read as a table ({cause}). Save it again.") from error


def _of_json(text: str, first_line: int = 1) -> pd.DataFrame:
    records, counts = dict[int, Any](), "line"
    for line, value in json_values(text, first_line):
        if line in records:
            raise UserError(f"line {line} holds two values. Put each on a line of its own.")
        records[line] = value
    if len(records) == 1 and isinstance(listed := next(iter(records.values())), list):
        records, counts = dict(enumerate(listed, 1)), "entry"
    if not records:
        raise UserError("it is empty.")
    for number, record in records.items():
        if not isinstance(record, dict):
            raise UserError(f'{counts} {number} is not an object, such as {{"text": "..."}}.')
    return pd.DataFrame(list(records.values()), pd.Index(records, name=counts), dtype=object)


def targets_in(frame: Frame) -> Array:
    """Names of classes stay text."""
    entry = frame.entry
    column = frame.column(str(entry.target))
    names = column.astype(str).str.strip().where(column.notna(), "")
    numeric = (looks_numeric(name) for name in names.unique() if name)
    # Among numbers, a word is a slip, unless the count of classes says otherwise.
    if entry.classes == 0 or (all if entry.classes else any)(numeric) or _is_flag(column):
        return numbers_in(frame, column)
    if (names == "").any():
        raise _bad_value(frame, column, int(np.argmax(names == "")), "not a class. Correct it.")
    if not entry.classes:
        _check_spelling(names)
    return np.asarray(names.to_numpy(str))


def _is_flag(column: Column) -> bool:
    return pd.api.types.infer_dtype(column) == "boolean"


def _check_spelling(names: Column) -> None:
    first: dict[str, str] = {}
    for name in names.unique():
        bare = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (other := first.setdefault(bare, name)) != name:
            raise UserError(
                f"column '{names.name}' has the classes {other!a} and {name!a}. Spell them alike, "
                f"or set classes: {names.nunique()} if they really differ."
            )


def numbers_in(frame: Frame, column: Column) -> Array:
    advice = "not a number. Correct it, or list the columns to use as `inputs`."
    kind = pd.api.types.infer_dtype(column)
    if kind in ("integer", "floating", "mixed-integer-float", "decimal", "boolean"):
        numbers = column.to_numpy(np.float64, na_value=np.nan)
    else:
        codes, different = pd.factorize(column.astype(str).fillna(""))
        texts = pd.Series(different)
        # Most values need no more than this, and are read at pandas's speed.
        usual = texts.str.fullmatch(r"-?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?")
        if (doubtful := texts.str.fullmatch(f"-?{TWO_READINGS}")).any():
            usual &= ~doubtful | texts.str.contains(frame.mark or "?", regex=False)
        read = pd.to_numeric(texts.str.replace(",", ".").where(usual)).to_numpy(float, copy=True)
        for code in np.flatnonzero(~usual).tolist():
            try:
                number = parse_number(different[code], frame.mark)
            except TwoReadings as error:
                asked = "which could be a whole number or not. Set `decimal:` to comma or point."
                raise _bad_value(frame, column, int(np.argmax(codes == code)), asked) from error
            except UserError:
                break
            read[code] = np.nan if number is None else float(number)
        numbers = read[codes]
    if np.isnan(numbers).any():
        raise _bad_value(frame, column, int(np.argmax(np.isnan(numbers))), advice)
    return numbers


def _bad_value(frame: Frame, column: Column, row: int, problem: str) -> UserError:
    value = str(column.iloc[row])[:40]
    return UserError(f"{frame.place(row)}: column '{column.name}' has {value!r}, {problem}")


def arrays_of_table(path: Path, entry: Dataset, left_out: list[str]) -> dict[str, Array]:
    frame = read_frame(path, entry, left_out)
    headers = frame.headers
    if not entry.target:
        raise UserError(f"set `target` to the column to predict: {', '.join(headers)}.")
    target = place_of(entry.target, headers)
    # pandas saves its index with no name, and calls it `Unnamed: 0` when it reads it again.
    named = [name for name in headers if not re.fullmatch(r"(Unnamed: \d+(\.\d+)?)?", name)]
    every = (place_of(name, headers) for name in named if name != headers[target])
    places = [place_of(name, headers) for name in entry.inputs] or list(every)
    if not places or target in places:
        raise UserError(f"it needs columns of inputs besides '{entry.target}'.")
    left_out += unused_columns(frame, {target, *places})
    inputs = np.stack([numbers_in(frame, frame.cells.iloc[:, n]) for n in places], axis=1)
    return {"x_train": inputs, "y_train": targets_in(frame)}


def unused_columns(frame: Frame, used: set[int]) -> list[str]:
    return [
        f"column {name or 'with no name'}"
        for place, name in enumerate(frame.headers)
        if place not in used and (name or frame.cells.iloc[:, place].any())
    ]
