"""A quick version of benchmarks/verdicts.py, which sends made-up studies through the analysis."""

import math
import runpy
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from support.records import make_runs, make_study
from support.tables import summary_rows

from trainmark.analysis import verdicts
from trainmark.paths import ASSETS
from trainmark.records.record import Launch
from trainmark.stats.noise import common_variance, pool_of

sim = SimpleNamespace(**runpy.run_path(str(ASSETS / "benchmarks/verdicts.py")))
LEADS = [0.0927, 0.11, 0.1273]


def rates(tries, cells, once=sim.report, **design):
    return sim.rates(partial(once, design=sim.Design(cells, **design)), tries)


@pytest.mark.parametrize(
    ("tries", "cells", "design"),
    [
        (200, 2, {"target": True}),
        (100, 12, {}),
        (100, 12, {"in_turns": False}),
        (100, 12, {"spread": "baseline 5x"}),
        (30, 12, {"plan": "auto", "most_rounds": 8}),
        (30, 12, {"plan": "search", "most_rounds": 6}),
        (20, 100, {}),
    ],
    ids=str,
)
def test_identical_cells_are_seldom_called_different_anywhere(tries, cells, design):
    found = rates(tries, cells, **design)
    # So few tries cannot measure 5%, but they can contradict it.
    assert found["either"] * tries <= stats.binom.ppf(0.95, tries, 0.05)
    assert found["a tie"] <= 0.05


def test_five_percent_for_each_comparison_would_fail_that(monkeypatch):
    monkeypatch.setattr(verdicts.Verdicts, "_share", lambda self, pair: 0.05)
    assert rates(50, 12)["either"] > 0.2


@pytest.mark.parametrize(("tries", "cells"), [(50, 12), (10, 100)])
def test_three_repeats_find_the_cell_that_is_a_fifth_faster(tries, cells):
    found = rates(tries, cells, gain=1.2)
    assert min(found["marked faster"], found["named the best"]) >= 0.8


def test_compare_seldom_sees_a_change_and_finds_a_real_one():
    assert rates(60, 12, sim.comparison, spread="1x to 10x")["a difference"] <= 0.05
    assert rates(30, 12, sim.comparison, gain=1 / 1.2)["regression found"] >= 0.9


def test_decided_comparisons_leave_their_error_to_the_rest(tmp_path):
    def verdict(others_ms):
        # Its log-ratios give t = 11 on two degrees of freedom: p = 0.008. Turns keep it unpooled.
        records = make_runs([10] * 3) + make_runs([10 / math.exp(x) for x in LEADS], device="gpu")
        for n in range(8):
            apart = {"network": f"net{n}", "launch": Launch("first", turns=str(n))}
            records += make_runs([10] * 3, **apart) + make_runs(others_ms, device="gpu", **apart)
        folder = make_study(tmp_path / str(others_ms[0]), records, baseline={"device": "cpu"})
        return summary_rows(folder)["mlp-gpu-b32"].verdict

    assert verdict([5, 5.01, 4.99]) == "faster"
    assert verdict([9, 10, 11]) == "no clear difference"


def test_a_pool_holds_the_variances_of_pairs_and_of_cells():
    logs = np.random.default_rng(0).normal(0, 0.02, (12, 5)) + np.arange(5) + np.arange(12)[:, None]
    left = logs - logs.mean(axis=0) - logs.mean(axis=1, keepdims=True) + logs.mean()
    pool = pool_of(logs)
    assert pool.of_cells == pytest.approx(left.var(axis=1, ddof=1) * 12 / 11)
    assert pool.common.value == pytest.approx(2 * (left**2).sum() / 44, rel=0.15)


@pytest.mark.parametrize("freedom", [1, 4])
def test_the_fit_recovers_how_unlike_the_variances_are(freedom):
    values = 0.3 * stats.f.rvs(2, freedom, size=5000, random_state=0)
    found = common_variance(values, np.full(5000, 2.0), 5000)
    assert found == pytest.approx((0.3, freedom), rel=0.1)
