"""Tables that look like one run's epochs and are not, and their twins that are."""

import json
import random

import pytest

from trainmark.analysis.run import measure
from trainmark.spec.errors import UserError

KERAS = "epoch,acc,loss,lr,val_acc,val_loss\n0,0.5,1.2,0.1,0.4,1.3\n1,0.6,0.9,0.1,0.5,1.1\n"


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (KERAS + "2,0.7,0.8,0.6,0.9\n3,0.8,0.7,0.7,0.8\n", 4),
        (KERAS + "0,0.7,0.8\n", 4),
        (KERAS + "2,0.8,0.9\n3,0.7,0.8\n4,0.8,0.6,0.1,0.7,0.7\n", 4),
        ("loss;val_loss;epoch\n2,5;2,6;1\n1,5;1,7;2\n1,4;1,6;3\n1,2;1,5;4;0,1\n", 5),
        ("acc\tloss\tval_loss\n0.5\t2.5\t2.6\n1.5\t1.7\n1.2\t1.6\n", 3),
        (KERAS + "2,0.7,0.8,0.1,0.9,0.6,0.9,0.95\n", 4),
        ("epoch,loss\n0,2.5\n1,0.5,1.5\n2,0.6,1.2\n", 3),
        (KERAS + "epoch,loss,acc,lr,val_loss,val_acc\n2,0.8,0.7,0.1,0.9,0.6\n", 4),
    ],
)
def test_an_appended_run_with_other_columns_is_refused_at_its_line(read, text, line):
    with pytest.raises(UserError, match=f"line {line} .*appended") as caught:
        read(text)
    assert "decimal" not in str(caught.value)


def test_rows_that_only_lack_their_last_values_are_padded(history):
    sparse = "epoch,loss,val_loss\n0,3.5\n1,2.5,2.6\n2,1.5\n3,1.2,1.4\n4,1.1\n"
    assert history(sparse).val_loss == [None, 2.6, None, 1.4, None]
    assert history("epoch,loss,note\n0,2.5,warm\n1,1.5\n2,1.2\n").loss == [2.5, 1.5, 1.2]
    assert history(KERAS + "2,0.7,0.8,0.1\n", "short_rows=pad").val_loss == [1.3, 1.1, None]


def timed(header, times):
    return f"{header},epoch,loss\n" + "".join(f"{t},{n},0.5\n" for n, t in enumerate(times))


@pytest.mark.parametrize(
    ("header", "times", "epoch_s"),
    [
        ("elapsed", [40, 43, 46.1, 49, 52], 3),
        ("Time (s)", [300, 305, 310], 5),
        ("seconds", [900, 904, 913, 917, 922, 927], 5),
        ("elapsed_s", [60, 62], 2),
        ("elapsed", [8, 16, 24, 32, 8.5, 16.5, 24.5], 8),
        ("time", [30, 60, 30, 60, 90, 30, 60], 30),
        ("train_time", [50, 52, 54, 56, 58, 49, 51, 53], 2),
        ("time", [11, 10, 20, 30, 40], 10),
    ],
)
def test_a_clock_is_asked_about_though_it_starts_slowly_or_again(read, header, times, epoch_s):
    with pytest.raises(UserError, match="--set times=cumulative"):
        read(timed(header, times))
    assert measure(read(timed(header, times), "times=cumulative")[0]).epoch_s == epoch_s
    assert read(timed(header, times), "times=each")[0].history.epoch_s == times


def test_times_that_scatter_are_those_of_single_epochs(history):
    noise = random.Random(0)
    for length in [2, 3, 4, 8, 20, 100] * 10:
        times = [45, *(round(noise.gauss(20, 1), 2) for _ in range(length - 1))]
        assert history(timed("time", times)).epoch_s == times


@pytest.mark.parametrize(
    "text",
    [
        "name,lr,loss,val_acc\nred-1,0.1,0.5,0.8\nblue-2,0.01,0.7,0.7\n",
        "val_acc;Batch size;time\n81%;32;300\n76%;64;200\n80%;128;150\n",
        "backbone,loss\nresnet,0.5\nvit,0.4\n",
        "trial_id,epochs,val_loss\n1,10,0.5\n2,10,0.4\n",
        "seed,epoch,loss\n0,0,2.5\n0,1,1.5\n1,0,2.4\n1,1,1.4\n",
        json.dumps([{"params.dropout": p, "loss": 0.5} for p in (0.1, 0.2)]),
    ],
)
def test_a_table_of_runs_is_refused(read, text):
    with pytest.raises(UserError, match=r"table of runs.*one_run=true"):
        read(text)


def test_one_run_may_have_columns_that_a_sweep_has(history):
    assert history("run,batch_size,loss\na,32,2.5\na,32,1.5\n").loss == [2.5, 1.5]
    assert history("epoch,batch_size,loss\n0,32,2.5\n1,64,1.5\n").loss == [2.5, 1.5]
    assert history("batch_size,loss\n32,2.5\n64,1.5\n", "one_run=true").loss == [2.5, 1.5]


@pytest.mark.parametrize(
    "text",
    [
        "epoch,loss,val_acc\n0,3.5,NA\n1,2.5,0.7\n2,1.5,NA\n",
        "val_top1;epoch;loss\n;1;3,5\n70;2;2,5\n;3;1,5\n",
        '{"loss": [3.5, 2.5, 1.5], "val_accuracy": [null, 0.7, null]}',
    ],
)
def test_a_validation_before_the_last_epoch_is_kept(history, text):
    assert history(text).val_accuracy == [None, 0.7, None]


def test_a_repeated_epoch_is_asked_about_and_then_the_later_rows_count(read):
    text = "epoch,loss\n0,4.5\n1,3.5\n2,2.5\n3,2.2\n2,2.4\n"
    with pytest.raises(UserError, match="--set resumed=true"):
        read(text)
    record, said = read(text, "resumed=true")
    assert record.history.loss == [4.5, 3.5, 2.4]
    assert "line 4 to line 5" in said


def test_the_plainer_of_two_names_is_read_and_the_other_is_named(read):
    record, said = read("epoch,eval_loss,val_loss\n0,2.5,1.5\n")
    assert (record.history.val_loss, said) == ([1.5], "Left out: eval_loss.")
