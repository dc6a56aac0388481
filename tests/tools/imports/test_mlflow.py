"""The files in logs/mlflow hold what the Trainer and Lightning logged to MLflow, in the columns of
a chart's download. Beside them are the logs that the same runs wrote without MLflow."""

from dataclasses import replace
from pathlib import Path

import pytest

from trainmark.spec.errors import UserError

LOGS = Path(__file__).parent / "logs/mlflow"
HEADER = "run_id,key,value,step,timestamp\n"


def rows(run="a", stamp=lambda n: 1798365137000 + 2500 * n, step=lambda n: n, first=0.9):
    """As a metric's page writes them: one metric after the other."""
    values = {"loss": [first, 0.5, 0.25], "val_accuracy": [0.5, 0.75, 0.875]}
    return "".join(
        f"{run},{key},{value},{step(n)},{stamp(n)}\n"
        for key, own in values.items()
        for n, value in enumerate(own)
    )


def test_the_trainers_run_reads_as_its_own_state_does(history):
    assert history(LOGS / "trainer.csv") == history(LOGS / "trainer_state.json")


def test_lightnings_run_reads_as_its_own_log_does_and_gains_times(history):
    found = history(LOGS / "lightning.csv")
    assert found.epoch_s == [None, 0.887, 1.001]
    assert replace(found, epoch_s=[None] * 3) == history(LOGS / "lightning-metrics.csv")


def test_steps_that_count_epochs_give_times_for_all_but_the_first(read):
    record, said = read(HEADER + rows() + "a,system/cpu_utilization_percentage,9,70,1798365139000")
    assert record.history.loss == [0.9, 0.5, 0.25]
    assert record.history.epoch_s == [None, 2.5, 2.5]
    assert (record.origin.layout, record.origin.includes_evaluation) == ("mlflow", True)
    assert "Left out: system/*." in said


def test_a_spreadsheets_total_is_no_run(read):
    record, said = read(HEADER + rows() + "Total,,3.775,6,\n")
    assert (record.history.loss, "Left out: line 8." in said) == ([0.9, 0.5, 0.25], True)


def test_one_of_several_runs_is_chosen(history):
    assert history(HEADER + rows() + rows("b", first=2.0), "run=b").loss == [2.0, 0.5, 0.25]


def test_timestamps_that_a_spreadsheet_rounded_give_no_times(read):
    record, said = read(HEADER + rows(stamp=lambda n: "1.79837E+12"))
    assert (record.history.loss, record.history.epoch_s) == ([0.9, 0.5, 0.25], [None] * 3)
    assert "lost their digits" in said


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (HEADER + rows() + rows("b"), "holds 2 runs.*--set run=NAME, from: a, b"),
        (HEADER + rows(step=lambda n: 0), "all its values are at step 0"),
        (HEADER + rows(step=lambda n: 100 * n), "--set steps_per_epoch=N"),
        (HEADER + rows(stamp=lambda n: 1798365137 + n), "line 2: .* not in milliseconds"),
        (HEADER.replace("run_id", "Group") + rows(), "groups of runs"),
    ],
)
def test_what_would_be_a_guess_is_refused(read, text, said):
    with pytest.raises(UserError, match=said):
        read(text)
