"""A table in a CSV or Parquet file: columns of numbers, or one of text, and a target."""

import io
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd

from trainmark.data.limits import check_size
from trainmark.data.store import Array
from trainmark.sections import Dataset
from trainmark.spec.errors import UserError, suggestion
from trainmark.text import decode_text

_DELIMITERS = (",", ";", "\t")


def read_table(path: Path, entry: Dataset) -> pd.DataFrame:
    """A CSV file's values stay text, until a column is known to be numbers."""
    check_size(path.name, path.stat().st_size)
    try:
        if path.suffix.lower() == ".parquet":
            table = pd.read_parquet(path)
        else:
            table = _read_csv(decode_text(path.read_bytes()))
    except ValueError as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise UserError(f"it cannot be read as a table ({cause}). Save it again.") from error
    table.columns = pd.Index([str(name).strip() for name in table.columns])
    if table.columns.has_duplicates:
        raise UserError(f"two columns are named '{table.columns[table.columns.duplicated()][0]}'.")
    for name in filter(None, (entry.text, entry.target, *entry.inputs)):
        if name not in table:
            raise UserError(f"it has no column '{name}'. {suggestion(name, table.columns)}")
    return table


def _read_csv(text: str) -> pd.DataFrame:
    text = io.StringIO(text, newline=None).read().lstrip("\n")
    if text.startswith("sep="):  # Excel's own first line
        text = text.partition("\n")[2]
    delimiter = max(_DELIMITERS, key=text.partition("\n")[0].count)
    rows = pd.read_csv(
        io.StringIO(text),
        sep=delimiter,
        header=None,
        dtype=str,
        keep_default_na=False,
        skipinitialspace=True,
    )
    filled = rows.fillna("").ne("")
    rows = rows.fillna("").loc[filled.any(axis=1), filled.any(axis=0)]
    table = rows.iloc[1:].set_axis(rows.iloc[0], axis=1)
    table.attrs["decimal_comma"] = delimiter == ";"
    return table


def targets_in(table: pd.DataFrame, entry: Dataset) -> Array:
    """Names of classes stay text."""
    column = table[str(entry.target)]
    if entry.classes == 0 or _as_numbers(table, column).notna().any():
        return numbers_in(table, str(entry.target))
    names = column.astype(str).str.strip().where(column.notna(), "")
    _check_filled(column, names != "", "a class")
    if not entry.classes:
        _check_spelling(names)
    return names.to_numpy(str)


def _check_spelling(names: "pd.Series[str]") -> None:
    first: dict[str, str] = {}
    for name in names.unique():
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (other := first.setdefault(plain, name)) != name:
            raise UserError(
                f"column '{names.name}' has the classes {other!a} and {name!a}. Spell them alike, "
                f"or set classes: {names.nunique()} if they really differ."
            )


def numbers_in(table: pd.DataFrame, name: str) -> Array:
    numbers = _as_numbers(table, table[name])
    _check_filled(table[name], numbers.notna(), "a number")
    return numbers.to_numpy(np.float64)


def _as_numbers(table: pd.DataFrame, column: "pd.Series[str]") -> "pd.Series[float]":
    if table.attrs.get("decimal_comma"):
        column = column.str.replace(",", ".")
    is_time = column.dtype.kind in "mM"
    return pd.to_numeric(column.astype(str) if is_time else column, errors="coerce")


def _check_filled(column: "pd.Series[str]", is_fine: "pd.Series[bool]", what: str) -> None:
    if not is_fine.all():
        row = int(np.argmin(is_fine.to_numpy()))
        raise UserError(
            f"column '{column.name}' has {str(column.iloc[row])[:40]!r} in row {row + 1} of its "
            f"values, which is not {what}. Correct it, or list the columns to use as `inputs`."
        )


def arrays_of_table(path: Path, entry: Dataset, left_out: list[str]) -> dict[str, Array]:
    table = read_table(path, entry)
    if not entry.target:
        raise UserError(f"set `target` to the column to predict: {', '.join(table.columns)}.")
    others = [name for name in table.columns if name != entry.target]
    names = entry.inputs or [name for name in others if name]  # pandas saves its index unnamed
    if not names or entry.target in names:
        raise UserError(f"it needs columns of inputs besides '{entry.target}'.")
    left_out += [f"column {name or 'with no name'}" for name in others if name not in names]
    inputs = np.stack([numbers_in(table, name) for name in names], axis=1)
    return {"x_train": inputs, "y_train": targets_in(table, entry)}
