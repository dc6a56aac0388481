"""What the real tools wrote imports with the figures that they reported. See logs/remake.py."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from trainmark.analysis.run import measure
from trainmark.spec.errors import UserError

LOGS = Path(__file__).with_name("logs")
REPORTED = json.loads((LOGS / "reported.json").read_text())


@pytest.mark.parametrize("source", ["trainer_state.json", "events"])
@pytest.mark.parametrize("name", ["epochs", "steps", "defaults", "resumed"])
def test_transformers(read, name, source):
    run = measure(read(LOGS / f"trainer-{name}" / source)[0])
    said, history = REPORTED[f"trainer-{name}"], run.record.history
    assert (run.accuracy, run.loss) == pytest.approx((said["eval_accuracy"], said["eval_loss"]))
    assert len(history.loss) == 3
    if name == "resumed":  # half-way through the second epoch
        assert history.epoch_s == [None, None, pytest.approx(said["train_runtime"] / 1.5)]
    else:
        assert (run.train_s, run.epoch_s * said["epoch"]) == pytest.approx(
            [said["train_runtime"]] * 2
        )
    if name == "epochs":
        assert sum(history.loss) / 3 == pytest.approx(said["train_loss"])


def test_a_checkpoint_gives_way_to_the_end_of_its_run(runs_after):
    (run,) = runs_after(LOGS / "trainer-epochs/checkpoint-12/trainer_state.json")
    assert run.record.history.steps == [8, 4]
    (run,) = runs_after(LOGS / "trainer-epochs/trainer_state.json")
    assert run.train_s == pytest.approx(REPORTED["trainer-epochs"]["train_runtime"])


@pytest.mark.parametrize("source", ["metrics.csv", "events"])
@pytest.mark.parametrize(("name", "mark"), [("plain", "_"), ("slashes", "/")])
def test_lightning(read, name, mark, source):
    run = measure(read(LOGS / f"lightning-{name}" / source)[0])
    said = REPORTED[f"lightning-{name}"]
    assert (run.accuracy, run.loss) == pytest.approx(
        (said[f"val{mark}acc"], said[f"val{mark}loss"])
    )
    assert run.record.history.learning_rate == [0.2, 0.1, 0.05]
    if name == "slashes":
        assert run.train_loss == pytest.approx(said["train/loss_epoch"])


@pytest.mark.parametrize("source", ["log.csv", "events", "events/train", "events/validation"])
def test_keras(history, source):
    found, said = history(LOGS / "keras" / source), REPORTED["keras"]
    columns = found.loss + found.accuracy + found.val_loss + found.val_accuracy
    assert columns == pytest.approx(said["loss"] + said["acc"] + said["val_loss"] + said["val_acc"])


def test_the_two_files_of_keras_are_one_run(runs_after):
    assert len(runs_after(*LOGS.glob("keras/events/*/*"))) == 1


@pytest.mark.parametrize("source", ["torch/plain", "torch/tensors", "timm/summary.csv"])
def test_torch_and_timm(read, source):
    run, said = measure(read(LOGS / source)[0]), REPORTED["by-hand"]
    assert [run.train_loss, run.loss, run.accuracy] == pytest.approx(list(said.values()))


def test_mlperf(read):
    run = measure(read(LOGS / "mlperf/result_0.txt")[0])
    assert (run.accuracy, run.record.spec.cell.batch) == (REPORTED["by-hand"]["Accuracy/test"], 64)
    assert min(run.record.history.epoch_s) >= 0.1  # each epoch sleeps that long


def test_reading_events_imports_no_framework():
    code = (
        "import sys; from pathlib import Path; "
        "from trainmark.tools.imports.event_files import read_run; "
        "assert read_run(Path(sys.argv[1])).scalars; "
        "assert not {'tensorflow', 'keras', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, LOGS / "keras/events"], check=True)


def test_a_damaged_log_never_gives_a_traceback(read):
    seeded, outcomes = random.Random(0), set()
    texts = [path.read_text() for path in sorted(LOGS.glob("*/*.*"))]
    for text in texts * 20:
        at = seeded.randrange(len(text))
        damage = seeded.choice([*'\n"09,.-e', "", "1e99", "NaN"])
        try:
            outcomes.add(bool(read(text[:at] + damage + text[at + 1 :])[0].history.steps))
        except UserError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
