"""Text as rows of token ids: a file cut into equal rows, or samples padded or packed into them."""

import io
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainmark.data.chats import Sample, samples_in
from trainmark.data.documents import IGNORED, Documents, Layout, Rows
from trainmark.data.limits import check_size
from trainmark.data.listing import is_table
from trainmark.data.store import Array
from trainmark.data.tables import read_frame, read_frames, read_text, targets_in
from trainmark.data.tokenizers import Tokenizer, load_tokenizer
from trainmark.sections import SEQUENCE_LENGTH, Dataset
from trainmark.spec.errors import UserError, counted
from trainmark.spec.run import Tokens

_CHARACTERS_AT_ONCE = 2**20
_JSON_LINES = re.compile(r'\s*\{(?=\s*").*"(messages|prompt|completion|text)"\s*:', re.I)
_CUT, _ALL_PROMPT = "cut", "all prompt"


@dataclass(frozen=True)
class Tokenized:
    inputs: dict[str, Any]  # arrays, or rows that stand for them
    targets: Any
    tokens: Tokens


def tokenize(path: Path, entry: Dataset, scratch: Path, left_out: list[str]) -> Tokenized:
    if not path.is_file():
        raise UserError(
            "text comes from one file. Set path to a text, CSV, JSON Lines or Parquet file."
        )
    if not entry.tokenizer:
        raise UserError("text needs a `tokenizer`: a hub name, a folder, or `bytes`.")
    length = entry.sequence_length or SEQUENCE_LENGTH
    if is_table(path) or entry.text or entry.target:
        return _of_rows(path, entry, length, scratch, left_out)
    check_size(path.name, 4 * path.stat().st_size)
    text = read_text(path, entry)
    if _JSON_LINES.match(text):
        return _of_rows(path, entry, length, scratch, left_out)
    if entry.target_length:
        raise UserError("seq2seq needs a prompt and a completion in each line, and this is a text.")
    tokenizer = load_tokenizer(entry.tokenizer)
    # Editors differ in whether they end the last line.
    lines = io.StringIO(text.strip(), newline=None)
    pieces = iter(lambda: "".join(lines.readlines(_CHARACTERS_AT_ONCE)), "")
    encoded = [np.array(tokenizer.encode(piece), np.int32) for piece in pieces]
    ids = np.concatenate([np.zeros(0, np.int32), *encoded])
    if len(ids) < length:
        raise UserError(f"it has {counted(len(ids), 'token')}, and sequence_length is {length}.")
    rows = ids[: len(ids) - len(ids) % length].reshape(-1, length)
    return Tokenized({"input_ids": rows}, None, tokenizer.tokens)


def _of_rows(
    path: Path, entry: Dataset, length: int, scratch: Path, left_out: list[str]
) -> Tokenized:
    # A class is numbered by its place among all the classes, so those are read together.
    frames = (
        [read_frame(path, entry, left_out)] if entry.target else read_frames(path, entry, left_out)
    )
    ids, labels = Documents(scratch / "ids"), Documents(scratch / "labels")
    tokenizer, targets, has_answers, fates = None, None, False, Counter[str]()
    for frame in frames:
        samples, encoded = samples_in(frame, left_out), []
        tokenizer = tokenizer or load_tokenizer(str(entry.tokenizer))
        for row, sample in enumerate(samples):
            try:
                *pair, is_cut = _encoded(sample, tokenizer, entry, length)
            except UserError as error:
                raise UserError(f"{frame.place(row)} {error}") from error
            has_answers |= _learns_answers(sample, entry)
            if is_cut and max(pair[1][1:], default=0) == IGNORED:
                fates[_ALL_PROMPT] += 1
                continue
            fates[_CUT] += is_cut
            encoded.append(pair)
        ids.extend([own for own, _ in encoded])
        labels.extend([own for _, own in encoded])
        targets = targets_in(frame) if entry.target else None
    if not (tokenizer and len(ids)):
        late = f"no answer begins within {length} tokens. Raise sequence_length."
        raise UserError(late if fates[_ALL_PROMPT] else "it has no samples.")
    left_out[:] = dict.fromkeys(left_out)
    if count := fates[_CUT]:
        limit = "sequence_length or target_length" if entry.target_length else f"{length} tokens"
        left_out.append(f"the end of {counted(count, 'text')} of over {limit}")
    if count := fates[_ALL_PROMPT]:
        left_out.append(f"{counted(count, 'sample')} with no answer in the first {length} tokens")
    tokens = tokenizer.tokens
    if entry.target_length or entry.packing or has_answers:
        kind: Any = "pairs" if entry.target_length else "packed" if entry.packing else "answers"
        tokens = replace(tokens, layout=kind)
    return _laid_out(ids, labels, targets, tokens, length)


def _learns_answers(sample: Sample, entry: Dataset) -> bool:
    return not (sample.is_plain_text or entry.target or entry.loss_on == "all")


def _encoded(
    sample: Sample, tokenizer: Tokenizer, entry: Dataset, length: int
) -> tuple[list[int], list[int], bool]:
    """Its tokens, its labels, and whether it was cut."""
    if entry.target_length:
        prompt, completion = sample.as_a_pair()
        ids, is_cut = tokenizer.marked(prompt, length)
        labels, is_target_cut = tokenizer.marked(completion, entry.target_length, is_target=True)
        is_cut |= is_target_cut
    elif _learns_answers(sample, entry):
        ids, labels = tokenizer.with_answers(sample)
        ids, labels, is_cut = ids[:length], labels[:length], len(ids) > length
    elif tokenizer.has_template and not isinstance(sample.content, str):
        whole = tokenizer.written(sample.content)
        ids, labels, is_cut = whole[:length], whole[:length], len(whole) > length
    else:
        ids, is_cut = tokenizer.marked(sample.text, length)
        labels = ids
    if not (ids and labels):
        raise UserError("has no tokens. Fill it or remove it.")
    # In a packed row, the end of one document must not be taught to predict the next.
    return ids, [IGNORED, *labels[1:]] if entry.packing else labels, is_cut


def _laid_out(
    ids: Documents, labels: Documents, targets: Array | None, tokens: Tokens, length: int
) -> Tokenized:
    layout, pad = Layout.one_to_a_row(len(ids)), tokens.pad or 0
    if tokens.layout == "packed":
        layout = Layout.packed(ids.lengths, length)
    elif tokens.layout:
        length = int(ids.lengths.max())
    inputs = {
        "input_ids": Rows(ids, layout, length, pad),
        "attention_mask": Rows(ids, layout, length, 0, lambda _: 1),
    }
    if tokens.layout == "packed":  # the padding is one more document
        counting = np.arange(length)
        inputs["position_ids"] = Rows(ids, layout, length, counting, lambda x: counting[: len(x)])
    if not tokens.layout:
        return Tokenized(inputs, targets, tokens)
    width = int(labels.lengths.max()) if tokens.layout == "pairs" else length
    return Tokenized(inputs, Rows(labels, layout, width, IGNORED), tokens)
