"""Initial weights that depend on the seed alone, not on the framework's random generator."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
from keras.src.initializers import random_initializers

_FIRST_DEFAULT_SEED = 2**30  # clear of the small seeds that people choose


class _NumpyDraws:
    """Stands in for the module through which Keras's initializers draw.

    Each draw follows from its initializer's own seed, since frameworks differ in how often they
    call one while building. RandomState's stream is frozen for good.
    """

    def __init__(self, run_seed: int) -> None:
        self._run_seed = run_seed
        self._default_seeds = itertools.count(_FIRST_DEFAULT_SEED)

    def __getattr__(self, name: str) -> Any:
        return getattr(keras.src.backend.random, name)

    def make_default_seed(self) -> int:
        return next(self._default_seeds)

    def _stream(self, options: dict[str, Any]) -> np.random.RandomState:
        seed = options.get("seed")
        own = seed % 2**32 if isinstance(seed, int) else self.make_default_seed()
        return np.random.RandomState([self._run_seed, own])

    def uniform(self, shape: Any, minval: float, maxval: float, **options: Any) -> Any:
        return _tensor(self._stream(options).uniform(minval, maxval, shape), options)

    def normal(self, shape: Any, mean: float = 0.0, stddev: float = 1.0, **options: Any) -> Any:
        return _tensor(self._stream(options).normal(mean, stddev, shape), options)

    def truncated_normal(self, shape: Any, mean: float, stddev: float, **options: Any) -> Any:
        stream = self._stream(options)
        values = np.asarray(stream.normal(0.0, 1.0, shape))
        while (outside := np.abs(values) > 2).any():
            values[outside] = stream.normal(0.0, 1.0, outside.sum())
        return _tensor(mean + stddev * values, options)


def _tensor(values: Any, options: dict[str, Any]) -> Any:
    return keras.ops.convert_to_tensor(np.float32(values), options.get("dtype") or "float32")


@contextmanager
def drawn_from_numpy(seed: int) -> Iterator[None]:
    """Should Keras stop drawing through this module, the audit's sketch of the weights shows it."""
    own = random_initializers.random
    random_initializers.random = _NumpyDraws(seed)
    try:
        yield
    finally:
        random_initializers.random = own
