"""The parts of a fingerprint that are the same under every framework."""

import hashlib
from collections.abc import Iterable
from functools import cache

import numpy as np

from trainmark.records.record import Fingerprint, Nudged
from trainmark.spec.run import RunSpec

BUCKETS = 64
_SIGNS_LENGTH = BUCKETS * 4099
MOST_LOSS_SCALE_HALVINGS = 20
NUDGES = 8  # rounding flips a ReLU only now and then, and fewer trials often miss that
# For float32 it is several roundings, as long sums in another order differ by that.
_ROUNDING = {"float32": 2**-21, "tf32": 2**-11, "mixed_float16": 2**-11, "mixed_bfloat16": 2**-8}
_ROUNDING["bfloat16"] = 2**-7  # its weights are rounded again, which would undo less


def nudge_seeds(precision: str) -> list[int | None]:
    """None stands for the plain step."""
    return [None, *range(NUDGES if precision.endswith("bfloat16") else 0)]


def nudged(value: np.ndarray, precision: str, random: np.random.Generator) -> np.ndarray:
    """Each weight moved by about what rounding it to this precision does."""
    factors = 1 + _ROUNDING[precision] * (2 * random.random(value.shape, np.float32) - 1)
    return np.asarray(value * factors, value.dtype)


def step_of(loss: float, gradients: Iterable[np.ndarray]) -> Nudged:
    """It holds one gradient at a time."""
    norms = []

    def measured(gradient: np.ndarray) -> np.ndarray:
        norms.append(_rounded(float(np.linalg.norm(gradient))))
        return gradient

    return Nudged(loss, sketch(map(measured, gradients)), norms)


def fingerprint_of(
    spec: RunSpec, indices: np.ndarray, weights: list[float], steps: list[Nudged]
) -> Fingerprint | None:
    """`steps` has one for each of `nudge_seeds`."""
    if not all(np.isfinite([each.loss, *each.gradient_norms]).all() for each in steps):
        return None
    plain, *others = steps
    batch = hashlib.sha256(spec.data.digest.encode() + indices.tobytes()).hexdigest()[:16]
    return Fingerprint(batch, weights, plain.loss, plain.gradient, plain.gradient_norms, others)


def audit_batch(batch: int, replicas: int, normalizes: bool) -> np.ndarray:
    """The first samples. Under batch norm they repeat, so that each replica's statistics are
    those of the whole batch; the period depends on the batch alone wherever that can be had."""
    copies = 1
    if normalizes:
        copies = next(n for n in (8, 4, 2, 1) if n == 1 or (batch % n == 0 and batch // n >= 4))
        if copies % replicas:
            copies = replicas
    return np.arange(batch, dtype=np.int64) % (batch // copies)


def sketch(arrays: Iterable[np.ndarray]) -> list[float]:
    """A count sketch: each value goes into one bucket, with a fixed random sign."""
    buckets = np.zeros(BUCKETS)
    for number, array in enumerate(arrays):
        flat = np.ravel(array)
        for part, start in enumerate(range(0, len(flat), _SIGNS_LENGTH)):
            values = flat[start : start + _SIGNS_LENGTH]
            offset = (7919 * number + 104729 * part) % _SIGNS_LENGTH
            signed = values * _signs()[offset : offset + len(values)]
            signed = np.pad(signed, (0, -len(signed) % BUCKETS))
            buckets += np.roll(signed.reshape(-1, BUCKETS).sum(axis=0, dtype=np.float64), number)
    return [_rounded(value) for value in buckets]


@cache
def _signs() -> np.ndarray:
    return np.random.RandomState(0).choice(np.array([-1, 1], np.float32), 2 * _SIGNS_LENGTH)


def _rounded(value: float) -> float:
    return float(f"{value:.7g}")
