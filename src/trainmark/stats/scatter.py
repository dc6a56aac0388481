"""Centres and spreads that a few wild values cannot move. All work on logarithms of times."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median, median_low

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtri

Floats = NDArray[np.float64]

# Equal timings are rounded ones: no clock repeats to better than this.
LEAST_DEVIATION = 1e-4
_MAD_TO_DEVIATION = 1.4826
_FAR_DEVIATIONS = 3.5
_ERRATIC_CHANCE = 0.02  # that any well-behaved sample is taken for an erratic one
_CLIP_DEVIATIONS = 2.5


@dataclass(frozen=True)
class Scatter:
    deviation: float
    freedom: float  # as of a t distribution; at 0 the deviation is unknown


def robust_scatter(values: Sequence[float] | Floats) -> Scatter:
    """Of the values that are not far from the median. Up to half of them may be too high."""
    count = len(values)
    if count < 3:
        return Scatter(LEAST_DEVIATION, 0)
    listed = np.asarray(values)
    distances = np.abs(listed - median_low(listed.tolist()))
    # One distance is the median's own, and of four the next is only the least gap.
    rough = _MAD_TO_DEVIATION * np.sort(distances)[2 if count == 4 else (count - 1) // 2]
    # The median distance of a few values is often far too small, so they get more room.
    near = listed[distances <= max(rough, LEAST_DEVIATION) * (_FAR_DEVIATIONS + 20 / count)]
    return Scatter(max(float(near.std(ddof=1)), LEAST_DEVIATION), len(near) - 1)


def pooled_scatter(samples: Sequence[Sequence[float]]) -> tuple[Scatter, NDArray[np.bool_]]:
    """How repeats of one thing differ, and which samples scatter too much to be pooled."""
    freedom = np.array([len(sample) - 1 for sample in samples])
    squares = np.array([_sum_of_squares(sample) for sample in samples])
    repeated = freedom > 0
    if not repeated.any():
        return Scatter(LEAST_DEVIATION, 0), repeated
    kinds, kind = np.unique(np.maximum(freedom, 1), return_inverse=True)
    typical = np.median((squares / chdtri(kinds, 0.5)[kind])[repeated])
    # The median of a few variances is itself unsure, so it takes more to stand out from it.
    allowance = 1 + 20 / freedom.sum()
    chance = _ERRATIC_CHANCE / max(repeated.sum(), 20)
    most = max(typical, LEAST_DEVIATION**2) * allowance * chdtri(kinds, chance)[kind]
    erratic = squares > most
    pooled = int(freedom[~erratic].sum())
    deviation = float(np.sqrt(squares[~erratic].sum() / pooled))
    return Scatter(max(deviation, LEAST_DEVIATION), pooled), erratic


def clipped_mean(sample: Sequence[float], deviation: float) -> float:
    """Nearly the mean of well-behaved values, and nearly the median of others."""
    middle, reach = median(sample), _CLIP_DEVIATIONS * deviation
    return sum(min(max(value, middle - reach), middle + reach) for value in sample) / len(sample)


def _sum_of_squares(sample: Sequence[float]) -> float:
    mean = sum(sample) / len(sample)
    return sum((value - mean) ** 2 for value in sample)
