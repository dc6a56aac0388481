"""A split's arrays as the task needs them. A language model's labels come from its tokens."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainmark.spec.errors import UserError
from trainmark.spec.run import RunSpec, Tokens
from trainmark.worker.feed import Split

IGNORED = -100  # the label that PyTorch's and transformers' losses skip
MASKED_SHARE = 0.15
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Samples:
    split: Split
    labels: np.ndarray | None = None  # how many each sample has, where that differs among them
    tokens: np.ndarray | None = None  # of each sample, without padding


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
    return Tokens(kinds + 1, mask=kinds) if task == "masked-lm" else Tokens(kinds)


def open_samples(spec: RunSpec, folder: Path, name: str, tokens: Tokens | None) -> Samples:
    data, task = spec.data, spec.network.task
    count = data.train_samples if name == "train" else data.test_samples
    split = Split.open(folder, name, count, len(data.inputs))
    if tokens is None:
        return Samples(split)
    inputs = dict(zip(data.inputs, (split.x, *split.more), strict=False))
    mask = inputs.get("attention_mask")
    lengths = np.full(count, split.x.shape[1]) if mask is None else np.count_nonzero(mask, axis=1)
    if task == "classification":
        return Samples(split, tokens=lengths)
    if task == "causal-lm" and mask is None:
        return Samples(Split(split.x, split.x, split.more), tokens=lengths)
    real = np.ones(split.x.shape, bool) if mask is None else mask != 0
    if task == "causal-lm":
        ids, labelled = split.x, real
        labelled[:, 1] = True  # or a text of one token would have no loss
        counts = labelled[:, 1:].sum(axis=1)
    else:
        ids, labelled = _masked(split.x, real, tokens, [spec.run_seed, name == "train"])
        counts = labelled.sum(axis=1)
    labels = np.where(labelled, split.x, np.int32(IGNORED))
    return Samples(Split(ids, labels, split.more), counts, lengths)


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
