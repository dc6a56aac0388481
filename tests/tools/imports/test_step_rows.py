"""Lightning's metrics.csv, timm's summary.csv, and tables like them."""

import json

import pytest

from trainmark.analysis.run import measure
from trainmark.spec.errors import UserError

HEADER = "epoch,step,train_loss,val_acc\n"
FIRST, SECOND = "0,4,3,\n0,9,2,\n0,9,,0.5\n", "1,14,2,\n1,19,1,\n1,19,,0.75\n"
STEPS = {
    "as Lightning writes it": HEADER + FIRST + SECOND,
    "with a test afterwards": "epoch,step,train_loss,val_acc,test_acc\n"
    + (FIRST + SECOND).replace("\n", ",\n")
    + "2,20,,,0.6\n",
    "with a validation afterwards": HEADER + FIRST + SECOND + "2,20,,0.6\n",
    "resumed": HEADER + FIRST + "1,14,9,\n1,19,9,\n" + SECOND,
    "last first": HEADER + "".join(reversed((FIRST + SECOND).splitlines(keepends=True))),
    "with means of its own": "val/acc;loss_step;step;loss_epoch;epoch\n"
    ";9;4;;0\n50;;9;;0\n;;9;2,5;0\n;9;14;;1\n75;;19;;1\n;;19;1,5;1\n",
    "with steps that restart": "epoch,batch,loss,Accuracy/val\n"
    "1,1,3,\n1,2,2,.5\n2,1,2,\n2,2,1,.75\n",
    "with epochs as progress": "epoch,step,loss,eval_acc\n"
    ".5,5,3,\n1,10,2,.5\n1.5,15,2,\n2,20,1,.75\n",
    "as JSON": json.dumps(
        [
            {"epoch": epoch, "global_step": 10 * epoch + 9, name: value}
            for epoch, pair in enumerate([(2.5, 0.5), (1.5, 0.75)])
            for name, value in zip(["loss", "val_acc"], pair, strict=True)
        ]
    ),
}


@pytest.mark.parametrize("how", STEPS)
def test_steps_come_to_a_mean_loss_and_the_last_validation(history, how):
    found = history(STEPS[how])
    assert (found.loss, found.val_accuracy) == ([2.5, 1.5], [0.5, 0.75])
    assert found.steps == [None, None]


def test_a_column_may_say_which_rows_are_of_validation(history):
    found = history("epoch,phase,loss\n0,train,2.5\n0,val,2.6\n1,train,1.5\n1,val,1.7\n")
    assert (found.loss, found.val_loss) == ([2.5, 1.5], [2.6, 1.7])


def test_a_learning_rate_without_an_epoch_belongs_to_the_one_that_follows(read):
    text = (
        "epoch,lr-Adam/pg1,lr-Adam/pg2,step,loss\n,0.1,1,0,\n0,,,9,2.5\n,0.05,1,10,\n1,,,19,1.5\n"
    )
    record, said = read(text)
    assert (record.history.learning_rate, said) == ([0.1, 0.05], "Left out: lr-Adam/pg2.")


def test_a_test_is_the_last_epochs_if_there_was_no_validation(history):
    found = history("epoch,step,loss,test_acc\n0,4,3,\n0,9,2,\n1,19,1,\n2,20,,0.6\n")
    assert found.val_accuracy == [None, 0.6]


def test_a_second_run_in_a_table_of_steps_is_refused(read):
    with pytest.raises(UserError, match="start again at line 8"):
        read(HEADER + FIRST + SECOND + FIRST)


def test_steps_without_epochs_need_their_number(read, history):
    text = "step,loss,val_acc\n5,3,\n10,2,\n10,,0.5\n15,2,\n20,1,\n20,,0.75\n"
    with pytest.raises(UserError, match="--set steps_per_epoch=N"):
        read(text)
    assert history(text, "steps_per_epoch=10").loss == [2.5, 1.5]
    assert "steps_per_epoch" in read("step,loss\n10,2.5\n20,1.5\n")[1]


def test_times_within_an_epoch_are_asked_about(read, history):
    text = "epoch,step,loss,time\n0,4,3,2\n0,9,2,5\n1,14,2,7\n1,19,1,9\n"
    with pytest.raises(UserError, match="--set times="):
        read(text)
    answers = {"cumulative": [5, 4], "each": [7, 16], "ignore": [None, None]}
    assert {answer: history(text, f"times={answer}").epoch_s for answer in answers} == answers


def test_an_epoch_that_was_cut_short_is_not_in_the_median(read):
    text = "epoch,step,time\n0,5,9\n0,10,9\n1,15,2\n1,20,2\n2,25,2\n"
    run = measure(read(text, "times=each")[0])
    assert (run.epoch_s, run.train_s) == (4, 24)


def test_only_a_loss_that_ends_as_nan_has_diverged(read):
    assert read(HEADER + FIRST + "1,14,nan,\n1,19,1,\n")[0].status == "ok"
    assert read(HEADER + FIRST + "1,14,1,\n1,19,nan,\n")[0].status == "diverged"


TIMM = "epoch,train_loss,eval_loss,eval_top1,eval_top5,lr\n"
EPOCHS = ["0,4.5,4.1,0.8,5.5,0.1\n", "1,3.5,3.1,20.5,50,0.1\n", "2,2.5,2.1,45.25,80,0.01\n"]


@pytest.mark.parametrize(
    "text",
    [
        TIMM + "".join(EPOCHS),
        TIMM.upper() + TIMM.join(EPOCHS),
        TIMM + "".join(EPOCHS[:2]) + "2,9,9,9,9,0.1\n3,8,8,8,8,0.1\n" + TIMM + EPOCHS[2],
        TIMM + EPOCHS[0] + "1,3.5,0.1\n" + EPOCHS[2],
        "epoch,train_loss,lr\n0,4.5,0.1\n1,3.5,0.1\n" + EPOCHS[2],
        TIMM + EPOCHS[2],
        (TIMM + "".join(EPOCHS)).replace(",", ";"),
    ],
    ids=["plain", "headers", "resumed", "skipping", "late", "a new folder", "semicolons"],
)
def test_timm_gives_its_evaluation_as_a_fraction(history, text):
    found = history(text)
    assert (found.val_accuracy[2:], found.val_loss[2:]) == ([0.4525], [2.1])
    assert found.learning_rate[2] == 0.01
    assert 0.1 not in found.val_loss
