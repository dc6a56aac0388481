"""Text as rows of token ids: a file cut into equal rows, or a table's samples padded to them."""

import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import TemplateError

from trainmark.data.limits import check_size
from trainmark.data.listing import is_table
from trainmark.data.store import Array
from trainmark.data.tables import (
    TEXT_COLUMNS,
    Frame,
    read_frame,
    read_text,
    targets_in,
    unused_columns,
)
from trainmark.parsing.table import place_of, places_of, plain
from trainmark.sections import Dataset
from trainmark.spec.errors import UserError, cannot_fetch, counted
from trainmark.spec.run import Tokens

SEQUENCE_LENGTH = 128
_CHARACTERS_AT_ONCE, _ROWS_AT_ONCE = 2**20, 4096
_JSON_LINES = re.compile(r'\s*\{(?=\s*").*"(messages|prompt|completion|text)"\s*:', re.I)
Messages = list[dict[str, Any]]
Sample = str | Messages


@dataclass(frozen=True)
class Tokenizer:
    tokens: Tokens
    # With a length, each text gets the model's own marks and is cut to it.
    encode: Callable[[list[str], int | None], list[list[int]]]
    render: Callable[[Messages], str] | None = None  # its chat template


@dataclass(frozen=True)
class Tokenized:
    inputs: dict[str, Array]
    targets: Array | None
    tokens: Tokens


def tokenize(path: Path, entry: Dataset, left_out: list[str]) -> Tokenized:
    if not path.is_file():
        raise UserError(
            "text comes from one file. Set path to a text, CSV, JSON Lines or Parquet file."
        )
    if not entry.tokenizer:
        raise UserError("text needs a `tokenizer`: a hub name, a folder, or `bytes`.")
    length = entry.sequence_length or SEQUENCE_LENGTH
    if is_table(path) or entry.text or entry.target:
        return _of_rows(path, entry, length, left_out)
    check_size(path.name, 4 * path.stat().st_size)
    text = read_text(path, entry)
    if _JSON_LINES.match(text):
        return _of_rows(path, entry, length, left_out)
    tokenizer = _tokenizer(entry.tokenizer)
    # Editors differ in whether they end the last line.
    lines = io.StringIO(text.strip(), newline=None)
    pieces = iter(lambda: "".join(lines.readlines(_CHARACTERS_AT_ONCE)), "")
    encoded = [np.array(tokenizer.encode([piece], None)[0], np.int32) for piece in pieces]
    ids = np.concatenate([np.zeros(0, np.int32), *encoded])
    if len(ids) < length:
        raise UserError(f"it has {counted(len(ids), 'token')}, and sequence_length is {length}.")
    rows = ids[: len(ids) - len(ids) % length].reshape(-1, length)
    return Tokenized({"input_ids": rows}, None, tokenizer.tokens)


def _of_rows(path: Path, entry: Dataset, length: int, left_out: list[str]) -> Tokenized:
    frame = read_frame(path, entry, left_out)
    samples = samples_in(frame, left_out)
    check_size(path.name, 8 * len(samples) * length)
    tokenizer = _tokenizer(str(entry.tokenizer))
    ids = np.full((len(samples), length), tokenizer.tokens.pad, np.int32)
    mask, cut = np.zeros_like(ids), 0
    for row, (encoded, is_cut) in enumerate(_encoded(frame, samples, tokenizer, length)):
        if not encoded:
            raise UserError(f"{frame.place(row)} has no tokens. Fill it or remove it.")
        ids[row, : len(encoded)], mask[row, : len(encoded)] = encoded, 1
        cut += is_cut
    left_out += [f"the end of {counted(cut, 'text')} of over {length} tokens"] if cut else []
    targets = targets_in(frame) if entry.target else None
    return Tokenized({"input_ids": ids, "attention_mask": mask}, targets, tokenizer.tokens)


def _encoded(
    frame: Frame, samples: list[Sample], tokenizer: Tokenizer, length: int
) -> Iterator[tuple[list[int], bool]]:
    """Each sample's tokens, and whether it was cut."""
    for start in range(0, len(samples), _ROWS_AT_ONCE):
        some = samples[start : start + _ROWS_AT_ONCE]
        texts = [each if isinstance(each, str) else plain_text(each) for each in some]
        both = zip(
            tokenizer.encode(texts, length), tokenizer.encode(texts, length + 1), strict=True
        )
        for row, (encoded, longer) in enumerate(both, start):
            if tokenizer.render is None or isinstance(sample := samples[row], str):
                yield encoded, len(longer) > length
                continue
            try:
                # A template writes the model's own marks, so they are not added again.
                [whole] = tokenizer.encode([tokenizer.render(sample)], None)
            except (TemplateError, TypeError, ValueError) as error:
                raise UserError(
                    f"{frame.place(row)} does not fit the tokenizer's chat template ({error})."
                ) from error
            yield whole[:length], len(whole) > length


def _tokenizer(name: str) -> Tokenizer:
    if name == "bytes":
        return Tokenizer(
            Tokens(258, mask=257, pad=256),
            lambda texts, length: [list(text.encode()[:length]) for text in texts],
        )
    from transformers import AutoTokenizer

    try:
        place = Path(name).expanduser() if name[0] == "~" else name
        made = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"tokenizer: {cannot_fetch(name, error)}") from error
    if len(made) <= len(made.all_special_ids):  # as transformers makes from a config alone
        raise UserError(f"tokenizer: '{name}' holds no vocabulary. Name one that does, or `bytes`.")
    made.truncation_side = "right"

    def encode(texts: list[str], length: int | None) -> list[list[int]]:
        settings = {"add_special_tokens": bool(length), "truncation": bool(length)}
        return list(made(texts, max_length=length, verbose=False, **settings)["input_ids"])

    pad = next(each for each in (made.pad_token_id, made.eos_token_id, 0) if each is not None)
    special = tuple(sorted(made.all_special_ids))
    render = partial(made.apply_chat_template, tokenize=False) if made.chat_template else None
    return Tokenizer(Tokens(len(made), made.mask_token_id, special, pad), encode, render)


def samples_in(frame: Frame, left_out: list[str]) -> list[Sample]:
    entry, headers = frame.entry, frame.headers
    if entry.text:
        places = {"text": place_of(entry.text, headers)}
    else:
        names = (name for name in TEXT_COLUMNS if places_of(name, headers))
        places = {name: place_of(name, headers) for name in names}
        if not places.keys() & {"messages", "completion", "text"}:
            raise UserError(
                "it has no `messages`, no `prompt` and `completion`, and no `text`. Rename its "
                f"columns, or set `text` to the column that holds it: {', '.join(headers)}."
            )
    samples, used = [], set[str]()
    for row, values in enumerate(frame.cells.iloc[:, [*places.values()]].itertuples(index=False)):
        given = {name: v for name, v in zip(places, values, strict=True) if not _is_empty(v)}
        try:
            parts = _parts(given, [headers[place] for place in places.values()])
            samples.append(_sample(parts))
        except UserError as error:
            raise UserError(f"{frame.place(row)} {error}") from error
        used |= parts.keys()
    target = [place_of(entry.target, headers)] if entry.target else []
    left_out += unused_columns(frame, {*target, *(places[name] for name in used)})
    return samples


def _is_empty(value: Any) -> bool:
    if isinstance(value, list | dict):
        return not len(value)
    return bool(pd.isna(value)) or not str(value).strip()


def _parts(given: dict[str, Any], headers: list[str]) -> dict[str, Any]:
    for names in (["messages"], ["prompt", "completion"], ["text"]):
        if given.keys() >= set(names):
            return {name: given[name] for name in names}
    if given:
        raise UserError(f"has only a {next(iter(given))}. It needs a prompt and a completion.")
    raise UserError(f"has nothing under {' or '.join(map(repr, headers))}. Fill it or remove it.")


def _sample(parts: dict[str, Any]) -> Sample:
    values = {name: _unpacked(name, value) for name, value in parts.items()}
    if "messages" not in values and not any(isinstance(v, list | dict) for v in values.values()):
        return _checked("".join(map(str, values.values())).strip())
    if not all(isinstance(value, list) for value in values.values()):
        raise UserError(f"has no list of messages under {' and '.join(values)}.")
    return [_message(message) for value in values.values() for message in value]


def _unpacked(name: str, value: Any) -> Any:
    """CSV holds a list as its JSON."""
    if isinstance(value, str) and (name == "messages" or value.startswith('[{"role"')):
        try:
            return json.loads(value)
        except (ValueError, RecursionError) as error:
            raise UserError("has messages that are not JSON. Save them as JSON Lines.") from error
    return value


def _message(message: Any) -> dict[str, Any]:
    pairs = message.items() if isinstance(message, dict) else ()
    found = {
        plain(key) if plain(key) in ("role", "content") else key: value
        for key, value in pairs
        if value is not None
    }
    content = found.get("content", "" if "tool_calls" in found else None)
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise UserError("has a message with a part that is not text, such as an image.")
        content = "".join(map(str, texts))
    if not isinstance(found.get("role"), str) or not isinstance(content, str):
        raise UserError("has a message that lacks a `role` or a `content`. Both must be text.")
    return found | {"role": found["role"].strip().lower(), "content": _checked(content)}


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"has half of a character, {text[error.start]!a}. Remove it.") from error
    return text


def plain_text(messages: Messages) -> str:
    """For a tokenizer that has no chat template."""
    return "\n".join(filter(None, (message["content"].strip() for message in messages)))
