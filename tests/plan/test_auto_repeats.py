import re

import pytest
from support.made_up_runs import RUN_S, MadeUpRuns

from trainmark.report.tables.display import summary_table
from trainmark.spec.errors import UserError
from trainmark.stats.intervals import geometric_mean
from trainmark.stats.sequential import SHARES
from trainmark.study.load import load_config
from trainmark.workflow.planning import make_plan

AUTO = {"repeats": "auto", "baseline": {"batch": 10}}


def by_batch(summary):
    return {row.of.cell.batch: row for row in summary.rows}


def speeds(noise=0.007, **changes):
    known = {20: 2000, 40: 500}
    return MadeUpRuns(lambda spec: known.get(spec.cell.batch, 1000), noise=noise, **changes)


def test_only_the_cells_that_are_not_settled_get_more_rounds_and_their_baseline_too(study):
    study({"batch": [10, 20, 30, 40]}, **AUTO)
    runs = speeds()
    summary = runs.invoke()
    verdicts = {batch: row.verdict for batch, row in by_batch(summary).items()}
    assert verdicts == {10: "baseline", 20: "faster", 30: "same", 40: "slower"}
    assert runs.repeats(batch=20) == runs.repeats(batch=40) == [0, 1, 2]
    assert runs.repeats(batch=30) == runs.repeats(batch=10)
    assert len(runs.repeats(batch=30)) in set(SHARES) - {3}
    assert by_batch(summary)[30].speedup_notes == ["the same within 2%"]
    assert any(note.startswith("= The same") for note in summary_table(summary).notes)
    made = len(runs.made)
    runs.invoke()
    assert len(runs.made) == made


def test_the_tables_hold_the_wider_intervals_of_the_rule(study):
    study({"batch": [10, 20]}, **AUTO)
    rows = by_batch(speeds().invoke())
    top, bottom = ([run.samples_per_s for run in rows[batch].of.runs] for batch in (20, 10))
    plain = geometric_mean([a / b for a, b in zip(top, bottom, strict=True)])
    assert rows[20].speedup.ratio.value == pytest.approx(plain.value)
    assert rows[20].speedup.ratio.margin > 3 * plain.margin
    assert rows[20].samples_per_s.margin > 3 * geometric_mean(top).margin


def test_a_spent_budget_leaves_it_not_settled_with_the_time_that_would_settle_it(study):
    study({"batch": [10, 30]}, budget_minutes=4.5, **AUTO)
    runs = speeds(noise=0.03)
    row = by_batch(runs.invoke())[30]
    assert len(runs.made) == 12  # a seventh round would end after 4.67 minutes
    assert row.verdict == "not settled"
    (said,) = [each.finding for each in row.cautions if "not settled" in each.finding]
    rounds, minutes = map(int, re.search(r"about (\d+) more, or (\d+) minutes", said).groups())
    assert minutes == round(rounds * 2 * RUN_S / 60)
    study({"batch": [10, 30]}, budget_minutes=600, **AUTO)
    assert by_batch(runs.invoke())[30].verdict == "same"


def test_a_kill_between_two_looks_changes_nothing(study):
    study({"batch": [10, 30]}, **AUTO)
    whole, killed = speeds(), speeds()
    whole.invoke()
    study({"batch": [10, 30]}, epochs=2, **AUTO)
    for _ in whole.made:
        killed.invoke(killed_after=1)
    assert killed.repeats(batch=30) == killed.repeats(batch=10) == whole.repeats(batch=30)


def test_a_cell_that_is_added_later_is_paired_with_new_runs_of_the_baseline(study):
    study({"batch": [10, 40]}, **AUTO)
    runs = speeds()
    runs.invoke()
    study({"batch": [10, 20, 40]}, **AUTO)
    row = by_batch(runs.invoke())[20]
    assert runs.repeats(batch=20) == [3, 4, 5]
    assert (row.verdict, row.speedup_notes) == ("faster", [])


@pytest.mark.parametrize("failing", [10, 30])
def test_a_side_that_does_not_train_is_not_run_for_ever(study, failing):
    study({"batch": [10, 30]}, **AUTO)
    runs = speeds(changes=lambda spec: {"status": "oom"} if spec.cell.batch == failing else {})
    runs.invoke()
    assert len(runs.made) == 6


def test_without_a_baseline_it_resolves_the_step_time_itself(study):
    study({}, repeats="auto", resolution=0.1)
    (row,) = MadeUpRuns().invoke().rows
    assert row.step_ms.n > 3
    assert row.step_ms.margin <= 0.1


def test_remeasure_leaves_no_old_round_in_the_tables(study):
    study({"batch": [10, 30]}, **AUTO)
    speeds().invoke()
    study({"batch": [10, 30]}, remeasure=True, **AUTO)
    row = by_batch(MadeUpRuns(lambda spec: 100 * spec.cell.batch).invoke())[30]
    assert row.speedup.ratio.value == pytest.approx(3, rel=0.02)


def test_fixed_repeats_keep_to_a_budget_and_use_a_stated_resolution(study):
    study({"batch": [10, 30]}, baseline={"batch": 10}, repeats=9, budget_minutes=3, resolution=0.1)
    row = by_batch(speeds().invoke())[30]
    assert (row.step_ms.n, row.verdict) == (4, "same")
    assert any("raise budget_minutes" in caution.advice for caution in row.cautions)
    assert "The budget allows no more" in make_plan(load_config()).studies[0].cells[0].reason


@pytest.mark.parametrize("length", [{"epochs": None, "seconds": 55}, {"timed_seconds": 55}])
def test_a_budget_too_small_for_one_round_is_refused_with_the_time_needed(study, length):
    study({"batch": [10, 20, 30]}, budget_minutes=2, **length, **AUTO)
    with pytest.raises(UserError, match=r"3 cells needs at least 3 minutes\. Raise it to 3 or"):
        make_plan(load_config())
    assert make_plan(load_config(), cluster=True).studies[0].pending()
