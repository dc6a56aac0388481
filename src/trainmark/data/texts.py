"""Text as rows of token ids: a file cut into equal rows, or a table's column padded to them."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainmark.data.limits import check_size
from trainmark.data.listing import is_table
from trainmark.data.store import Array
from trainmark.sections import Dataset
from trainmark.spec.errors import UserError, cannot_fetch, counted
from trainmark.spec.run import Tokens
from trainmark.text import decode_text

SEQUENCE_LENGTH = 128
_CHARACTERS_AT_ONCE, _ROWS_AT_ONCE = 2**20, 4096


@dataclass(frozen=True)
class Tokenizer:
    tokens: Tokens
    # With a length, each text gets the model's own marks and is cut to it.
    encode: Callable[[list[str], int | None], list[list[int]]]


@dataclass(frozen=True)
class Tokenized:
    inputs: dict[str, Array]
    targets: Array | None
    tokens: Tokens


def tokenize(path: Path, entry: Dataset, left_out: list[str]) -> Tokenized:
    if not path.is_file():
        raise UserError("text comes from one file. Set path to a text, CSV or Parquet file.")
    if not entry.tokenizer:
        raise UserError("text needs a `tokenizer`: a hub name, a folder, or `bytes`.")
    length = entry.sequence_length or SEQUENCE_LENGTH
    if is_table(path):
        return _of_a_column(path, entry, length, left_out)
    if entry.text or entry.target:
        raise UserError("text and target name columns, which only CSV and Parquet files have.")
    check_size(path.name, 4 * path.stat().st_size)
    tokenizer = _tokenizer(entry.tokenizer)
    # Editors differ in whether they end the last line.
    lines = io.StringIO(decode_text(path.read_bytes()).strip(), newline=None)
    pieces = iter(lambda: "".join(lines.readlines(_CHARACTERS_AT_ONCE)), "")
    encoded = [np.array(tokenizer.encode([piece], None)[0], np.int32) for piece in pieces]
    ids = np.concatenate([np.zeros(0, np.int32), *encoded])
    if len(ids) < length:
        raise UserError(f"it has {counted(len(ids), 'token')}, and sequence_length is {length}.")
    rows = ids[: len(ids) - len(ids) % length].reshape(-1, length)
    return Tokenized({"input_ids": rows}, None, tokenizer.tokens)


def _of_a_column(path: Path, entry: Dataset, length: int, left_out: list[str]) -> Tokenized:
    from trainmark.data.tables import read_table, targets_in

    table = read_table(path, entry)
    if not entry.text:
        raise UserError(f"set `text` to the column that holds it: {', '.join(table.columns)}.")
    texts = table[entry.text].fillna("").astype(str).str.strip().tolist()
    if "" in texts:
        raise UserError(
            f"column '{entry.text}' is empty in row {texts.index('') + 1} of its values."
        )
    check_size(path.name, 8 * len(texts) * length)
    tokenizer = _tokenizer(str(entry.tokenizer))
    ids = np.full((len(texts), length), tokenizer.tokens.pad, np.int32)
    mask, cut = np.zeros_like(ids), 0
    for start in range(0, len(texts), _ROWS_AT_ONCE):
        some = texts[start : start + _ROWS_AT_ONCE]
        cut += sum(len(longer) > length for longer in tokenizer.encode(some, length + 1))
        for row, encoded in enumerate(tokenizer.encode(some, length), start):
            ids[row, : len(encoded)], mask[row, : len(encoded)] = encoded, 1
    left_out += [f"the end of {counted(cut, 'text')} of over {length} tokens"] if cut else []
    targets = targets_in(table, entry) if entry.target else None
    return Tokenized({"input_ids": ids, "attention_mask": mask}, targets, tokenizer.tokens)


def _tokenizer(name: str) -> Tokenizer:
    if name == "bytes":
        return Tokenizer(
            Tokens(258, mask=257, pad=256),
            lambda texts, length: [list(text.encode()[:length]) for text in texts],
        )
    from transformers import AutoTokenizer

    try:
        made = AutoTokenizer.from_pretrained(Path(name).expanduser() if name[0] == "~" else name)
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
    return Tokenizer(Tokens(len(made), made.mask_token_id, special, pad), encode)
