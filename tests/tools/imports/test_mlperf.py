import json

import pytest

from trainmark.spec.errors import UserError


def line(seconds, key, value=None, **metadata):
    event = {"time_ms": 10**12 + seconds * 1000, "key": key, "value": value, "metadata": metadata}
    return f":::MLLOG {json.dumps(event)}\n"


def log(body, benchmark="resnet"):
    head = line(0, "submission_benchmark", benchmark) + line(0, "global_batch_size", 512)
    stop = line(99, "run_stop", status="success")
    return f"[rank 0] ready\n{head}{line(0, 'run_start')}{body}{stop}"


def epochs(scores, first=1, counted_from=1):
    return "".join(
        line(25 * n, "epoch_start", epoch_num=n + first)
        + line(25 * n + 20, "epoch_stop", epoch_num=n + first)
        + line(25 * n + 22, "eval_accuracy", score, epoch_num=n + counted_from)
        for n, score in enumerate(scores)
    )


def blocks(**count):
    return "".join(
        line(45 * n, "block_start", first_epoch_num=2 * n + 1, **count)
        + line(45 * n + 40, "block_stop", first_epoch_num=2 * n + 1)
        + line(45 * n + 42, "eval_accuracy", score, epoch_num=2 * n + 2)
        for n, score in enumerate([0.4, 0.7])
    )


PLAIN = log(epochs([0.2, 0.4, 0.6, 0.7]))


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        log(epochs([20, 40, 60, 70], first=0, counted_from=0)),
        log(epochs([0.2, 0.4, 0.6, 0.7], first=0)),
        "".join(f"{rank}: {each} INFO\n" for each in PLAIN.splitlines() for rank in (0, 1)),
        log(blocks(epoch_count=2)),
        log(blocks()),
    ],
    ids=["plain", "from 0 in percent", "mixed counts", "two ranks", "blocks", "bare blocks"],
)
def test_epochs_are_timed_without_their_evaluation(read, text):
    record, said = read(text)
    assert (record.history.epoch_s, record.history.val_accuracy[1::2]) == ([20] * 4, [0.4, 0.7])
    assert (record.spec.cell.batch, record.origin.includes_evaluation) == (512, False)
    assert "batch of 512, which is used instead of --set batch=32" in said


def test_a_log_that_counts_samples_needs_the_size_of_an_epoch(read, history):
    body = "".join(
        line(12 * n, "block_start", samples_count=1024 * n)
        + line(12 * n + 10, "block_stop", samples_count=1024 * (n + 1))
        + line(12 * n + 11, "eval_accuracy", 4.5 - n, samples_count=1024 * (n + 1))
        for n in range(3)
    )
    with pytest.raises(UserError, match="--set steps_per_epoch"):
        read(log(body, "llama31_8b"))
    found = history(log(line(0, "train_samples", 2048) + body, "llama31_8b"))
    assert found == history(log(body, "llama31_8b"), "steps_per_epoch=4")
    assert (found.epoch_s, found.val_loss, found.steps) == ([20, 10], [3.5, 2.5], [4, 2])


def test_a_score_that_is_no_accuracy_is_not_shown_as_one(read, history):
    record, said = read(log(epochs([0.3, 0.06]), "rnnt"))
    assert record.history.val_accuracy == [None, None]
    assert "no accuracy in rnnt" in said
    falling = log(epochs([5.5, 3.5]), "new")
    with pytest.raises(UserError, match=r"--set column\.val_loss=eval_accuracy"):
        read(falling)
    assert history(falling, "column.val_loss=eval_accuracy").val_loss == [5.5, 3.5]
    two = log(epochs([{"BBOX": 0.37, "SEGM": 0.33}]), "maskrcnn")
    assert history(two, "column.val_accuracy=eval_accuracy.SEGM").val_accuracy == [0.33]


def test_an_aborted_run_is_warned_of(read):
    assert "aborted" in read(PLAIN.replace("success", "aborted"))[0].warnings[0]


@pytest.mark.parametrize(
    ("text", "cause"), [(PLAIN * 2, "line 21 starts another run"), (PLAIN[:-20], "line 17 is not")]
)
def test_a_joined_or_cut_log_is_refused(read, text, cause):
    with pytest.raises(UserError, match=cause):
        read(text)
