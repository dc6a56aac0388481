"""Steps and slow drift in a series of times, each with an interval.

ruptures proposes the steps. A least-squares fit of the logarithms then keeps those that chance
does not explain. The noise is that between folders, since runs of one night share its weather.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ruptures import KernelCPD
from scipy.special import stdtrit

from trainmark.stats.intervals import CONFIDENCE, Estimate
from trainmark.stats.scatter import LEAST_DEVIATION, Floats, Scatter, pooled_scatter

# Each for steps and for drift, in either direction, over all series.
_FALSE_ALARMS = 0.02
_ONE_OFF_DEVIATIONS = 4.0
# A change point's likelihood ratio stays below this 95% of the time.
_DATING = 7.35
# A shorter series says too little about its own noise, and takes that of its runs.
FEWEST_POINTS = 6
_WIDEST_LOG = 20.0


@dataclass(frozen=True)
class Step:
    at: int  # the first point after it
    earliest: int  # the 95% range of `at`
    latest: int
    ratio: Estimate  # the time after over the time before


@dataclass(frozen=True)
class Trend:
    levels: list[float]  # each point's geometric mean
    fitted: list[float]
    steps: list[Step]
    drift: Estimate | None  # over the whole series
    one_offs: list[int]  # points that are far from both neighbours, and left out of the fit
    # The last fitted time over the best earlier one. With no change, a straight line's rise.
    now: Estimate


@dataclass(frozen=True)
class _Fit:
    """Its terms are the first level, each step, and then the slope if it has one."""

    breaks: list[int]
    sloped: bool
    terms: Floats
    covariance: Floats
    squares: float
    noise: Scatter

    def margin(self, contrast: Floats, tail: float) -> float:
        if not self.noise.freedom:
            return math.inf
        error = math.sqrt(max(float(contrast @ self.covariance @ contrast), 0))
        return -float(stdtrit(self.noise.freedom, tail)) * error

    def clearness(self, term: int, chance: float) -> float:
        """Above 1, the term is more than chance."""
        return float(abs(self.terms[term])) / self.margin(self.only(term), chance / 2)

    def only(self, term: int) -> Floats:
        return np.asarray(np.eye(len(self.terms))[term])

    def ratio(self, contrast: Floats, n: int) -> Estimate:
        value, half = float(contrast @ self.terms), self.margin(contrast, (1 - CONFIDENCE) / 2)
        if math.isinf(half):
            return Estimate(math.exp(value), n=n)
        half = min(half, _WIDEST_LOG)
        return Estimate(math.exp(value), math.exp(value - half), math.exp(value + half), n)


@dataclass(frozen=True)
class _Series:
    places: Floats  # of the points that count, among all `length`
    logs: Floats
    length: int
    of_runs: Scatter  # how far a point would scatter by its runs alone
    chance: float

    def design(self, places: Floats, breaks: list[int], sloped: bool) -> Floats:
        slope = [places / (self.length - 1)] if sloped else []
        return np.column_stack([np.ones(len(places)), *(places >= at for at in breaks), *slope])

    def fit(self, breaks: list[int], sloped: bool) -> _Fit:
        design = self.design(self.places, breaks, sloped)
        inverse = np.linalg.pinv(design.T @ design)
        terms = inverse @ design.T @ self.logs
        squares = float(np.sum((self.logs - design @ terms) ** 2))
        freedom = len(self.logs) - len(terms)
        deviation = math.sqrt(squares / freedom) if freedom > 0 else 0
        noise = Scatter(max(deviation, LEAST_DEVIATION), max(freedom, 0))
        if len(self.logs) < FEWEST_POINTS and self.of_runs.freedom:
            noise = Scatter(max(deviation, self.of_runs.deviation), self.of_runs.freedom)
        return _Fit(breaks, sloped, terms, inverse * noise.deviation**2, squares, noise)

    def stepped(self, sloped: bool, slope: float = 0.0) -> _Fit:
        """With the steps that show once `slope` is taken out, less those that are not clear."""
        level = self.logs - slope * self.places / (self.length - 1)
        few = len(level) < FEWEST_POINTS and self.of_runs.freedom
        scaled = (level - level.mean()) / (self.of_runs.deviation if few else _deviation(level))
        ends = KernelCPD("linear", min_size=1).fit_predict(scaled, pen=2 * math.log(len(level)) + 2)
        fit = self.fit([int(self.places[end]) for end in ends[:-1]], sloped)
        while fit.breaks:
            # Any point could have shown a step, and several steps have more ways to fit noise.
            chance = self.chance / (len(level) - 1) / len(fit.breaks) ** 3
            clear = [fit.clearness(term, chance) for term in range(1, len(fit.breaks) + 1)]
            if min(clear) > 1:
                break
            fit = self.fit(np.delete(fit.breaks, np.argmin(clear)).tolist(), sloped)
        return fit

    def best_fit(self) -> _Fit:
        fits = [self.stepped(sloped=False)]
        if len(self.logs) >= FEWEST_POINTS:
            for slope in (self.stepped(sloped=True).terms[-1], self.fit([], True).terms[-1]):
                fit = self.stepped(True, slope)
                fits += [fit] if fit.clearness(-1, self.chance) > 1 else []
        return min(fits, key=self.cost)

    def cost(self, fit: _Fit) -> float:
        """Schwarz's criterion, with further steps dearer, as a staircase can mimic any drift."""
        count = len(self.logs)
        misfit = count * math.log(max(fit.squares / count, LEAST_DEVIATION**2))
        return misfit + 2 * math.log(count) * (len(fit.terms) + len(fit.breaks[1:]))

    def dated(self, fit: _Fit, number: int) -> Step:
        """Each other place between its neighbours is tried for the step."""
        bounds = [0, *fit.breaks, self.length]
        inside = (self.places >= bounds[number]) & (self.places < bounds[number + 2])
        slope = fit.terms[-1] / (self.length - 1) if fit.sloped else 0
        places = self.places[inside].astype(int)
        level = self.logs[inside] - slope * places
        before = np.arange(1, len(level))
        sums = np.cumsum(level - level.mean())[:-1]
        explained = sums**2 * len(level) / (before * (len(level) - before))
        likely = np.flatnonzero(explained >= explained.max() - _DATING * fit.noise.deviation**2)
        at = fit.breaks[number]
        earliest, latest = int(places[likely[0]]) + 1, int(places[likely[-1] + 1])
        ratio = fit.ratio(fit.only(number + 1), len(level))
        return Step(at, min(earliest, at), max(latest, at), ratio)


def find_changes(points: Sequence[Sequence[float]], series: int = 1) -> Trend:
    """`points` holds the positive times of each point's runs, oldest first: two points or more.

    The error rate is held over `series` such series.
    """
    runs = [[math.log(time) for time in point] for point in points]
    logs = np.array([sum(point) / len(point) for point in runs])
    noise, _ = pooled_scatter(runs)
    of_runs = Scatter(noise.deviation / math.sqrt(min(map(len, runs))), noise.freedom)
    one_offs = _one_offs(logs)
    everywhere = np.arange(len(logs), dtype=float)
    kept = np.delete(everywhere, one_offs), np.delete(logs, one_offs)
    data = _Series(*kept, len(logs), of_runs, _FALSE_ALARMS / series)
    fit = data.best_fit()
    design = data.design(everywhere, fit.breaks, fit.sloped)
    fitted = design @ fit.terms
    if fit.breaks or fit.sloped:
        present = fit.breaks[-1] if fit.breaks and not fit.sloped else len(logs) - 1
        now = fit.ratio(design[-1] - design[np.argmin(fitted[:present])], len(logs))
    else:
        line = data.fit([], sloped=True)
        now = line.ratio(line.only(-1), len(logs))
    return Trend(
        levels=np.exp(logs).tolist(),
        fitted=np.exp(fitted).tolist(),
        steps=[data.dated(fit, number) for number in range(len(fit.breaks))],
        drift=fit.ratio(fit.only(-1), len(logs)) if fit.sloped else None,
        one_offs=one_offs,
        now=now,
    )


def _deviation(logs: Floats) -> float:
    """From the differences of neighbours, which steps and drift hardly touch."""
    gaps = np.abs(np.diff(logs))
    usual = gaps[gaps <= 5 * np.median(gaps)]
    return max(float(np.sqrt(np.mean(usual**2) / 2)), LEAST_DEVIATION)


def _one_offs(logs: Floats) -> list[int]:
    if len(logs) < FEWEST_POINTS:
        return []
    middles = np.median([logs[:-2], logs[1:-1], logs[2:]], axis=0)
    # The good night between two bad ones is far from its neighbours too, but not from the rest.
    wider = [np.median(logs[max(n - 3, 0) : n + 4]) for n in range(1, len(logs) - 1)]
    distance = np.minimum(np.abs(logs[1:-1] - middles), np.abs(logs[1:-1] - wider))
    return [int(n) + 1 for n in np.flatnonzero(distance > _ONE_OFF_DEVIATIONS * _deviation(logs))]
