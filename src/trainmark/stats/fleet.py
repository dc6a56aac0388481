"""Which of many like units are slow, with the error rate held over all of them.

A unit is slow if it is over the threshold, and further from its peers than chance would put any
one of them. It is cleared if twice the threshold is ruled out. To rule out the threshold itself
for each of a thousand healthy units would take far more runs, and no check would ever pass.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import median, median_low
from typing import Literal

import numpy as np
from scipy.special import bdtrc, stdtrit

from trainmark.stats.intervals import CONFIDENCE, Estimate
from trainmark.stats.scatter import Floats, Scatter, clipped_mean, pooled_scatter, robust_scatter

Verdict = Literal["slow", "unclear", "ok"]
Times = Mapping[str, Sequence[float]]

# Of the 5% that is promised, the rest pays for looking again after suspects are measured again.
FALSE_ALARMS = 0.03
# To stop at the first round that names a unit would give chance a try in every round.
_SURER_TO_STOP = 10
# Fewer units than this do not show how healthy ones differ.
MANY_UNITS = 8
_ENOUGH_FREEDOM = 10
_WIDEST_LOG = 20.0


@dataclass(frozen=True)
class Judged:
    verdict: Verdict
    ratio: Estimate  # its time over the centre's
    good_run: float  # the same ratio for the slowest of the fastest quarter of its runs


@dataclass(frozen=True)
class Judgement:
    centre: float  # the median unit's time; of two units, the faster one's
    units: dict[str, Judged]
    named_from: float | None  # the least ratio at which a typical unit would be named


@dataclass(frozen=True)
class _Errors:
    """Standard errors of each unit's distance from the centre."""

    of_ratio: Floats
    of_healthy: Floats  # with the differences that healthy units have
    freedom: float


def judge(
    times: Times, threshold_percent: float, tests: int | None = None, least_runs: int = 1
) -> Judgement:
    """`times` has at least two units, each with at least one positive time.

    `tests` counts all that could be named in the whole fleet, if there is more than this group.
    """
    limit = math.log1p(threshold_percent / 100)
    logs = [sorted(map(math.log, runs)) for runs in times.values()]
    counts = np.array([len(runs) for runs in logs])
    noise, erratic = pooled_scatter(logs)
    levels = np.array([clipped_mean(runs, noise.deviation) for runs in logs])
    centre = median_low(levels.tolist())
    excess = levels - centre
    good_logs = np.array([runs[(len(runs) - 1) // 4] for runs in logs])
    good = good_logs - centre

    errors = _errors(excess, counts, noise, limit)
    tail = FALSE_ALARMS / (tests or len(logs))
    chance = errors.of_healthy * _quantile(errors.freedom, tail)
    own = np.zeros(len(logs))
    own[erratic] = [_own_error(logs[index]) for index in np.flatnonzero(erratic)]
    half = np.maximum(errors.of_ratio, own) * _quantile(errors.freedom, (1 - CONFIDENCE) / 2)

    # A disturbance slows some runs, and a fault slows the good ones too.
    stands_out = (np.where(erratic, good, excess) > chance) & (good > limit / 2)
    slow = stands_out & (excess > limit) & (counts >= least_runs)
    if erratic.any():  # so runs have a long tail, which a standard deviation does not describe
        sound = ((good <= limit / 2) | (excess <= 0)).tolist()
        slow &= _chance_of_bad_luck(logs, good_logs, sound) < tail / 2  # it is only an estimate
    twice = math.log1p(2 * threshold_percent / 100)
    cleared = (excess + half < twice) & (excess - half <= limit) & ~(stands_out & (excess > limit))
    if len(logs) == 2:
        cleared[np.argmin(excess)] = True  # it is the reference
    units = {
        name: Judged(
            "slow" if slow[n] else "ok" if cleared[n] else "unclear",
            _ratio(excess[n], half[n], int(counts[n])),
            math.exp(good[n]),
        )
        for n, name in enumerate(times)
    }
    reach = max(float(np.median(chance)), limit)
    return Judgement(math.exp(centre), units, math.exp(reach) if reach < _WIDEST_LOG else None)


def suspects(times: Times, threshold_percent: float, tests: int | None = None) -> list[str]:
    """The units to measure again: all that look slow or unclear, until they are surely slow.

    A unit needs two runs to be named. In a small group the centre is as unsure as any unit, so
    one suspect makes it all of them. In a large one a few others join, until it is known how runs
    scatter. Noise can keep a unit here for ever: limit the rounds.
    """
    measured = {name: runs for name, runs in times.items() if runs}
    if len(measured) < 2:
        return []
    strict = _SURER_TO_STOP * (tests or len(measured))
    judged = judge(measured, threshold_percent, strict, least_runs=2).units
    limit = 1 + threshold_percent / 100
    found = [
        name
        for name, unit in judged.items()
        if unit.verdict == "unclear" or (unit.verdict == "ok" and unit.ratio.value > limit)
    ]
    if found and len(measured) < MANY_UNITS:
        return list(measured)
    lacking = _ENOUGH_FREEDOM - sum(len(runs) - 1 for runs in measured.values()) if found else 0
    others = [name for name in measured if name not in found]
    return found + others[: max(lacking, 0)]


def slow_nodes(
    nodes: Mapping[str, Sequence[Judged]], threshold_percent: float, tests: int, least_runs: int = 1
) -> dict[str, Estimate]:
    """Of nodes with several units, those on which most are slow, with the median unit's ratio.

    Units that agree say more than one does, so a node can stand out among nodes although none of
    its units does. They also share their disturbances, so the nodes' own scatter is the measure.
    """
    if not nodes:
        return {}
    limit = math.log1p(threshold_percent / 100)
    middles = {name: _median_unit(units) for name, units in nodes.items()}
    excess = {name: math.log(unit.ratio.value) for name, unit in middles.items()}
    scatter = robust_scatter(list(excess.values()))
    error = scatter.deviation * math.sqrt(1 + 2 / len(nodes))
    chance = error * _quantile(scatter.freedom, FALSE_ALARMS / tests)
    centre = median_low(excess.values())

    def is_slow(name: str, units: Sequence[Judged]) -> bool:
        named = sum(unit.verdict == "slow" for unit in units)
        if named >= max(2, len(units) / 2) and excess[name] > limit:
            return True
        return (
            len(nodes) >= MANY_UNITS
            and excess[name] > max(limit, centre + chance)
            and math.log(median_low(unit.good_run for unit in units)) > limit / 2
            and median_low(unit.ratio.n for unit in units) >= least_runs
        )

    return {name: middles[name].ratio for name, units in nodes.items() if is_slow(name, units)}


def _median_unit(units: Sequence[Judged]) -> Judged:
    return sorted(units, key=lambda unit: unit.ratio.value)[(len(units) - 1) // 2]


def _errors(excess: Floats, counts: Floats, noise: Scatter, limit: float) -> _Errors:
    among_units, usual = robust_scatter(excess), float(np.median(counts))
    centre_share = 2 / len(excess)  # the centre's variance, in those of a usual unit
    if noise.freedom < min(max(among_units.freedom, 1), _ENOUGH_FREEDOM):
        # With few repeats, noise cannot be told from real differences, so both count as noise.
        error = among_units.deviation * np.sqrt(np.maximum(usual / counts, 1) + centre_share)
        return _Errors(error, error, among_units.freedom)
    total, of_run = among_units.deviation**2, noise.deviation**2
    real = max(total - of_run / usual, 0)
    if len(excess) < MANY_UNITS:
        real = 0
    elif usual < 2:  # the repeats are of suspects, whose unlucky first runs overstate the noise
        real, of_run = max(real, total / 2), min(of_run, total)
    # Without a cap, a fleet in which many units are slow would pass for a varied one.
    real = min(real, (limit / 2) ** 2)
    variance = of_run * (1 / counts + centre_share / usual)
    return _Errors(np.sqrt(variance), np.sqrt(variance + real), noise.freedom)


def _chance_of_bad_luck(logs: list[list[float]], good: Floats, sound: Sequence[bool]) -> Floats:
    """That so many of a unit's runs are this slow, were it disturbed as sound units are."""
    counts = np.array([len(runs) for runs in logs])
    others = np.sort([run for runs in compress(logs, sound) for run in runs])
    share = 1 - np.searchsorted(others, good) / len(others)
    return np.asarray(bdtrc(counts - (counts - 1) // 4 - 1, counts, share))


def _own_error(runs: Sequence[float]) -> float:
    """Of the median of runs that scatter more than the fleet's do."""
    middle = median(runs)
    return 1.86 * median(abs(run - middle) for run in runs) / math.sqrt(len(runs))


def _quantile(freedom: float, tail: float) -> float:
    return -float(stdtrit(freedom, tail)) if freedom else math.inf


def _ratio(excess: float, half: float, runs: int) -> Estimate:
    if math.isinf(half):
        return Estimate(math.exp(excess), n=runs)
    half = min(half, _WIDEST_LOG)
    return Estimate(math.exp(excess), math.exp(excess - half), math.exp(excess + half), runs)
