import numpy as np
import pytest

from trainmark.stats.fleet import judge, suspects


def fleet(random, units, runs, within, between=0.0, slowdown=1.0):
    """Unit "0" has the slowdown."""
    times = random.lognormal(0, between, (units, 1)) * random.lognormal(0, within, (units, runs))
    times[0] *= slowdown
    return {str(n): own for n, own in enumerate(times.tolist())}


def having(verdict, times, **options):
    units = judge(times, 5, **options).units
    return [name for name, unit in units.items() if unit.verdict == verdict]


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    ("units", "runs", "within", "trials"),
    [(1000, 1, 0.03, 120), (200, 3, 0.05, 200), (2, 3, 0.2, 500), (4, 1, 0.2, 500)],
)
def test_a_healthy_fleet_is_seldom_named(random, units, runs, within, trials):
    """The noise is so large that the threshold alone would name a unit nearly every time."""
    named = [bool(having("slow", fleet(random, units, runs, within))) for _ in range(trials)]
    assert np.mean(named) <= 0.05


def test_one_gpu_of_a_thousand_that_is_a_tenth_slower_is_named(random):
    named = ["0" in having("slow", fleet(random, 1000, 3, 0.02, 0.005, 1.1)) for _ in range(40)]
    assert np.mean(named) >= 0.95


def test_the_interval_holds_the_true_ratio(random):
    ratios = [judge(fleet(random, 20, 3, 0.03, 0, 1.3), 5).units["0"].ratio for _ in range(300)]
    assert 0.92 < np.mean([not ratio.excludes(1.3) for ratio in ratios]) < 0.99


def test_a_certain_slowdown_below_the_threshold_is_ok(random):
    times = fleet(random, 50, 3, 0.001, slowdown=1.03)
    assert having("ok", times) == list(times)
    assert judge(times, 2).units["0"].verdict == "slow"


def test_many_slow_units_do_not_hide_each_other(random):
    times = fleet(random, 40, 1, 0.01)
    slowed = {name: [2 * own[0]] for name, own in list(times.items())[:20]}
    assert having("slow", times | slowed) == list(slowed)


def test_a_few_disturbed_runs_name_nobody(random):
    times = fleet(random, 100, 4, 0.01)
    times["0"][0] *= 3
    times["1"][:2] = [2.5, 2.6]
    assert having("slow", times) == []
    assert having("unclear", times) == ["1"]


def test_a_fleet_whose_runs_are_often_disturbed_needs_more_evidence(random):
    def disturbed():
        times = random.lognormal(0, 0.01, (200, 2)) * random.choice(
            [1, 1.3], (200, 2), p=[0.9, 0.1]
        )
        return {str(n): own for n, own in enumerate(times.tolist())}

    assert np.mean([bool(having("slow", disturbed())) for _ in range(200)]) <= 0.05


def test_a_slow_unit_whose_runs_vary_widely_is_named(random):
    assert having("slow", fleet(random, 100, 3, 0.01) | {"0": [1.4, 2.0, 3.1]}) == ["0"]


def test_two_single_runs_give_no_interval():
    slower = judge({"a": [1.0], "b": [2.0]}, 5).units["b"]
    assert (slower.verdict, slower.ratio.value, slower.ratio.low) == ("unclear", 2, None)


@pytest.mark.parametrize(("slowdown", "least", "most"), [(1, 0, 0.05), (2, 0.95, 1)])
def test_measuring_two_noisy_nodes_again_holds_the_error_rate(random, slowdown, least, most):
    def is_named():
        full = fleet(random, 2, 6, 0.15, slowdown=slowdown)
        for runs in range(2, 7):
            times = {name: own[:runs] for name, own in full.items()}
            if not suspects(times, 5):
                break
        return bool(having("slow", times, least_runs=2))

    assert least <= np.mean([is_named() for _ in range(400)]) <= most


def test_a_suspect_is_measured_again_and_then_left_alone(random):
    times = fleet(random, 100, 2, 0.005)
    assert suspects(times, 5) == []
    assert suspects(times | {"7": [1.5]}, 5) == ["7"]
    assert having("slow", times | {"7": [1.5]}, least_runs=2) == []
    assert suspects(times | {"7": [1.5, 1.51]}, 5) == []


def test_others_join_a_suspect_until_the_noise_is_known(random):
    again = suspects(fleet(random, 100, 1, 0.005, slowdown=1.5), 5)
    assert (again[0], len(again)) == ("0", 11)
    assert suspects({"a": [1.0], "b": [2.0], "down": []}, 5) == ["a", "b"]
    assert suspects({"a": [1.0], "down": []}, 5) == []
