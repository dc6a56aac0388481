"""A split's arrays as the task needs them. A language model's labels come from its tokens."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainmark.spec.errors import UserError
from trainmark.spec.run import RunSpec, Tokens
from trainmark.worker.feed import Split

IGNORED = -100  # the label that PyTorch's and transformers' losses skip
MASKED_SHARE = 0.15
MASK = "attention_mask"
_A_MASK = re.compile(r"(\w+_)?(attention|attn|input|pad|padding)_masks?|masks?")
_ROWS_AT_ONCE = 4096
_NEARLY_NONE = 1e-9  # the labels of a sample that has none, so that no share of them is 0 / 0


@dataclass(frozen=True)
class Padding:
    array: int  # which of the inputs is the mask
    marked_by: int = 0  # the mask's value for padding
    token: int | None = None  # that the padded places hold


@dataclass(frozen=True)
class Samples:
    split: Split
    labels: np.ndarray | None = None  # how many each sample has, where that differs among them
    tokens: np.ndarray | None = None  # of each sample, without padding
    padding: Padding | None = None
    widths: np.ndarray | None = None  # of each sample's inputs and labels, in chat data

    @property
    def lacks_labels(self) -> bool:
        """In some sample, as a text of one token does."""
        return self.labels is not None and bool(self.labels.min() < 1)


def tokens_of(spec: RunSpec, folder: Path) -> Tokens | None:
    """Ids that came without a tokenizer get the next free one as their mask."""
    data, task = spec.data, spec.network.task
    if data.tokens or (task == "classification" and spec.network.library != "transformers"):
        return data.tokens
    splits = [np.load(folder / f"x_{name}.npy", mmap_mode="r") for name in ("train", "test")]
    if splits[0].ndim != 2 or splits[0].dtype.kind == "f":
        if task == "classification":
            return None
        raise UserError(f"{task} needs text or token ids, and '{data.name}' holds fractions.")
    kinds = 1 + max(int(ids.max(initial=0)) for ids in splits)
    is_masked = np.load(folder / "y_train.npy", mmap_mode="r").shape == splits[0].shape
    return Tokens(kinds + 1, mask=kinds) if task == "masked-lm" and not is_masked else Tokens(kinds)


def open_samples(spec: RunSpec, folder: Path, name: str, tokens: Tokens | None) -> Samples:
    data, task = spec.data, spec.network.task
    count = data.train_samples if name == "train" else data.test_samples
    split = Split.open(folder, name, count, len(data.inputs))
    padding = _padding(Split.open(folder, "train", _ROWS_AT_ONCE, len(data.inputs)), data.inputs)
    if data.layout:
        return _with_own_labels(split, task == "seq2seq", padding)
    if not (tokens or padding):
        return Samples(split)
    if tokens and split.x.dtype == np.uint8:  # which would be taken for pixels
        split = replace(split, x=split.x.astype(np.int32))
    real = np.broadcast_to(True, split.x.shape[:2])
    if padding:
        real = split.more[padding.array - 1] != padding.marked_by
    lengths = real.sum(axis=1)
    if task == "classification" or not tokens:
        return Samples(split, tokens=lengths, padding=padding)
    ids, has_targets = split.x, split.y.shape == split.x.shape
    if task == "causal-lm" and not (padding or has_targets):
        return Samples(Split(ids, ids, split.more), tokens=lengths)
    if has_targets:
        labels = _unshifted(split, real, data.name) if task == "causal-lm" else split.y
    elif task == "causal-lm":
        labels = ids
    else:
        ids, real = _masked(ids, real, tokens, [spec.run_seed, name == "train"])
        labels = split.x
    labels = np.where(real & (labels >= 0), labels, IGNORED).astype(np.int32)
    counts = (labels[:, int(task == "causal-lm") :] != IGNORED).sum(axis=1)
    return Samples(Split(ids, labels, split.more), counts.clip(_NEARLY_NONE), lengths, padding)


def _with_own_labels(split: Split, has_decoder: bool, padding: Padding | None) -> Samples:
    """Chat data comes with its labels, so it stays on disk. A decoder's tokens count too."""
    counts, lengths = np.zeros(len(split.x)), np.zeros(len(split.x), int)
    for start in range(0, len(split.x), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        counts[rows] = (split.y[rows, int(not has_decoder) :] != IGNORED).sum(axis=1)
        lengths[rows] = split.more[0][rows].sum(axis=1)
        split.release()
    widths = np.column_stack([lengths, counts if has_decoder else lengths]).astype(int)
    tokens = widths.sum(axis=1) if has_decoder else lengths
    return Samples(split, counts.clip(_NEARLY_NONE), tokens, padding, widths)


def _padding(split: Split, names: tuple[str, ...]) -> Padding | None:
    """Under another name than MASK, the padding is the side on which all values are the same."""
    for array, (name, mask) in enumerate(zip(names[1:], split.more, strict=True), start=1):
        if not (_A_MASK.fullmatch(name) and mask.shape == split.x.shape[:2]):
            continue
        if not np.isin(mask, (0, 1)).all():
            continue
        values = {mark: np.unique(split.x[mask == mark]) for mark in (0, 1)}
        marks = [0] if name == MASK else [mark for mark in (0, 1) if len(values[mark]) <= 1]
        if marks:
            are_ids = split.x.ndim == 2 and split.x.dtype.kind != "f"
            filling: Any = values[marks[0]] if are_ids else []
            return Padding(array, marks[0], int(filling[0]) if len(filling) else None)
    return None


def _unshifted(split: Split, real: np.ndarray, name: str) -> np.ndarray:
    """The dataset's own labels, each at the place of its token. Some are stored one ahead."""
    behind = np.pad(split.y[:, :-1], ((0, 0), (1, 0)), constant_values=IGNORED)
    for labels in (split.y, behind):
        if ((labels == split.x) | (labels < 0) | ~real).all():
            return labels
    raise UserError(
        f"The targets of '{name}' are neither its tokens nor the next ones, as causal-lm needs. "
        "Remove the dataset's `target`."
    )


def _masked(
    ids: np.ndarray, real: np.ndarray, tokens: Tokens, seed: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """BERT's recipe, drawn once: 80% of the chosen are masked, 10% random and 10% kept."""
    if tokens.mask is None:
        raise UserError("masked-lm needs a tokenizer that has a mask token, as BERT's does.")
    random = np.random.RandomState(seed)
    masked, chosen = np.array(ids, np.int32), np.zeros(ids.shape, bool)
    for start in range(0, len(ids), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        part = masked[rows]
        draws = random.random_sample(part.shape) + (~real[rows] | np.isin(part, tokens.special))
        chosen[rows] = (draws < MASKED_SHARE) | (draws == draws.min(axis=1, keepdims=True))
        fate = np.where(chosen[rows], random.random_sample(part.shape), 1.0)
        part[fate < 0.9] = random.randint(tokens.vocabulary, size=np.count_nonzero(fate < 0.9))
        part[fate < 0.8] = tokens.mask
    return masked, chosen
