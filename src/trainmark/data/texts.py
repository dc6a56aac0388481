"""Text as rows of token ids: a file cut into equal rows, or a table's samples padded to them."""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from jinja2 import TemplateError

from trainmark.data.conversations import Messages, Sample, plain_text, samples_in
from trainmark.data.limits import check_size
from trainmark.data.listing import is_table
from trainmark.data.store import Array
from trainmark.data.tables import Frame, read_frame, read_text, targets_in
from trainmark.sections import Dataset
from trainmark.spec.errors import UserError, cannot_fetch, counted
from trainmark.spec.run import Tokens

SEQUENCE_LENGTH = 128
_CHARACTERS_AT_ONCE, _ROWS_AT_ONCE = 2**20, 4096
_JSON_LINES = re.compile(r'\s*\{(?=\s*").*"(messages|prompt|completion|text)"\s*:', re.I)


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
