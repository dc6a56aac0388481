"""Seeded random data of a stated shape and type.

NumPy promises the raw output of PCG64 for good, but not that of its distributions. So values are
made from raw bits here, and the settings alone identify the data.
"""

import math
from collections.abc import Iterator

import numpy as np

from trainmark.data.store import PIECE_VALUES, Array, Pieces
from trainmark.sections import Synthetic


def synthetic_arrays(settings: Synthetic) -> dict[str, Pieces]:
    arrays = {}
    splits = {"train": settings.train_samples, "test": settings.test_samples}
    for number, (split, samples) in enumerate(splits.items()):
        shape = (samples, *settings.shape)
        inputs = _random_words([settings.seed, number, 0], math.prod(shape))
        labels = _random_words([settings.seed, number, 1], samples)
        arrays[f"x_{split}"] = Pieces(
            shape, settings.dtype, (_inputs(words, settings) for words in inputs)
        )
        arrays[f"y_{split}"] = Pieces(
            (samples,), "int32", (_below(words, settings.classes) for words in labels)
        )
    return arrays


def _random_words(seed: list[int], count: int) -> Iterator[Array]:
    bits = np.random.PCG64(seed)
    for start in range(0, count, PIECE_VALUES):
        size = min(PIECE_VALUES, count - start)
        yield bits.random_raw((size + 1) // 2).astype("<u8", copy=False).view("<u4")[:size]


def _below(words: Array, limit: int) -> Array:
    return (words.astype(np.uint64) * limit) >> 32


def _inputs(words: Array, settings: Synthetic) -> Array:
    if settings.dtype == "uint8":
        return words >> 24
    if settings.dtype == "int32":
        return _below(words, settings.vocabulary)
    uniform = (words >> 8).astype(np.float32) * np.float32(2**-24)
    # Never 0, so that a masking layer masks nothing.
    shifted: Array = np.minimum(uniform + np.float32(0.01), np.float32(1))
    return shifted
