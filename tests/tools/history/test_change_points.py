import numpy as np
import pytest

from trainmark.tools.history.change_points import find_changes

NIGHTS = np.arange(30)


def trend(random, truth, noise=0.01):
    """The runs of a night agree far better than nights do."""
    nights = truth * random.lognormal(0, noise, len(truth))
    return find_changes((nights[:, None] * random.lognormal(0, 0.002, (len(truth), 3))).tolist())


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_thirty_unchanged_points_seldom_show_a_change(random):
    found = [trend(random, np.ones(30), 0.03) for _ in range(400)]
    assert np.mean([bool(each.steps or each.drift) for each in found]) <= 0.05


def test_a_step_of_five_percent_is_dated_and_sized(random):
    dated, held = [], []
    for at in random.integers(3, 28, 150):
        steps = trend(random, np.where(at <= NIGHTS, 1.05, 1)).steps
        dated.append(len(steps) == 1 and abs(steps[0].at - at) <= 1)
        held += [s.earliest <= at <= s.latest and not s.ratio.excludes(1.05) for s in steps]
    assert np.mean(dated) >= 0.95
    assert np.mean(held) >= 0.9


def test_drift_is_told_from_steps(random):
    found = [trend(random, np.linspace(1, 1.1, 30)) for _ in range(50)]
    assert np.mean([bool(each.drift and not each.steps) for each in found]) >= 0.9
    assert np.median([each.now.value for each in found]) == pytest.approx(1.1, abs=0.005)


def test_a_step_is_found_on_top_of_drift(random):
    found = trend(random, np.linspace(1, 1.1, 60) * np.where(np.arange(60) >= 20, 1.2, 1))
    assert [step.at for step in found.steps] == [20]
    assert not found.drift.excludes(1.1)


def test_one_bad_night_is_no_step(random):
    found = trend(random, np.where(NIGHTS == 12, 1.5, 1))
    assert (found.one_offs, found.steps) == ([12], [])


def test_the_present_is_compared_with_the_best_earlier_level(random):
    found = trend(random, np.repeat([1.3, 1.0, 1.1], 10), 0.005)
    assert [step.at for step in found.steps] == [10, 20]
    assert found.now.value == pytest.approx(1.1, abs=0.01)


def test_timings_without_noise_and_very_short_series():
    assert find_changes([[5.0]] * 10).steps == []
    assert [step.at for step in find_changes([[5.0]] * 5 + [[6.0]] * 5).steps] == [5]
    assert [step.at for step in find_changes([[5.0, 5.01], [6.0, 6.01]]).steps] == [1]
    assert find_changes([[5.0], [6.0]]).now.high is None
