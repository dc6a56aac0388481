import csv
import json
import pickle
import random
from dataclasses import replace
from datetime import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.records import make_runs, make_study

from trainmark.analysis.load import load_results
from trainmark.paths import StudyFolder
from trainmark.records.manifest import read_manifest
from trainmark.records.record import History
from trainmark.spec.errors import UserError
from trainmark.tools.imports import formats
from trainmark.tools.imports.history import history_of
from trainmark.tools.imports.settings import parse_settings
from trainmark.tools.imports.store import import_files

AXES = ["network=mlp", "device=gpu", "batch=32"]
LOG = (
    "epoch,accuracy,learning_rate,loss,val_accuracy,val_loss,time\n"
    "0,0.41,0.1,1.625,0.5,1.4,1234.5\n"
    "1,0.625,0.1,1.05,0.6433,1.01,20\n"
    "2,0.73,0.001,0.77,0.71,0.83,22\n"
)
COLUMNS = {
    "time": [1234.5, 20, 22],
    "lr": [0.1, 0.1, 0.001],
    "loss": [1.625, 1.05, 0.77],
    "acc": [0.41, 0.625, 0.73],
    "val_loss": [1.4, 1.01, 0.83],
    "val_acc": [0.5, 0.6433, 0.71],
}
CLEAN = History([None] * 3, *COLUMNS.values())
DAWNBENCH = "epoch\thours\ttop1Accuracy\n1\t0.1\t33.57\n2\t0.15\t94.1\n3\t0.2\t93.9\n"
HEADER, *ROWS = LOG.splitlines(keepends=True)
EUROPEAN = LOG.replace(",", ";").replace(".", ",")


def parsed(content, *pairs):
    given = parse_settings(list(pairs))
    content = content.encode() if isinstance(content, str) else content
    return history_of(formats.read_table(content, "", given.column), given)


def study_pickle(epoch_s: float) -> bytes:
    """As NumPy 1 wrote it."""
    history = {name: list(map(np.float32, values)) for name, values in COLUMNS.items()}
    del history["time"]
    history["times"] = [100.0, epoch_s, epoch_s]
    history |= {"train_begin": datetime(2019, 1, 2, 3), "train_end": datetime(2019, 1, 2, 4)}
    return pickle.dumps(history, 3).replace(b"numpy._core", b"numpy.core")


@pytest.fixture
def folder(tmp_path):
    return StudyFolder(tmp_path / "my study")


@pytest.fixture
def bring(tmp_path, folder):
    def run(files, *pairs, target=None):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        import_files([tmp_path / name for name in files], folder, list(pairs), target)
        return list(csv.DictReader((folder.tables / "summary.csv").read_text().splitlines()))

    return run


SAVED = {
    "as Keras writes it": LOG.replace("\n", "\r\n"),
    "with a byte-order mark": LOG.encode("utf-8-sig"),
    "as Excel's Unicode text": LOG.replace(",", "\t").encode("utf-16"),
    "with old Mac line ends": LOG.replace("\n", "\r"),
    "with semicolons and decimal commas": EUROPEAN,
    "with thousands marks": EUROPEAN.replace("1234,5", "1.234,5"),
    "with quoted decimal commas": "".join(
        ",".join(f'"{field}"' for field in line.split(";")) + "\n" for line in EUROPEAN.split()
    ),
    "with a title": f"sep=;\nÜbung: loss per epoch\n;;\n{EUROPEAN}",
    "with blank rows and a footer": LOG.replace("\n", "\n\n") + ",,,,,,\nMean,0.6,,,,,\n",
    "in other case": "Epoch;ACC;LR;Train Loss;Val Acc;Val. Loss;Time (s)\n"
    + EUROPEAN.partition("\n")[2],
    "with epochs from 1": HEADER + "".join(f"{int(row[0]) + 1}{row[1:]}" for row in ROWS),
    "sorted last first": HEADER + "".join(reversed(ROWS)),
    "joined from two parts": HEADER + "".join(ROWS[:2]) + HEADER + "".join(ROWS[1:]),
    "by pandas": LOG.removeprefix("epoch"),
    "with percent signs": LOG.replace("0.41", "41%").replace("0.6433", "64.33 %"),
    "aligned with spaces": LOG.replace(",", "   "),
    "as JSON": json.dumps(COLUMNS).encode("utf-8-sig"),
    "as wrapped JSON": json.dumps({"history": COLUMNS, "params": {}}),
    "as pandas's JSON": json.dumps({name: dict(enumerate(v)) for name, v in COLUMNS.items()}),
    "as JSON rows of text": json.dumps(list(csv.DictReader(LOG.split()))),
    "as JSON Lines": "\n".join(map(json.dumps, csv.DictReader(LOG.split()))),
    "with times on a clock": LOG.replace("1234.5", "20:34.5").replace(",20\n", ",0:00:20\n"),
    "with times in units": LOG.replace("1234.5", "20m 34.5s").replace(",22\n", ",22000 ms\n"),
    "as pickled arrays": pickle.dumps({n: np.array(v, np.float32) for n, v in COLUMNS.items()}),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_history_is_the_same_however_it_was_saved(how):
    assert parsed(SAVED[how]).history == CLEAN


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    losses=st.lists(st.floats(0, 1e9), min_size=1, max_size=4),
    style=st.sampled_from([",.", ";.", ";,", "\t,", " ."]),
    first=st.integers(0, 1),
)
def test_any_losses_survive_any_delimiter_and_decimal_mark(losses, style, first):
    rows = "".join(f"{n},{loss},0.5\n" for n, loss in enumerate(losses, first))
    text = f"epoch,loss,acc\n{rows}".translate(str.maketrans(",.", style))
    assert parsed(text).history.loss == losses


def test_a_damaged_file_never_gives_a_traceback():
    seeded, outcomes = random.Random(0), set()
    for content in [study_pickle(2), LOG.encode(), DAWNBENCH.encode(), SAVED["as JSON"]] * 75:
        damaged = bytearray(content)
        damaged[seeded.randrange(len(content))] = seeded.choice(b'\0\n"09,.;e-[{\xff')
        try:
            outcomes.add(bool(parsed(bytes(damaged)).history.steps))
        except UserError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_dawnbench_hours_become_seconds_an_epoch_and_percent_a_fraction():
    history = parsed(DAWNBENCH).history
    assert (history.epoch_s, history.val_accuracy) == ([360, 180, 180], [0.3357, 0.941, 0.939])
    assert history.loss == history.accuracy == [None] * 3
    assert parsed(DAWNBENCH.replace("\n1\t", "\n0\t0\t10\n1\t")).history == history
    sparse = parsed(DAWNBENCH.replace("2\t0.15\t94.1\n", ""))
    assert sparse.history == replace(history, val_accuracy=[0.3357, None, 0.939])
    assert "spread evenly" in sparse.warnings[0]


AMBIGUOUS = [
    ("epoch;time\n0;1,234\n", "decimal=comma", "epoch_s", [1.234]),
    ("epoch;time\n0;1,234\n", "decimal=point", "epoch_s", [1234]),
    ("epoch;time\n0;1.234\n1;987\n", "decimal=comma", "epoch_s", [1234, 987]),
    ("epoch,time,loss\n0,14:03:22,2\n1,14:04:06,1\n", "times=ignore", "epoch_s", [None, None]),
    ("epoch,time\n0,10\n1,19\n2,29\n", "times=cumulative", "epoch_s", [10, 9, 10]),
    ("epoch,hours\n0,0.5\n1,0.25\n", "times=each", "epoch_s", [1800, 900]),
    ("epoch,top1Accuracy\n1,0.5\n", "accuracy=fraction", "val_accuracy", [0.5]),
    ("epoch,top1Accuracy\n1,0.5\n", "accuracy=percent", "val_accuracy", [0.005]),
    ("epoch,loss\n2,0.5\n", "epochs_from=1", "loss", [None, 0.5]),
    ("epoch,val_loss,test_loss\n0,1,2\n", "column.val_loss=test_loss", "val_loss", [2]),
]


@pytest.mark.parametrize(("text", "pair", "quantity", "expected"), AMBIGUOUS)
def test_an_ambiguity_is_refused_with_the_setting_that_ends_it(text, pair, quantity, expected):
    with pytest.raises(UserError, match=f"--set {pair.partition('=')[0]}="):
        parsed(text)
    assert getattr(parsed(text, pair).history, quantity) == expected


REFUSED = {
    "line 3: loss is 'high', not a number": LOG.replace("1.05", "high"),
    "epoch 0 is on line 2 and again on line 5": LOG + ROWS[0].replace("0.41", "0.9"),
    "line 2 has 13 values, and the header has 7": LOG.replace(".", ","),
    "line 4 has 4 of 7 values": LOG[:-14],
    "line 2 opens a quote": LOG.replace("1.4,", '"1.4,'),
    "line 3: the epoch is '1.5'": LOG.replace("\n1,", "\n1.5,"),
    "line 3: top1Accuracy is 941, which no accuracy can be": DAWNBENCH.replace("94.1", "941"),
    "line 2: time is 1548936000, which is not a duration": LOG.replace("1234.5", "1548936000"),
    "no header row": "".join(ROWS),
    "no epoch with a loss": HEADER,
    "'loss' has 2 and 'acc' has 1": '{"loss": [1, 2], "acc": [0.5]}',
    "the key 'loss' twice": '{"loss": [1], "loss": [2]}',
    "line 1, column 12 is not valid JSON": '{"loss": [1',
    "nested too deeply": '{"loss": ' + "[" * 100_000,
    "entry 1: loss is a list": '{"loss": [[1, 2]]}',
    "could run code": b"\x80\x02cbuiltins\nprint\n)R.",
    "a spreadsheet": b"PK\3\4",
    "it is empty": "",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_file_is_named_with_its_cause_and_nothing_is_stored(bring, folder, cause):
    with pytest.raises(UserError, match=r"bad\.txt: ") as caught:
        bring({"good.csv": LOG, "bad.txt": REFUSED[cause]}, *AXES)
    assert cause in str(caught.value)
    assert not folder.root.exists()


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["network=mlp"], "Add --set device=DEVICE --set batch=BATCH"),
        ([*AXES, "framwork=jax"], r"Did you mean 'framework'\?$"),
        ([*AXES[:2], "batch=0"], "--set batch: .* greater than 0"),
        ([*AXES[1:], "network=../up"], "not safe"),
        ([*AXES, "batch=64"], "given twice"),
        ([*AXES, "jit"], "KEY=VALUE"),
        ([*AXES, "baseline.device=tpu"], "matches no cell"),
        ([*AXES, "column.loss=cost"], "no column 'cost'"),
    ],
)
def test_a_bad_setting_is_named(bring, folder, pairs, message):
    with pytest.raises(UserError, match=message):
        bring({"log.csv": LOG}, *pairs)
    assert not folder.root.exists()


def test_times_are_read_in_the_unit_that_they_state():
    assert parsed("epoch,loss,time\n0,2,00:48\n1,1,00:44\n2,1,01:04\n").history.epoch_s == [
        48,
        44,
        64,
    ]
    assert parsed("epoch,time\n0,1 days 02:00:01\n1,1-00:00:00\n").history.epoch_s == [93601, 86400]
    for header, seconds in [("time_ms", 0.5), ("Took (min)", 30_000), ("took", 500)]:
        assert parsed(f"epoch,{header}\n0,500\n", f"column.epoch_s={header}").history.epoch_s == [
            seconds
        ]


def test_a_code_page_must_be_stated(tmp_path, folder):
    (path := tmp_path / "log.csv").write_bytes(f"Übung\n{LOG}".encode("cp1252"))
    with pytest.raises(UserError, match=r"line 1 .*--encoding"):
        import_files([path], folder, AXES, None)
    import_files([path], folder, AXES, None, "cp1252")
    assert load_results(folder).stored[0].history == CLEAN


def test_the_studys_pickles_need_no_settings(bring, folder):
    files = {"gpu_0_128.pkl": 20, "MultiGPU_0_128.pkl": 10, "tpu_0_128.pkl": 5, "tpu_1_256.pkl": 7}
    rows = bring({name: study_pickle(epoch_s) for name, epoch_s in files.items()}, target=0.6)
    shown = ("network", "device", "batch", "epoch_s", "speedup", "time_to_target_s")
    assert [[row[column] for column in shown] for row in rows] == [
        ["cnn10", "gpu", "128", "20", "1", "120"],
        ["cnn10", "multigpu", "128", "10", "2", "110"],
        ["cnn10", "tpu", "128", "5", "4", "105"],
        ["wrn-28-10", "tpu", "256", "7", "", "107"],
    ]
    assert all("no evidence" in row["warnings"] for row in rows)
    assert {row["step_ms"] + row["compile_s"] + row["parameters"] for row in rows} == {""}
    record = load_results(folder).stored[0]
    assert record.history.loss == COLUMNS["loss"]
    assert (record.evidence, record.started_at) == (None, "2019-01-02T03:00:00.000+00:00")


def test_importing_again_adds_nothing_and_another_run_is_a_repeat(bring, folder):
    bring({"a.csv": HEADER + ROWS[0]}, *AXES)
    bring({"a.csv": LOG, "copy.csv": EUROPEAN}, *AXES)
    before = {path: path.read_bytes() for path in folder.root.rglob("*.*")}
    (row,) = bring({"a.json": SAVED["as JSON"], "start.csv": HEADER + ROWS[0]}, *AXES)
    assert {path: path.read_bytes() for path in folder.root.rglob("*.*")} == before
    assert (row["runs"], row["epoch_s"], row["accuracy"]) == ("1", "21", "0.71")
    bring({"b.csv": LOG.replace("0.71", "0.73")}, *AXES)
    assert [run.record.spec.repeat for run in load_results(folder).cells[0].runs] == [0, 1]


def test_a_loss_that_ends_as_nan_is_diverged_and_na_is_only_missing(bring):
    (row,) = bring({"a.csv": "epoch,loss,val_loss\n0,2.5,NA\n1,nan,NA\n"}, *AXES)
    assert (row["status"], row["loss"], row["epoch_s"]) == ("diverged", "", "")
    assert not parsed("epoch,loss\n0,2.5\n1,NA\n").diverged


@pytest.mark.parametrize("has_manifest", [True, False])
def test_measured_cells_stay_beside_imported_ones(bring, folder, has_manifest):
    make_study(folder.root, make_runs([10, 11], device="gpu"), baseline={"batch": 32})
    if not has_manifest:
        folder.manifest.unlink()
    rows = bring({"a.csv": LOG}, "Network=mlp", "device=GPU", "batch=32")
    assert sorted((row["device"], row["runs"]) for row in rows) == [("gpu", "1"), ("gpu", "2")]
    assert read_manifest(folder).baseline == ({"batch": 32} if has_manifest else {})


def test_a_new_format_needs_only_a_line_in_the_registry(bring, monkeypatch):
    def read_mine(text, chosen):
        table = pd.DataFrame({"val_loss": text.split()[1:]}, index=["first", "second"])
        table.attrs = {"layout": "mine", "notes": []}
        return table

    mine = formats.Format((".mine",), "LOSSES", read_mine)
    monkeypatch.setattr(formats, "FORMATS", [*formats.FORMATS, mine])
    (row,) = bring({"by-its-start.txt": "LOSSES 4 2", "by-its-suffix.mine": "- 3 1"}, *AXES)
    assert (row["runs"], row["loss"]) == ("2", "1.5")
