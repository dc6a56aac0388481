import json
import random

import pytest
import yaml
from support.made_up_runs import RUN_S, MadeUpRuns
from support.records import make_fingerprint, make_history

from trainmark.analysis.search import FIRST_FRESH, search_paragraphs, winning_yaml
from trainmark.report.outputs import best_file, write_best
from trainmark.spec.errors import UserError
from trainmark.study.load import load_config
from trainmark.workflow.planning import make_plan

SEARCH = {"search": "throughput", "repeats": 3, "baseline": {"batch": 10}}
SPEEDS = {10: 100, 20: 200, 30: 300, 40: 400, 50: 500, 60: 900, 70: 1000, 80: 1003}
GRID = {"batch": list(SPEEDS)}
FRESH = [FIRST_FRESH + n for n in range(3)]


def curve(**changes):
    return MadeUpRuns(lambda spec: SPEEDS[spec.cell.batch], **{"noise": 0.008} | changes)


def best(here, summary):
    write_best(summary, here.study)
    return json.loads(best_file(here.study).read_text())


def at_the_top(outcome):
    return sorted(cell["batch"] for cell in [outcome["best"], *outcome["tied"]])


def test_it_drops_the_slow_cells_races_the_close_ones_and_times_the_winner_afresh(study):
    here, runs = study(GRID, **SEARCH), curve()
    summary = runs.invoke()
    outcome = best(here, summary)
    assert (at_the_top(outcome), outcome["finished"]) == ([70, 80], True)
    assert runs.repeats(batch=20) == [0]
    assert runs.repeats(batch=10) == [0, *FRESH]
    assert len(runs.repeats(batch=60)) < min(len(runs.repeats(batch=n)) for n in (70, 80))
    assert runs.repeats(batch=outcome["best"]["batch"])[-3:] == FRESH
    assert outcome["gain"]["low"] < 10 < outcome["gain"]["high"]
    said = " ".join(search_paragraphs(summary))
    assert f"chose mlp, cpu, batch {outcome['best']['batch']}. Timed afresh in 3 runs" in said
    assert "times as fast as its baseline, mlp, cpu, batch 10." in said
    assert f"worse: mlp, cpu, batch {outcome['tied'][0]['batch']}." in said
    assert not [caution for row in summary.rows for caution in row.cautions]


def test_luck_in_the_race_is_not_in_the_winners_figure(study):
    here = study({"batch": [10, 20]}, **SEARCH)
    in_the_race, afresh = {10: 100, 20: 1000}, {10: 100, 20: 200}
    runs = MadeUpRuns(lambda s: (in_the_race if s.repeat < FIRST_FRESH else afresh)[s.cell.batch])
    assert best(here, runs.invoke())["gain"]["value"] == pytest.approx(2, rel=0.02)


def test_with_automatic_repeats_the_gain_is_timed_until_it_is_settled(study):
    here = study({"batch": [10, 20]}, **SEARCH | {"repeats": "auto"})
    runs = MadeUpRuns(lambda spec: 1000 + 4 * spec.cell.batch, noise=0.015)
    gain = best(here, runs.invoke())["gain"]
    assert gain["runs"] > 3
    assert gain["low"] > 1


@pytest.mark.parametrize("from_repeat", [0, 1, FIRST_FRESH])
@pytest.mark.parametrize(
    ("fault", "why"),
    [({"status": "invalid"}, "invalid"), ({"fingerprint": make_fingerprint(2)}, "audit")],
)
def test_the_fastest_cell_cannot_win_if_it_is_wrong(study, fault, why, from_repeat):
    here = study({"jit": [False, True]}, search="throughput", baseline={"jit": False})
    runs = MadeUpRuns(
        lambda spec: 1000 + 1000 * spec.cell.jit,
        lambda spec: fault if spec.cell.jit and spec.repeat >= from_repeat else {},
    )
    outcome = best(here, runs.invoke())
    assert (outcome["best"]["jit"], outcome["tied"], outcome["finished"]) == (False, [], True)
    assert why in outcome["cannot_win"][0]["why"]


def test_time_to_target_passes_over_a_fast_cell_that_misses_it(study):
    here = study(
        {"batch": [10, 50, 80]}, target_accuracy=0.8, **SEARCH | {"search": "time_to_target"}
    )
    misses = {"history": make_history(3, 1, 0.001, best=0.5)}
    outcome = best(here, curve(changes=lambda s: misses if s.cell.batch == 80 else {}).invoke())
    assert (at_the_top(outcome), outcome["quantity"]) == ([50], "time_to_target_s")
    assert outcome["cannot_win"][0]["why"] == "a run did not reach the target"


def test_a_target_that_nothing_reaches_has_no_winner(study):
    here = study({"batch": [10, 20]}, target_accuracy=0.99, search="time_to_target")
    summary = curve().invoke()
    assert best(here, summary)["best"] is None
    assert search_paragraphs(summary)[0] == "The search for time to target has no winner."


def test_cost_weighs_speed_against_price(study):
    devices = {name: {"kind": "cpu", "price_per_hour": p} for name, p in {"a": 9, "b": 1}.items()}
    here = study({"device": ["a", "b"]}, devices, search="cost", repeats=3)
    summary = MadeUpRuns(lambda spec: {"a": 3000, "b": 1000}[spec.cell.device]).invoke()
    outcome = best(here, summary)
    assert (outcome["best"]["device"], outcome["quantity"]) == ("b", "cost_per_million_samples")
    assert outcome["figure"]["low"] < 1e6 / 1000 / 3600 < outcome["figure"]["high"]


def test_the_largest_batch_can_win(study):
    here = study({"batch": [10, "max"]}, **SEARCH)
    oom = {"status": "oom"}
    runs = MadeUpRuns(lambda s: s.cell.batch, lambda s: oom if s.cell.batch > 64 else {})
    assert at_the_top(best(here, runs.invoke())) == [50]


def test_its_yaml_sets_the_winner_and_nothing_else(study):
    axes = {"batch": [10, 20], "env.PLACES": [None, "a,b"], "optimizer.drop_after": [[1, 2]]}
    here = study(axes, search="throughput")
    summary = MadeUpRuns(lambda spec: spec.cell.batch / (1 + len(spec.cell.environment))).invoke()
    winner = best(here, summary)["best"]
    study(yaml.safe_load(winning_yaml(summary))["grid"])
    summary = MadeUpRuns().invoke()
    assert [row.of.cell.levels for row in summary.rows] == [winner]
    write_best(summary, here.study)
    assert not best_file(here.study).exists()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("budget", [6, 60])
def test_killed_at_random_it_repeats_no_run_and_keeps_to_its_budget(study, budget, seed):
    here, whole = study(GRID, budget_minutes=budget, **SEARCH), curve()
    expected = best(here, whole.invoke())
    study(GRID, budget_minutes=budget, epochs=2, **SEARCH)
    killed, chance, made = curve(), random.Random(seed), -1
    while made < (made := len(killed.made)):
        summary = killed.invoke(killed_after=chance.randint(1, 7))
    assert sorted((s.cell.name, s.repeat) for s in killed.made) == sorted(
        (s.cell.name, s.repeat) for s in whole.made
    )
    assert len(killed.made) * RUN_S <= 60 * budget
    assert best(here, summary) == expected


def test_a_short_budget_still_times_the_leader_afresh_and_a_longer_one_goes_on(study):
    here, runs = study(GRID, budget_minutes=5, **SEARCH), curve()
    summary = runs.invoke()
    outcome = best(here, summary)
    assert (outcome["finished"], outcome["figure"]["runs"]) == (False, 3)
    assert {70, 80} <= set(at_the_top(outcome))
    assert "raise budget_minutes" in search_paragraphs(summary)[-1]
    study(GRID, budget_minutes=60, **SEARCH)
    assert best(here, runs.invoke())["finished"]


@pytest.mark.parametrize(
    ("search", "message"),
    [("time_to_target", "needs a target"), ("cost", "price_per_hour of device 'cpu'")],
)
def test_a_search_for_what_is_not_measured_is_refused(study, search, message):
    study(GRID, search=search)
    with pytest.raises(UserError, match=f"study 'tiny', search: .*{message}"):
        make_plan(load_config())


def test_a_rehearsal_runs_each_cell_once(study):
    study({"batch": [10, "max"]}, budget_minutes=0.01, **SEARCH)
    (planner,) = (plan := make_plan(load_config(overrides={"rehearse": True}))).planners
    assert [run.repeat for run in plan.studies[0].pending()] == [0, 0]
    assert not planner.study.is_sequential
