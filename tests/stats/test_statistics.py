import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support.records import make_runs

from trainmark.analysis.load import CellRuns
from trainmark.analysis.run import measure
from trainmark.analysis.speedup import speedup
from trainmark.stats.intervals import (
    MOST_REPEATS,
    Estimate,
    geometric_mean,
    mean_and_range,
    paired_ratio,
    repeats_needed,
    unpaired_ratio,
)

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
time = st.floats(1e-3, 1e3)
times = st.lists(time, min_size=2, max_size=12)
TRIALS = 2000


def bounds(estimate):
    return pytest.approx((estimate.value, estimate.low, estimate.high), rel=1e-6)


def test_the_interval_is_students_on_the_logarithms():
    # The logarithms are 0, 1 and 2, so their deviation is 1; t(0.975, 2) is 4.302653.
    half = 4.302653 / math.sqrt(3)
    expected = math.e, math.exp(1 - half), math.exp(1 + half)
    assert bounds(geometric_mean([1, math.e, math.e**2])) == expected


def test_one_run_gives_no_interval_and_rules_nothing_out():
    for estimate in geometric_mean([2.0]), paired_ratio([(4, 2)]), unpaired_ratio([4], [2, 2]):
        assert (estimate.value, estimate.low, estimate.high) == (pytest.approx(2), None, None)
        assert not estimate.excludes(1)
        assert repeats_needed(estimate) is None


def test_independent_runs_get_welchs_interval():
    tops, bottoms = [10, 12, 11, 15], [5, 5.1, 4.9]
    welch = stats.ttest_ind(np.log(tops), np.log(bottoms), equal_var=False)
    ratio = unpaired_ratio(tops, bottoms, confidence=0.99)
    assert [ratio.low, ratio.high] == pytest.approx(np.exp(welch.confidence_interval(0.99)))


@seeded
@given(st.lists(st.floats(1e-12, 1e24), min_size=2, max_size=6))
def test_any_spread_gives_a_finite_interval_around_a_value_within_the_data(values):
    estimate = geometric_mean(values)
    assert 0 < estimate.low <= estimate.value <= estimate.high < math.inf
    assert min(values) * 0.999 <= estimate.value <= max(values) * 1.001


@seeded
@given(times, time)
def test_unit_and_order_do_not_matter(values, factor):
    rescaled = geometric_mean([value * factor for value in reversed(values)])
    assert bounds(geometric_mean(values).times(factor)) == (
        rescaled.value,
        rescaled.low,
        rescaled.high,
    )


@seeded
@given(st.lists(st.tuples(time, time, time), min_size=2, max_size=8))
def test_drift_within_a_round_cancels_and_swapping_sides_inverts(rounds):
    steady = paired_ratio([(a, b) for a, b, _ in rounds])
    swapped = paired_ratio([(b * drift, a * drift) for a, b, drift in rounds])
    assert bounds(steady) == (1 / swapped.value, 1 / swapped.high, 1 / swapped.low)


@seeded
@given(st.lists(st.floats(-1e24, 1e24), min_size=2, max_size=8))
def test_a_mean_lies_within_its_range(values):
    estimate = mean_and_range(values)
    assert min(values) == estimate.low <= estimate.value <= estimate.high == max(values)


def test_the_repeats_needed_are_the_fewest_that_reach_the_margin():
    values = [10, 11, 12]
    needed = repeats_needed(geometric_mean(values))
    half = lambda n: stats.t.ppf(0.975, n - 1) * np.log(values).std(ddof=1) / math.sqrt(n)  # noqa: E731
    assert half(needed) <= math.log(1.05) < half(needed - 1)
    assert repeats_needed(Estimate(1, 1e-9, 1e9, 3)) == MOST_REPEATS


def covers(estimate, truth):
    return estimate.low <= truth <= estimate.high


def cell_of(step_ms, **axes):
    runs = tuple(map(measure, make_runs(step_ms.tolist(), epochs=1, **axes)))
    spec = runs[0].record.spec
    return CellRuns(spec.cell, "", spec.shape, "ok", runs=runs)


@pytest.mark.parametrize("repeats", [2, 3, 10])
def test_step_time_intervals_cover_the_truth_under_independent_noise(repeats):
    trials = 20 * np.random.default_rng(repeats).lognormal(0, 0.15, (TRIALS, repeats))
    coverage = np.mean([covers(geometric_mean(runs.tolist()), 20) for runs in trials])
    assert 0.93 <= coverage <= 0.97


@pytest.mark.parametrize("repeats", [3, 5])
def test_speedup_intervals_cover_the_truth_under_drift_shared_within_a_round(repeats):
    random = np.random.default_rng(repeats)
    paired, unpaired = [], []
    for _ in range(TRIALS):
        drift = random.lognormal(0, 0.3, repeats)
        slow, fast = (ms * drift * random.lognormal(0, 0.03, repeats) for ms in (30, 20))
        paired.append(speedup(cell_of(fast, device="gpu"), cell_of(slow)).ratio)
        unpaired.append(unpaired_ratio(slow.tolist(), fast.tolist()))
    assert 0.93 <= np.mean([covers(ratio, 1.5) for ratio in paired]) <= 0.97
    widths = [np.median([ratio.margin for ratio in ratios]) for ratios in (paired, unpaired)]
    assert widths[0] < widths[1] / 4
