"""How much a comparison may learn about its noise from the other cells of its study.

Three rounds give a variance two degrees of freedom, too few for a strict test. Variances are
therefore moderated as in limma (Smyth, 2004): the more alike they are, the more each borrows.
benchmarks/verdicts.py measures the error that is left when some cells are much noisier.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainmark.stats.intervals import Variance

Floats = NDArray[np.float64]

_PRIOR_FREEDOMS = np.array([0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 48, 200])[:, None]
# Of the fits whose log-likelihood is this near the best, the one that lends least is taken.
_AS_LIKELY = 0.1
_ITERATIONS = 12
_LEAST_VARIANCE = 1e-24
_MOST_PARTNERS = 16


def common_variance(values: Floats, freedoms: Floats, independent: int) -> Variance:
    """Fits an F distribution to variances, of which so many are independent.

    The result's degrees of freedom are many if the true variances are alike, and few if not.
    """
    from scipy.special import betaln

    values, prior = np.maximum(values, _LEAST_VARIANCE), _PRIOR_FREEDOMS
    scale = np.full_like(prior, np.median(values))
    for _ in range(_ITERATIONS):
        weights = freedoms * (prior + freedoms) / (prior * scale + freedoms * values)
        scale = np.average(values + 0 * prior, axis=1, weights=weights)[:, None]
    likelihood = -independent * np.mean(
        freedoms / 2 * np.log(prior * scale)
        + (prior + freedoms) / 2 * np.log1p(freedoms * values / (prior * scale))
        + betaln(prior / 2, freedoms / 2),
        axis=1,
    )
    chosen = np.argmax(likelihood >= likelihood.max() - _AS_LIKELY)
    return Variance(float(scale[chosen, 0]), float(prior[chosen, 0]))


def moderated(own: Variance, common: Variance, others_freedom: float) -> Variance:
    """Never below its own, so that a stall is not taken for a difference."""
    if others_freedom <= 0:
        return own
    # A noisy cell can look quiet by luck, the more easily the fewer runs it has.
    most = 3 * own.freedom**2
    lent = 1 / (1 / common.freedom + 1 / others_freedom + 1 / most)
    mixed = (lent * common.value + own.freedom * own.value) / (lent + own.freedom)
    return Variance(max(mixed, own.value), own.freedom + lent)


@dataclass(frozen=True)
class Pool:
    """The noise in the per-round log-ratios among some cells."""

    common: Variance
    of_cells: list[float]  # each one's own scatter around the rest
    freedoms: list[int]
    freedom: int

    def for_pair(self, one: int, other: int, own: Variance) -> Variance:
        """A pair is at least as noisy as either of its cells is against all the rest."""
        value = max(own.value, self.of_cells[one], self.of_cells[other])
        others = self.freedom - self.freedoms[one] - self.freedoms[other]
        return moderated(Variance(value, own.freedom), self.common, others)


def pool_of(logs: Floats) -> Pool | None:
    """From a row for each cell and a column for each round. A run that was not made is NaN."""
    ran = np.isfinite(logs).astype(float)
    freedoms = ran.sum(axis=1).astype(int) - 1
    values = np.nan_to_num(logs - np.nanmean(logs, axis=1, keepdims=True))
    count = len(logs)
    partners = np.linspace(0, count - 1, min(count, _MOST_PARTNERS)).round().astype(int)
    both = ran[:, None] * ran[partners]
    rounds = both.sum(axis=2)
    gaps = (values[:, None] - values[partners]) * both
    gaps -= gaps.sum(axis=2, keepdims=True) / np.maximum(rounds, 1)[..., None] * both
    variances = (gaps**2).sum(axis=2) / np.maximum(rounds - 1, 1)
    known = rounds > 1
    pairs = known & (np.arange(count)[:, None] != partners)
    if count < 3 or not pairs.any():
        return None
    # Double centring turns the variances of pairs into those of cells around the round's mean.
    means = variances.sum(axis=1) / np.maximum(known.sum(axis=1), 1)
    of_cells = (means - means[partners].mean() / 2) * count / (count - 1)
    common = common_variance(variances[pairs], rounds[pairs] - 1, count - 1)
    return Pool(common, of_cells.tolist(), freedoms.tolist(), int(freedoms.sum()))
