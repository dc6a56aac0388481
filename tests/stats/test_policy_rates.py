"""A quick version of benchmarks/policies.py, which drives the policies' own decisions."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest

from trainmark.paths import ASSETS
from trainmark.stats import race, sequential
from trainmark.stats.intervals import Estimate

sim = SimpleNamespace(**runpy.run_path(str(ASSETS / "benchmarks/policies.py")))


def test_the_looks_spend_the_error_and_no_more():
    assert sum(1 - sequential.confidence_at(n) for n in sequential.SHARES) == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (0.985, 1.015, "same"),
        (1.001, 1.015, "same"),
        (1.001, 1.03, "faster"),
        (0.9, 0.999, "slower"),
        (0.97, 1.01, "not settled"),
    ],
)
def test_an_interval_gives_its_verdict(low, high, verdict):
    assert sequential.verdict(Estimate((low * high) ** 0.5, low, high, 5), 0.02) == verdict


@pytest.mark.parametrize("noise", [sim.in_turns(0.015), sim.IN_SEQUENCE], ids=["turns", "sequence"])
def test_identical_cells_are_seldom_called_different(noise):
    rates = sim.averages(lambda random: sim.compare(random, noise, 1, 60), 2000)
    assert rates["faster"] + rates["slower"] <= 0.05
    assert rates["covers"] >= 0.94


def test_looking_after_every_round_with_plain_intervals_would_fail_that(monkeypatch):
    monkeypatch.setattr(sequential, "SHARES", dict.fromkeys(range(3, 61), 1.0))
    rates = sim.averages(lambda random: sim.compare(random, sim.IN_SEQUENCE, 1, 60), 200)
    assert rates["faster"] + rates["slower"] > 0.15


@pytest.mark.parametrize(("truth", "verdict"), [(1, "same"), (1.03, "faster")])
def test_eleven_rounds_resolve_two_percent_under_one_percent_of_noise(truth, verdict):
    rates = sim.averages(lambda random: sim.compare(random, sim.in_turns(0.01), truth, 11), 500)
    assert rates[verdict] >= 0.95


def test_a_search_keeps_the_best_for_a_third_of_the_grids_time():
    noise = sim.in_turns(0.015)
    rates = sim.averages(lambda random: sim.search(random, noise, sim.made_up_grid(random)), 300)
    assert min(rates["best kept"], rates["winner within 2%"], rates["finished"]) >= 0.95
    assert rates["mean runs"] <= rates["mean runs of the full grid"] / 3


def test_a_search_keeps_the_best_even_of_cells_that_are_all_but_equal():
    speeds = np.append(np.ones(47), 1.001)
    rates = sim.averages(lambda random: sim.search(random, sim.IN_SEQUENCE, speeds, 4), 200)
    assert rates["best kept"] >= 0.95


def test_one_stall_does_not_put_a_cell_out_of_the_race():
    scores = np.random.default_rng(0).normal(0, 0.003, (30, 3))
    scores[0, 1] -= 0.15
    scores[1] -= 0.2
    ranking = race.ranking(scores, 0.02)
    assert 0 in ranking.racing
    assert 1 not in ranking.tied
