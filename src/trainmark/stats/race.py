"""Which of many cells is best: a race in rounds, which those that are clearly behind leave.

Scores are logarithms, of which more is better, with a row for each cell and a column for each
round. A run that was not made is NaN, and one that puts its cell out of the race is OUT.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from trainmark.stats.intervals import ERROR, t_quantile

OUT = -math.inf
# A search states differences in three places, which share the error: that cells are worse than
# the winner, the winner's gain, and the table's speed-ups. The rest is kept back for a noisy cell.
_WORSE_ERROR, GAIN_ERROR, TABLE_ERROR = 0.01, 0.005, 0.005
# The race is judged after so many rounds. The looks share the error equally.
LOOKS = (1, 2, 3, 4, 6, 8, 11, 15, 22, 33, 50, 75, 110)
# One round says nothing of the noise. The cells near the front measure it in a second, and the
# rest wait to be judged by it.
_NEAR = math.log(1.25)
_FEWEST_NEAR = 6
_NOISIER = 2  # times the pooled variance
# A few runs could be those of a noisy cell that looks quiet, unless it is this far behind.
_FAR = math.log(1.5)


@dataclass(frozen=True)
class Ranking:
    leader: int | None  # None if no cell can win
    tied: list[int]  # not shown to be behind the leader, best first
    racing: list[int]  # the leader and all that need more rounds, if any do
    same: list[int] = field(default_factory=list)  # of the tied, shown to be within the resolution


def next_runs(scores: np.ndarray, resolution: float) -> list[tuple[int, int]]:
    """The cells and rounds to run before the next look, or none once the race is over."""
    is_in, ran = (scores != OUT).all(axis=1).tolist(), ~np.isnan(scores)
    made = ran.tolist()

    def missing(cells: list[int], start: int, end: int) -> list[tuple[int, int]]:
        return [
            (cell, round_)
            for round_ in range(start, end)
            for cell in cells
            if is_in[cell] and not (round_ < len(made[cell]) and made[cell][round_])
        ]

    if first := missing(list(range(len(scores))), 0, 1):
        return first
    begun = int(np.flatnonzero(ran.any(axis=0)).max(initial=0)) + 1
    if begun > LOOKS[-1]:
        return []
    # The stretch that was begun last may have been cut off, and is finished as it was planned.
    end = next(look for look in LOOKS if look >= begun)
    start = max((look for look in LOOKS if look < begun), default=0)
    if start and (rest := missing(ranking(scores[:, :start], resolution).racing, start, end)):
        return rest
    following = next((look for look in LOOKS if look > end), end)
    return missing(ranking(scores, resolution).racing, end, following)


def ranking(scores: np.ndarray, resolution: float) -> Ranking:
    """The best cell is the leader or tied with it, except with a chance of 5%."""
    ran = np.isfinite(scores)
    cells = np.flatnonzero(ran[:, :1].any(axis=1) & ~(scores == OUT).any(axis=1))
    if len(cells) < 2:
        return Ranking(int(cells[0]) if len(cells) else None, [], [])
    kept = np.ix_(cells, ran[cells].any(axis=0))
    ran = ran[kept]
    values = np.where(ran, scores[kept], 0.0)
    merit, variance, freedom = _fit(values, ran)
    order = np.argsort(-merit, kind="stable")
    leader, rivals = order[0], order[1:]
    if freedom < 1:
        is_near = (merit[order] >= merit[leader] - _NEAR) | (np.arange(len(order)) < _FEWEST_NEAR)
        return Ranking(int(cells[leader]), cells[rivals].tolist(), cells[order[is_near]].tolist())

    common = ran[rivals] & ran[leader]
    rounds = common.sum(axis=1)
    gaps = (values[rivals] - values[leader]) * common
    lead = gaps.sum(axis=1) / rounds
    own = (((gaps - lead[:, None]) * common) ** 2).sum(axis=1) / np.maximum(rounds - 1, 1)
    # A pair that scatters more than the rest, as after a stall, is judged by its own scatter.
    spread = np.sqrt(np.maximum(2 * variance, own) / rounds)

    def margin(error: float, tests: int, freedoms: np.ndarray) -> np.ndarray:
        confidence = 1 - 2 * error / tests / len(LOOKS)
        return np.asarray([t_quantile(each, confidence) for each in freedoms.tolist()] * spread)

    # One-sided: only a cell that is made to look too slow can cost the best its place.
    reach = lead + margin(ERROR, len(rivals), np.full(len(rivals), freedom))
    # Any cell may come to lead by luck, so to call one worse is to have tested every pair.
    # The pool says little about a pair that is much noisier.
    freedoms = np.where(own > _NOISIER * 2 * variance, np.minimum(rounds + 1, freedom), freedom)
    wide = margin(_WORSE_ERROR, len(cells) * len(rivals), freedoms)
    wary = margin(_WORSE_ERROR, len(cells) * len(rivals), 1 + 2 * (rounds - 1) ** 2)
    wide = np.maximum(wide, np.minimum(wary, _FAR))
    is_tied = lead + wide >= 0
    same = cells[rivals[is_tied & (np.abs(lead) + wide <= math.log1p(resolution))]]
    # One that is all but shown to be worse runs on until it is, which seldom takes long.
    threats = cells[rivals[(reach >= math.log1p(resolution)) | (is_tied & (reach < 0))]]
    first = int(cells[leader])
    racing = [first, *threats.tolist()] if len(threats) else []
    return Ranking(first, cells[rivals[is_tied]].tolist(), racing, same.tolist())


def _fit(values: np.ndarray, ran: np.ndarray) -> tuple[np.ndarray, float, int]:
    """Each score as its cell's merit plus its round's drift, by least squares.

    Gives the merits, and the variance of what is left with its degrees of freedom.
    """
    weights = ran / ran.sum(axis=1, keepdims=True)
    centred = (values - (values * weights).sum(axis=1, keepdims=True)) * ran
    normal = np.diag(ran.sum(axis=0)) - ran.T @ weights
    drift = np.append(0.0, np.linalg.solve(normal[1:, 1:], centred.sum(axis=0)[1:]))
    merit = ((values - drift) * weights).sum(axis=1)
    freedom = int(ran.sum()) - sum(ran.shape) + 1
    left = (values - drift - merit[:, None]) * ran
    return merit, float((left**2).sum()) / max(freedom, 1), freedom
