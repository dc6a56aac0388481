"""Estimates from a few processes: geometric means and ratios, with t-intervals on logarithms."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

CONFIDENCE, ERROR = 0.95, 0.05
# Two runs far apart give an interval that no float holds. A factor of e**100 says the same.
_WIDEST_LOG = 100.0
MOST_REPEATS = 1000
# An interval that runs from half of its value to double says nothing that one could act on.
_WIDEST_FACTOR = 4.0
# A pooled variance is never below a pair's own, which makes it about this much too large.
_POOLING_COSTS = 1.05
# The rest of the error is kept back for a noisy cell that looks as quiet as the others.
_POOLED_SHARE = 0.4


@dataclass(frozen=True)
class Estimate:
    """A value from `n` runs or rounds. One alone gives no interval."""

    value: float
    low: float | None = None
    high: float | None = None
    n: int = 1
    # What a comparison's interval was made from, to estimate what more runs would give.
    deviation: float | None = field(default=None, compare=False)  # of one round's logarithm
    error: float = field(default=ERROR, compare=False)

    @property
    def margin(self) -> float | None:
        """How far the interval reaches above the value, as a share of it."""
        return None if self.high is None else self.high / self.value - 1

    @property
    def is_too_wide(self) -> bool:
        """For a time, a rate or a ratio."""
        return bool(self.low and self.high and self.high > _WIDEST_FACTOR * self.low > 0)

    @property
    def tells_nothing(self) -> bool:
        """For a ratio: not even which side is larger."""
        return self.is_too_wide and not self.excludes(1)

    def excludes(self, value: float) -> bool:
        """False without an interval: one run rules nothing out."""
        if self.low is None or self.high is None:
            return False
        return not self.low <= value <= self.high

    def times(self, factor: float) -> "Estimate":
        if self.low is None or self.high is None:
            return Estimate(self.value * factor, n=self.n)
        return replace(
            self, value=self.value * factor, low=self.low * factor, high=self.high * factor
        )


class Variance(NamedTuple):
    value: float
    freedom: float


@dataclass(frozen=True)
class LogMean:
    """The mean of `n` logarithms, and how one of them varies. It gives any interval."""

    mean: float
    variance: Variance
    n: int
    pooled: Variance | None = None  # with what other cells show of the noise

    def interval(self, error: float = ERROR) -> Estimate:
        if self.n == 1:
            return Estimate(math.exp(self.mean))
        variance, quantile = self.variance.value, t_quantile(self.variance.freedom, 1 - error)
        if self.pooled:
            pooled_quantile = t_quantile(self.pooled.freedom, 1 - error * _POOLED_SHARE)
            if pooled_quantile * _POOLING_COSTS < quantile:
                variance, quantile = self.pooled.value, pooled_quantile
        half = min(quantile * math.sqrt(variance / self.n), _WIDEST_LOG)
        value, low, high = (math.exp(self.mean + by) for by in (0, -half, half))
        return Estimate(value, low, high, self.n, math.sqrt(variance), error)


def log_mean(values: Sequence[float]) -> LogMean:
    """Of at least one positive value."""
    logs, n = [math.log(value) for value in values], len(values)
    mean = math.fsum(logs) / n
    squares = math.fsum((log - mean) ** 2 for log in logs)
    return LogMean(mean, Variance(squares / max(n - 1, 1), n - 1), n)


def log_difference(top: LogMean, bottom: LogMean) -> LogMean:
    """Of independent runs, by Welch's method."""
    n = min(top.n, bottom.n)

    def welch(one: Variance, other: Variance) -> Variance:
        squared_error = one.value / top.n + other.value / bottom.n
        share = one.value / top.n / squared_error if squared_error else 0.5
        freedom = 1 / (share**2 / one.freedom + (1 - share) ** 2 / other.freedom)
        return Variance(n * squared_error, freedom)

    own = welch(top.variance, bottom.variance) if n > 1 else Variance(0, 0)
    pooled = welch(top.pooled, bottom.pooled) if top.pooled and bottom.pooled else None
    return LogMean(top.mean - bottom.mean, own, n, pooled)


def geometric_mean(values: Sequence[float], confidence: float = CONFIDENCE) -> Estimate:
    """Of at least one positive value."""
    if len(values) == 1:
        return Estimate(values[0])
    return log_mean(values).interval(1 - confidence)


def paired_ratio(pairs: Sequence[tuple[float, float]], confidence: float = CONFIDENCE) -> Estimate:
    """First over second. Whatever slowed both halves of a pair cancels."""
    return geometric_mean([top / bottom for top, bottom in pairs], confidence)


def unpaired_ratio(
    tops: Sequence[float], bottoms: Sequence[float], confidence: float = CONFIDENCE
) -> Estimate:
    """The ratio of two geometric means from independent runs, with Welch's interval."""
    return log_difference(log_mean(tops), log_mean(bottoms)).interval(1 - confidence)


def mean_and_range(values: Sequence[float]) -> Estimate:
    """For losses and accuracies, which may be zero: the bounds are the least and the greatest."""
    if len(values) == 1:
        return Estimate(values[0])
    low, high = min(values), max(values)
    mean = sum(value / len(values) for value in values)
    return Estimate(min(max(mean, low), high), low, high, len(values))


def repeats_needed(estimate: Estimate, margin: float = 0.05) -> int | None:
    """How many runs as noisy as these give an interval within `margin`, up to MOST_REPEATS."""
    if estimate.margin is None:
        return None

    def half_width(n: int) -> float:
        return t_quantile(n - 1, 1 - estimate.error) / math.sqrt(n)

    deviation = estimate.deviation or math.log1p(estimate.margin) / half_width(estimate.n)
    return bisect_left(
        range(MOST_REPEATS),
        True,
        lo=2,
        key=lambda n: deviation * half_width(n) <= math.log1p(margin),
    )


@lru_cache(maxsize=4096)
def t_quantile(freedom: float, confidence: float) -> float:
    """Two-sided. SciPy is slow to import, and planning a fixed grid does not need it."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, (1 + confidence) / 2))
