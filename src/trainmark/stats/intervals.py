"""Estimates from a few processes: geometric means and ratios, with t-intervals on logarithms."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

CONFIDENCE = 0.95
# Two runs far apart give an interval that no float holds. A factor of e**100 says the same.
_WIDEST_LOG = 100.0
MOST_REPEATS = 1000


@dataclass(frozen=True)
class Estimate:
    """A value from `n` runs or rounds. One alone gives no interval."""

    value: float
    low: float | None = None
    high: float | None = None
    n: int = 1

    @property
    def margin(self) -> float | None:
        """How far the interval reaches above the value, as a share of it."""
        return None if self.high is None else self.high / self.value - 1

    def excludes(self, value: float) -> bool:
        """False without an interval: one run rules nothing out."""
        if self.low is None or self.high is None:
            return False
        return not self.low <= value <= self.high

    def times(self, factor: float) -> "Estimate":
        if self.low is None or self.high is None:
            return Estimate(self.value * factor, n=self.n)
        return Estimate(self.value * factor, self.low * factor, self.high * factor, self.n)


def geometric_mean(values: Sequence[float], confidence: float = CONFIDENCE) -> Estimate:
    """Of at least one positive value."""
    if len(values) == 1:
        return Estimate(values[0])
    mean, squared_error = _log_mean(values)
    return _interval(mean, squared_error, len(values) - 1, len(values), confidence)


def paired_ratio(pairs: Sequence[tuple[float, float]], confidence: float = CONFIDENCE) -> Estimate:
    """First over second. Whatever slowed both halves of a pair cancels."""
    return geometric_mean([top / bottom for top, bottom in pairs], confidence)


def unpaired_ratio(
    tops: Sequence[float], bottoms: Sequence[float], confidence: float = CONFIDENCE
) -> Estimate:
    """The ratio of two geometric means from independent runs, with Welch's interval."""
    n = min(len(tops), len(bottoms))
    if n == 1:
        return Estimate(geometric_mean(tops).value / geometric_mean(bottoms).value)
    (top, top_error), (bottom, bottom_error) = _log_mean(tops), _log_mean(bottoms)
    squared_error = top_error + bottom_error
    share = top_error / squared_error if squared_error else 0.5
    freedom = 1 / (share**2 / (len(tops) - 1) + (1 - share) ** 2 / (len(bottoms) - 1))
    return _interval(top - bottom, squared_error, freedom, n, confidence)


def mean_and_range(values: Sequence[float]) -> Estimate:
    """For losses and accuracies, which may be zero: the bounds are the least and the greatest."""
    if len(values) == 1:
        return Estimate(values[0])
    low, high = min(values), max(values)
    mean = sum(value / len(values) for value in values)
    return Estimate(min(max(mean, low), high), low, high, len(values))


def repeats_needed(estimate: Estimate, margin: float = 0.05) -> int | None:
    """How many runs as noisy as these give a 95% interval within `margin`, up to MOST_REPEATS."""
    if estimate.margin is None:
        return None
    deviation = math.log1p(estimate.margin) / _half_width(estimate.n)
    return bisect_left(
        range(MOST_REPEATS),
        True,
        lo=2,
        key=lambda n: deviation * _half_width(n) <= math.log1p(margin),
    )


def _half_width(n: int) -> float:
    """Of the interval from n values, in standard deviations."""
    return t_quantile(n - 1, CONFIDENCE) / math.sqrt(n)


def _log_mean(values: Sequence[float]) -> tuple[float, float]:
    """The mean logarithm, and the square of its standard error."""
    logs = [math.log(value) for value in values]
    mean = math.fsum(logs) / len(logs)
    return mean, math.fsum((log - mean) ** 2 for log in logs) / (len(logs) - 1) / len(logs)


def _interval(
    mean: float, squared_error: float, freedom: float, n: int, confidence: float
) -> Estimate:
    half = min(t_quantile(freedom, confidence) * math.sqrt(squared_error), _WIDEST_LOG)
    return Estimate(math.exp(mean), math.exp(mean - half), math.exp(mean + half), n)


@lru_cache(maxsize=4096)
def t_quantile(freedom: float, confidence: float) -> float:
    """Two-sided. SciPy is slow to import, and planning a fixed grid does not need it."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, (1 + confidence) / 2))
