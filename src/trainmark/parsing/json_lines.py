"""JSON as one value, or as one value after another."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from trainmark.spec.errors import UserError

_SPACE = re.compile(r"\s*")


def json_values(text: str) -> Iterator[tuple[int, Any]]:
    """Each value, with the line on which it begins."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_duplicates)
    text = text if "\n" in text else text.replace("\r", "\n")
    line, before, end = 1, 0, 0
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        line, before = line + text.count("\n", before, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            begun = f", in the value that begins on line {line}" if error.lineno > line else ""
            raise UserError(
                f"{place} is not valid JSON ({error.msg.removesuffix(' at')}){begun}. Correct it."
            ) from error
        except (RecursionError, ValueError) as error:
            raise UserError(
                f"line {line} is nested too deeply, or has an endless number."
            ) from error
        except UserError as error:
            raise UserError(f"the value that begins on line {line} {error}") from error
        yield line, value


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise UserError(f"has the key '{key}' twice. Keep one of them.")
    return found
