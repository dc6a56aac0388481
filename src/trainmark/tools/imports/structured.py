"""A Keras `History.history` as JSON or as a pickle, and the forms that pandas gives it."""

from datetime import UTC, datetime
from typing import Any

import numpy as np
import pandas as pd

from trainmark.parsing.pickles import load_plain
from trainmark.parsing.table import plain
from trainmark.parsing.text import json_values
from trainmark.spec.errors import UserError
from trainmark.tools.imports.headers import is_needed, quantity_of
from trainmark.tools.imports.settings import Columns

_EXPECTED = "Save a mapping from names to lists with one value an epoch, as History.history is."


def read_pickle(content: bytes, chosen: Columns) -> pd.DataFrame:
    return _table("pickle", load_plain(content), chosen)


def read_json(text: str, chosen: Columns) -> pd.DataFrame:
    return _table("json", load_json(text), chosen)


def load_json(text: str) -> Any:
    """JSON Lines give a list."""
    values = [value for _, value in json_values(text)]
    return values[0] if len(values) == 1 else values


def _table(layout: str, stored: Any, chosen: Columns) -> pd.DataFrame:
    if isinstance(stored, dict) and isinstance(stored.get("history"), dict | list):
        stored = stored["history"]
    if isinstance(stored, list) and all(isinstance(row, dict) for row in stored):
        names = dict.fromkeys(name for row in stored for name in row)
        wanted = {name for name in names if is_needed(str(name), chosen)}
        stored = {
            name: [row.get(name) for row in stored] if name in wanted else [] for name in names
        }
    if not isinstance(stored, dict):
        raise UserError(f"it holds a {type(stored).__name__}. {_EXPECTED}")
    columns, others, dates, notes = {}, {}, {}, []
    for key, value in stored.items():
        name = str(key)
        if plain(name) in ("trainbegin", "trainend"):
            dates[plain(name)] = None if value is None else _date(name, value)
        elif quantity_of(name, chosen) and (values := _listed(value)):
            columns[name] = values
        else:
            others[name] = _listed(value) if is_needed(name, chosen) else None
    lengths = {len(values): name for name, values in columns.items()}
    if len(lengths) > 1:
        found = " and ".join(f"'{name}' has {length}" for length, name in lengths.items())
        raise UserError(
            f"its lists differ in length: {found} values, so their epochs cannot be told. "
            "Put null at the epochs where a value was not measured."
        )
    for name, listed in others.items():
        if listed and len(listed) in lengths:
            columns[name] = listed
        else:
            notes.append(name)
    table = pd.DataFrame(columns, dtype=object).rename(lambda row: f"entry {row + 1}")
    table.attrs.update(dates, layout=layout, notes=notes)
    return table


def _listed(value: Any) -> list[object] | None:
    if isinstance(value, np.ndarray) and value.ndim == 1:
        return [str(number) for number in np.asarray(value)]
    if isinstance(value, dict) and all(str(index).isdecimal() for index in value):
        return [value[index] for index in sorted(value, key=lambda i: (len(str(i)), str(i)))]
    return list(value) if isinstance(value, list | tuple) else None


def _date(name: str, value: object) -> str:
    try:
        moment = datetime.fromisoformat(str(value).strip())
    except ValueError as error:
        raise UserError(
            f"its {name} is not a date. Write it as 2019-01-31T14:00:00, or remove it."
        ) from error
    aware = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    return aware.isoformat(timespec="milliseconds")
