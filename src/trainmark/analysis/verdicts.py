"""Every difference that a report states, judged so that all are right with a chance of 95%.

A report compares each cell with its baseline, and each network's best setting with the others.
The runs choose the best, so that counts as comparing every pair. The two kinds each get half of
the error, and a comparison that is decided leaves its share to the rest (Holm's method).

That one setting beats all others is a single claim, which needs no allowance for their number
(rank verification). Among many settings it gets an error of its own, as it is the usual question.
"""

import math
from dataclasses import replace
from itertools import combinations, product
from statistics import fmean

import numpy as np

from trainmark.analysis.grouping import grouped
from trainmark.analysis.load import CellRuns
from trainmark.analysis.speedup import (
    NO_COMMON_ROUND,
    Rate,
    Speedup,
    baselines,
    epoch_rate,
    speedup,
    target_rate,
    throughput,
)
from trainmark.records.manifest import Manifest
from trainmark.stats import sequential
from trainmark.stats.intervals import ERROR, Variance
from trainmark.stats.noise import Pool, pool_of
from trainmark.stats.race import TABLE_ERROR

DEFAULT_RESOLUTION = 0.02
# Among more settings, the shares that decided pairs would leave are not worth the time.
_MOST_STEPPED = 8
_FEWEST_VERIFIED = 5
_FEWEST_IN_A_NETWORKS_POOL = 6
_ANY = object()

Pair = tuple[frozenset[CellRuns], Rate]


class Verdicts:
    def __init__(self, cells: list[CellRuns], manifest: Manifest) -> None:
        self.resolution = manifest.resolution or DEFAULT_RESOLUTION
        self.baselines = baselines(cells, manifest.baseline)
        self._is_stated = manifest.resolution is not None
        self._error = TABLE_ERROR if manifest.search else ERROR
        repeated = [row for row in cells if row.status == "ok" and len(row.counted) > 1]
        self._noise = _Noise(repeated)
        self._contests = {} if manifest.search else _contests(repeated)
        gains = {
            row: self._measured(row, over) if over else None for row, over in self.baselines.items()
        }
        tested = {
            _pair(row, gain): gain for row, gain in gains.items() if gain and _can_err(row, gain)
        }
        self._of_baselines = set(tested)
        self._open_baselines = len(tested)
        self._open_rivals = sum(math.comb(len(rows), 2) for rows in self._contests.values())
        self._large = [c for c, rows in self._contests.items() if len(rows) >= _FEWEST_VERIFIED]
        self._wins: dict[Pair, float] = {}
        self._step_down(tested)
        self._verify_winners()
        self.speedups = {row: gain and self._judged(row, gain) for row, gain in gains.items()}
        if len(tested) == 1 and not manifest.is_sequential:
            # A table's only speed-up has no others to allow for, so it shows its plain interval.
            for row, gain in gains.items():
                if gain and (judged := self.speedups[row]):
                    self.speedups[row] = replace(judged, ratio=gain.ratio)

    def lead(self, row: CellRuns, over: CellRuns, rate: Rate) -> Speedup | None:
        """Of one setting of a network over another."""
        gain = self._measured(row, over, rate)
        return gain and self._judged(row, gain)

    def _measured(self, row: CellRuns, over: CellRuns, rate: Rate | None = None) -> Speedup | None:
        gain = speedup(row, over, rate)
        if gain and _can_err(row, gain) and NO_COMMON_ROUND not in gain.notes:
            pooled = self._noise.of(row, over, gain.rate, gain.logs.variance)
            return replace(gain, logs=replace(gain.logs, pooled=pooled))
        return gain

    def _step_down(self, of_baselines: dict[Pair, Speedup]) -> None:
        waiting = dict(of_baselines)
        for (_, rate), rows in self._contests.items():
            for row, over in combinations(rows, 2) if len(rows) <= _MOST_STEPPED else ():
                if (pair := (frozenset((row, over)), rate)) in waiting:
                    continue
                if (gain := self._measured(row, over, rate)) and _can_err(row, gain):
                    waiting[pair] = gain
                else:
                    self._open_rivals -= 1
        # Only a verdict that a narrower interval could not change is out of the way.
        final = {pair: self._at(gain, self._error).verdict for pair, gain in waiting.items()}
        while decided := [
            pair
            for pair, gain in waiting.items()
            if final[pair] != "not settled"
            and self._at(gain, self._share(pair)).verdict == final[pair]
        ]:
            for pair in decided:
                del waiting[pair]
                self._open_baselines -= pair in self._of_baselines
                self._open_rivals -= self._is_of_rivals(pair)

    def _verify_winners(self) -> None:
        for network, rate in self._large:
            rows = self._contests[network, rate]
            best = max(rows, key=lambda row: fmean(log for _, log in _logs(row, rate)))
            found = (self._measured(best, row, rate) for row in rows if row is not best)
            leads = [lead for lead in found if lead]
            error = self._of_each_kind / 2 / len(self._large)
            if all(self._at(lead, error).verdict == "faster" for lead in leads):
                self._wins |= {_pair(best, lead): error for lead in leads}

    @property
    def _of_each_kind(self) -> float:
        return self._error / (2 if self._open_baselines and self._open_rivals else 1)

    def _is_of_rivals(self, pair: Pair) -> bool:
        rows, rate = pair
        return rows <= self._contests.get((next(iter(rows)).cell.network, rate), {}).keys()

    def _share(self, pair: Pair) -> float:
        share = (pair in self._of_baselines) / max(self._open_baselines, 1)
        share += self._is_of_rivals(pair) / max(self._open_rivals, 1) / (2 if self._large else 1)
        return max(min(self._of_each_kind * share, self._error), self._wins.get(pair, 0))

    def _judged(self, row: CellRuns, gain: Speedup) -> Speedup:
        return self._at(gain, self._share(_pair(row, gain))) if _can_err(row, gain) else gain

    def _at(self, gain: Speedup, error: float) -> Speedup:
        logs = gain.logs
        ratio = sequential.interval(logs, error) if gain.is_sequential else logs.interval(error)
        # Unless the study says what is too small to matter, any difference that is shown counts.
        shown = ratio.excludes(1) and not self._is_stated
        verdict = sequential.verdict(ratio, 0 if shown else self.resolution)
        return replace(gain, ratio=ratio, verdict=verdict)


def _pair(row: CellRuns, gain: Speedup) -> Pair:
    return frozenset((row, gain.over)), gain.rate


def _can_err(row: CellRuns, gain: Speedup) -> bool:
    return gain.over is not row and gain.ratio.low is not None


def _contests(rows: list[CellRuns]) -> dict[tuple[str, Rate], dict[CellRuns, None]]:
    """The settings that an answer ranks against one another, in order."""

    def rates(row: CellRuns) -> list[Rate]:
        speed = throughput if any(map(throughput, row.counted)) else epoch_rate
        return [rate for rate in (speed, target_rate) if len(_logs(row, rate)) > 1]

    found = grouped(((row.cell.network, rate), row) for row in rows for rate in rates(row))
    return {contest: dict.fromkeys(entrants) for contest, entrants in found.items()}


def _logs(row: CellRuns, rate: Rate) -> list[tuple[int, float]]:
    return [(run.record.spec.repeat, math.log(r)) for run in row.counted if (r := rate(run))]


class _Noise:
    """A pair learns from the cells most like it: of its network, and of its turns."""

    def __init__(self, rows: list[CellRuns]) -> None:
        self._groups = grouped(
            (group, row) for row in rows for group in product(*((t, _ANY) for t in _traits(row)))
        )
        self._pools: dict[object, tuple[Pool | None, dict[CellRuns, int]]] = {}

    def of(self, row: CellRuns, over: CellRuns, rate: Rate, own: Variance) -> Variance | None:
        traits = zip(_traits(row), _traits(over), strict=True)
        network, turns = (mine if mine == theirs else _ANY for mine, theirs in traits)
        # The noise in a speed is the machine's, and that in a time to target is the network's own.
        is_enough = len(self._groups[network, turns]) >= _FEWEST_IN_A_NETWORKS_POOL
        group = network if is_enough or rate is target_rate else _ANY, turns
        if (group, rate) not in self._pools:
            self._pools[group, rate] = _pool(self._groups[group], rate)
        pool, places = self._pools[group, rate]
        if pool and row in places and over in places:
            return pool.for_pair(places[row], places[over], own)
        return None


def _traits(row: CellRuns) -> tuple[object, object]:
    return row.cell.network, row.counted[0].record.launch.turns


def _pool(rows: list[CellRuns], rate: Rate) -> tuple[Pool | None, dict[CellRuns, int]]:
    logs = {row: own for row in rows if len(own := dict(_logs(row, rate))) > 1}
    rounds = sorted({repeat for own in logs.values() for repeat in own})
    table = np.array([[own.get(n, np.nan) for n in rounds] for own in logs.values()])
    return pool_of(table) if len(logs) > 2 else None, {row: n for n, row in enumerate(logs)}
