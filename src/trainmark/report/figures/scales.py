"""The range and the ticks of a numeric axis."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from trainmark.stats.intervals import Estimate

_LOG_FROM_RATIO = 15
# An interval from two runs can span decades. Showing all of it would flatten the values.
_WHISKER_REACH = 2
_MARGIN = 0.06
# Of an accuracy. A tighter scale would make a few test samples look like a difference.
_LEAST_SPAN = 0.04
_PERCENT_FROM = 1.1


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    log: bool

    def at(self, share: float) -> float:
        """The value so far along the axis."""
        if self.log:
            return float(self.low * (self.high / self.low) ** share)
        return self.low + (self.high - self.low) * share

    def up_to_one(self) -> "Scale":
        """For a share. One that was stored as a percentage is left alone."""
        return replace(self, high=1.0) if self.low < 1 < self.high < _PERCENT_FROM else self

    def whisker(self, estimate: Estimate) -> tuple[float, float]:
        if estimate.low is None or estimate.high is None:
            return estimate.value, estimate.value
        return max(estimate.low, self.low), min(estimate.high, self.high)

    def cuts(self, estimate: Estimate) -> bool:
        return estimate.low is not None and self.whisker(estimate) != (estimate.low, estimate.high)

    def apply(self, panel: Axes, name: str, most_ticks: int = 6, spare: float = 0.0) -> None:
        """To the "x" or "y" axis, leaving a `spare` share of it free below the range."""
        if self.log:
            panel.set(**{f"{name}scale": "log"})
        axis = panel.xaxis if name == "x" else panel.yaxis
        ticks = self.ticks(most_ticks)
        axis.set_ticks(ticks, _tick_texts(ticks, self.log))
        axis.set_minor_locator(NullLocator())
        panel.set(**{f"{name}lim": (self.at(-spare / (1 - spare)), self.high)})
        panel.spines["bottom" if name == "x" else "left"].set_bounds(self.low, self.high)

    def ticks(self, most: int) -> list[float]:
        """The finest round ones that fit."""
        for candidates in self._ever_coarser_ticks(most):
            ticks = [float(tick) for tick in candidates if self.low <= tick <= self.high]
            if len(ticks) <= most:
                break
        return ticks[:: math.ceil(len(ticks) / most) or 1]

    def _ever_coarser_ticks(self, most: int) -> Iterator[Iterable[float]]:
        if not self.log or self.high / self.low < 3:
            for bins in range(most + 2, 1, -1):
                yield MaxNLocator(bins, steps=[1, 2, 5, 10]).tick_values(self.low, self.high)
            return
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        for steps in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
            yield [step * 10.0**power for power in powers for step in steps]


def needs_log(values: Iterable[float]) -> bool:
    ordered = sorted(values)
    return bool(ordered) and ordered[0] > 0 and ordered[-1] / ordered[0] > _LOG_FROM_RATIO


def scale_between(low: float, high: float, log: bool, from_zero: bool = False) -> Scale:
    if from_zero and not log:
        return Scale(0, high * (1 + _MARGIN) or 1, log)
    floor = 0.0 if low >= 0 else -math.inf
    if high - low <= 1e-3 * abs(high):
        low, high = (low / 1.2, high * 1.2) if log else (low - _step(low), high + _step(high))
    tight = Scale(low, high, log)
    return Scale(max(tight.at(-_MARGIN), floor), tight.at(1 + _MARGIN), log)


def scale_for(estimates: Sequence[Estimate], log: bool, from_zero: bool) -> Scale:
    values = [estimate.value for estimate in estimates]
    low = min(e.value if e.low is None else e.low for e in estimates)
    high = max(e.value if e.high is None else e.high for e in estimates)
    if log or from_zero:
        low, high = max(low, min(values) / _WHISKER_REACH), min(high, max(values) * _WHISKER_REACH)
    elif (lacking := _LEAST_SPAN - (high - low)) > 0:
        low = max(low - lacking / 2, 0) if low >= 0 else low - lacking / 2
        high = low + _LEAST_SPAN
    return scale_between(low, high, log, from_zero)


def _step(value: float) -> float:
    return abs(value) * 0.02 or 0.02


def _tick_texts(ticks: list[float], log: bool) -> list[str]:
    if not all(tick == 0 or 1e-4 <= abs(tick) < 1e7 for tick in ticks):
        return [f"{tick:.3g}" for tick in ticks]
    if log:
        return [f"{tick:,.8g}" for tick in ticks]
    decimals = max((len(f"{tick:.8f}".rstrip("0").partition(".")[2]) for tick in ticks), default=0)
    return [f"{tick + 0.0:,.{decimals}f}" for tick in ticks]
