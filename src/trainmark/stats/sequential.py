"""Intervals that stay valid when one looks at the rounds so far and then decides to stop.

The looks are planned, and each spends a share of the 5% error. The chance that any of a
comparison's intervals misses the truth is then at most 5%, whichever of them it stops at.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from trainmark.stats.intervals import ERROR, Estimate, LogMean, log_mean, t_quantile

Verdict = Literal["faster", "slower", "same", "not settled"]

# By the number of rounds. Most goes to where 1% of noise comes to resolve 2%.
SHARES = {3: 0.08, 5: 0.12, 8: 0.2, 11: 0.26, 15: 0.18, 22: 0.07, 33: 0.04, 50: 0.02}
SHARES |= {75: 0.01, 110: 0.01, 165: 0.005, 250: 0.005}
FIRST_LOOK, LAST_LOOK = min(SHARES), max(SHARES)


def confidence_at(rounds: int, error: float = ERROR) -> float:
    """Rounds that a budget ended between two looks take the share of the look that they missed."""
    look = next((look for look in SHARES if look >= rounds), LAST_LOOK)
    return 1 - error * SHARES[look]


def interval(logs: LogMean, error: float = ERROR) -> Estimate:
    """There is none before the first look. `error` is that of all looks together."""
    if logs.n < FIRST_LOOK:
        return Estimate(math.exp(logs.mean), n=logs.n)
    return replace(logs.interval(1 - confidence_at(logs.n, error)), error=error)


def estimate(values: Sequence[float], error: float = ERROR) -> Estimate:
    """The geometric mean of a value or a ratio, one a round."""
    return interval(log_mean(values), error)


def verdict(ratio: Estimate, resolution: float) -> Verdict:
    """A difference that is surely smaller than the resolution is none, even if it is sure."""
    if ratio.low is None or ratio.high is None:
        return "not settled"
    if 1 / (1 + resolution) <= ratio.low and ratio.high <= 1 + resolution:
        return "same"
    if not ratio.excludes(1):
        return "not settled"
    return "faster" if ratio.value > 1 else "slower"


def more_rounds(rounds: int, is_settled: bool) -> int:
    """Those up to the next look. To stop between two looks would be to take one more."""
    if is_settled and rounds in SHARES:
        return 0
    return next((look - rounds for look in SHARES if look > rounds), 0)


def more_rounds_for(ratio: Estimate, resolution: float) -> int:
    return more_rounds(ratio.n, verdict(ratio, resolution) != "not settled")


def rounds_to_settle(ratio: Estimate, resolution: float) -> int | None:
    """The first look that would settle it, if the ratio and its noise stay as they are."""
    if ratio.margin is None:
        return None

    def half_width(rounds: int) -> float:
        return t_quantile(rounds - 1, confidence_at(rounds, ratio.error)) / math.sqrt(rounds)

    deviation = ratio.deviation or math.log1p(ratio.margin) / half_width(ratio.n)
    distance = abs(math.log(ratio.value))
    room = max(distance, math.log1p(resolution) - distance)
    later = (look for look in SHARES if look > ratio.n)
    return next((look for look in later if deviation * half_width(look) <= room), None)
