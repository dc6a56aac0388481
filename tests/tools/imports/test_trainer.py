import json

import pytest

from trainmark.analysis.run import measure
from trainmark.spec.errors import UserError


def log(steps, every=5, score="eval_accuracy"):
    """Epochs of ten steps."""
    entries = []
    for step in range(every, steps + 1, every):
        at = {"epoch": step / 10, "step": step}
        entries += [at | {"loss": 10 / step}, at | {score: step / 100, "eval_runtime": 1.0}]
    return entries


def summary(steps, seconds, **changes):
    ended = {"epoch": steps / 10, "step": steps, "train_runtime": seconds}
    return [ended | {"train_steps_per_second": round(steps / seconds, 3)} | changes]


def state(entries):
    return json.dumps({"global_step": 1, "log_history": entries}, indent=2)


@pytest.mark.parametrize(
    ("text", "epochs", "accuracy", "epoch_s", "train_s"),
    [
        (state(log(20) + summary(20, 60)), 2, 0.2, 30, 60),
        (state(log(30, every=10) + summary(30, 90)), 3, 0.3, 30, 90),
        (state(log(25) + summary(25, 75)), 3, 0.25, 30, 75),
        (state(log(10) + summary(10, 30)), 1, 0.1, 30, 30),
        (state(log(5) + summary(5, 15)), 1, 0.05, None, 15),
        (state(log(25)), 3, 0.25, None, None),
        (json.dumps(log(20) + summary(20, 60)), 2, 0.2, 30, 60),
        (state(log(40) + summary(40, 60, train_steps_per_second=0.333)), 4, 0.4, 30, None),
        (state(log(40) + summary(40, 60, train_loss=0.15)), 4, 0.4, None, None),
    ],
    ids=["steps", "epochs", "2.5", "1", "0.5", "checkpoint", "alone", "resumed", "resumed in v4"],
)
def test_a_state_gives_its_epochs_and_time(read, text, epochs, accuracy, epoch_s, train_s):
    run = measure(read(text)[0])
    assert (len(run.record.history.loss), run.accuracy) == (epochs, accuracy)
    assert (run.epoch_s, run.train_s) == pytest.approx((epoch_s, train_s))


def test_a_logged_loss_counts_for_the_steps_that_it_covers(history):
    entries = [{"epoch": 0.1, "step": 1, "loss": 11}, {"epoch": 1, "step": 10, "loss": 1}]
    assert history(state(entries)).loss == [2]


def test_the_training_loss_is_the_last_that_was_logged(read):
    entries = [{"epoch": 2.5, "step": 25, "loss": 0.9}, {"epoch": 5, "step": 50, "loss": 0.3}]
    assert measure(read(state(entries + summary(60, 12, train_loss=0.55)))[0]).train_loss == 0.3


def test_another_metric_is_named_and_can_be_chosen(read, history):
    text = state(log(20, score="eval_f1"))
    assert "eval_f1" in read(text)[1]
    assert history(text, "column.val_accuracy=eval_f1").val_accuracy == [0.1, 0.2]


def test_the_best_models_evaluation_does_not_replace_the_last_epochs(read):
    best = [{"epoch": 2, "step": 20, "eval_accuracy": 0.9}]
    record, said = read(state(log(20) + summary(20, 60) + best))
    assert record.history.val_accuracy == [0.1, 0.2]
    assert "entry 10 (an evaluation after training)" in said


def test_a_batch_that_its_speeds_contradict_is_remarked_on(read):
    assert "averages 16" in read(state(log(20) + summary(20, 10, train_samples_per_second=32)))[1]
    assert "averages" not in read(state(log(20) + summary(20, 10, train_samples_per_second=62)))[1]


@pytest.mark.parametrize("order", [1, -1])
def test_the_checkpoints_of_a_run_are_no_repeats_of_it(runs_after, order):
    states = [state(log(steps)) for steps in (10, 15, 20, 25)] + [state(log(25) + summary(25, 75))]
    for _ in range(2):
        (run,) = runs_after(*states[::order])
        assert (run.train_s, run.record.spec.repeat) == (75, 0)


@pytest.mark.parametrize(("entries", "cause"), [([], "is empty"), ([{"loss": 1}], "has no step")])
def test_a_state_without_steps_is_refused(read, entries, cause):
    with pytest.raises(UserError, match=cause):
        read(state(entries))
