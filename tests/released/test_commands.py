"""The released commands, flags, columns and exit statuses, on the folder that the release wrote."""

import csv
import json
import re
import shutil
import uuid
from pathlib import Path

import pytest

HERE = Path(__file__).parent
STORED = HERE / "folder/results"
POWERS_OF_STEP_TIME = {
    **dict.fromkeys(("step_ms", "cost_per_million_samples"), 1),
    **dict.fromkeys(("samples_per_s", "flops_per_s", "ceiling_share"), -1),
}


def rows(path):
    with path.open(newline="", encoding="utf-8") as table:
        return list(csv.DictReader(table))


def value(text):
    try:
        return float(text)
    except ValueError:
        return text


@pytest.mark.parametrize("study", ["finished", pytest.param("paused", marks=pytest.mark.slow)])
def test_report_gives_the_stored_tables_from_the_records_alone(here, study):
    folder, records = here.root / "results" / study, here.records()
    shutil.rmtree(folder / "tables")
    assert "report.html" in here.run("trainmark", "report", folder)
    assert here.records() == records

    for name in ("summary.csv", "runs.csv", "history.csv"):
        released, now = rows(STORED / study / "tables" / name), rows(folder / "tables" / name)
        for before, after in zip(released, now, strict=True):
            # Sentences may be reworded, but none may appear or vanish.
            for prose in ("reason", "warnings", "audit_detail"):
                if prose in before:
                    assert bool(before.pop(prose)) == bool(after[prose]), prose
            expected = {column: value(text) for column, text in before.items()}
            if expected.get("step_ms"):
                # It was the median window, and now counts stalls. All that derives from it follows.
                assert value(after["step_ms_median"]) == pytest.approx(expected["step_ms"])
                longer = value(after["step_ms"]) / expected["step_ms"]
                for column, power in POWERS_OF_STEP_TIME.items():
                    if expected.get(column):
                        expected[column] *= longer**power
            assert {column: value(after[column]) for column in before} == pytest.approx(expected)
    for name in json.loads((HERE / "outputs.json").read_text())[study]:
        assert (folder / name).stat().st_size
    # In the paused study the two step times differ. The tables above have held those values.
    moved = rf"(/(?:{'|'.join(POWERS_OF_STEP_TIME)})\}}).*" if study == "paused" else "()$"
    quoted, now = (
        set(re.sub(moved, r"\1", (place / "tables/numbers.tex").read_text()).splitlines())
        for place in (STORED / study, folder)
    )
    assert quoted <= now


def test_plan_finds_only_the_interrupted_run_to_do(here):
    arguments = ["--json", "--configfile", "mine.yaml"]
    cells = json.loads(here.run("trainmark", "plan", *arguments))
    assert [
        (cell["study"], cell["cell"], cell["action"], cell["pending_runs"]) for cell in cells
    ] == [
        ("finished", "mlp-cpu-b64", "done", 0),
        ("finished", "mlp-tpu-b64-jit", "skip", 0),
        ("finished", "own-cpu-b16", "done", 0),
        ("finished", "own-cpu-b64", "done", 0),
        ("finished", "own-tpu-b16-jit", "skip", 0),
        ("finished", "own-tpu-b64-jit", "skip", 0),
        ("paused", "own-cpu-b1", "run", 1),
    ]
    axes = list(rows(STORED / "paused/tables/summary.csv")[0])[:9]
    assert {*axes, "reason"} <= cells[0].keys()

    more = ["--slurm", "--config", "run=finished", "studies.finished.repeats=5"]
    cells = json.loads(here.run("trainmark", "plan", *arguments, *more))
    assert [cell["pending_runs"] for cell in cells] == [2, 5, 2, 2, 5, 5]
    again = ["--configfile", "mine.yaml", "--config", "remeasure=true"]
    assert "3 to run (9 runs)" in here.run("trainmark", "plan", *again)
    assert "unknown study" in here.run("trainmark", "plan", "--config", "run=absent", status=2)


def test_init_starts_a_folder_and_overwrites_nothing(here):
    here.run("trainmark", "init", "new")
    for name in ("Snakefile", "config/config.yaml", "profiles/default", "profiles/slurm"):
        assert (here.root / "new" / name).exists()
    (here.root / "Snakefile").write_text("mine")
    here.run("trainmark", "init")
    assert (here.root / "Snakefile").read_text() == "mine"


def measured_again(here, slowdown):
    """The finished study as other records, whose times are `slowdown` times as long."""
    folder = shutil.copytree(STORED / "finished", here.root / "after")
    for path in folder.glob("runs/*/*.json"):
        record = json.loads(path.read_text()) | {"id": uuid.uuid4().hex[:12]}
        for part, times in (("timing", "window_s"), ("history", "epoch_s")):
            record[part][times] = [slowdown * seconds for seconds in record[part][times]]
        path.write_text(json.dumps(record))
    return folder


@pytest.mark.parametrize(
    ("slowdown", "flags", "status", "verdict"),
    [
        (1, ["--threshold", "2000"], 0, "pass"),
        (100, [], 1, "regression"),
        (1.05, [], 3, "inconclusive"),
    ],
)
def test_compare_gives_the_released_answer(here, slowdown, flags, status, verdict):
    folders = "results/finished", measured_again(here, slowdown)
    answer = json.loads(here.run("trainmark", "compare", *folders, "--json", *flags, status=status))
    assert (answer["verdict"], answer["exit_status"]) == (verdict, status)
    assert {"threshold_percent", "common_shift", "notes"} <= answer.keys()
    released = json.loads((HERE / "compared.json").read_text())
    for before, after in zip(released, answer["cells"], strict=True):
        assert before.keys() <= after.keys()
        assert (after["cell"], after["measure"]) == (before["cell"], before["measure"])
        assert {key: after["old"][key] for key in ("status", "runs", "time")} == pytest.approx(
            {key: before["old"][key] for key in ("status", "runs", "time")}
        )
        assert before["new"].keys() <= after["new"].keys()
        for key in ("ratio", "ratio_low", "ratio_high"):
            assert after[key] == pytest.approx(slowdown * before[key], rel=1e-4)


def test_compare_refuses_a_folder_and_its_copy(here):
    here.run("trainmark", "compare", "results/finished", STORED / "finished", status=2)


def test_import_knows_a_history_that_the_release_stored(here):
    records = here.records()
    axes = ["--set", "network=resnet", "--set", "device=v100", "--set", "batch=64"]
    here.run("trainmark", "import", "history-1.csv", "--into", "results/finished", *axes)
    assert here.records() == records
    here.run("trainmark", "import", "history-1.csv", "--into", "results/finished", status=2)


def test_import_takes_every_setting(here):
    (here.root / "log.csv").write_text("epoch;dev_top1;time\n1;50,5;4\n2;90,5;6\n3;95,5;8\n")
    cell = (
        "network=net device=card batch=8 framework=torch precision=tf32 jit=true strategy=mirrored "
        "rnn_kernel=cudnn loop=fit hardware=RTX repeat=4"
    )
    others = (
        "dataset=mnist train_samples=80 kind=gpu replicas=2 first_epoch_compiles=false "
        "includes_evaluation=true baseline.device=card column.val_accuracy=dev_top1 decimal=comma "
        "accuracy=percent times=cumulative epochs_from=1"
    )
    settings = [f"--set={pair}" for pair in f"{cell} {others}".split()]
    here.run("trainmark", "import", "log.csv", "--into", "old", "--target-accuracy", 0.9, *settings)
    [run] = rows(here.root / "old/tables/runs.csv")
    stated = dict(pair.lower().split("=") for pair in cell.split())
    assert {key: run[key].lower() for key in stated} == stated
    numbers = [float(run[key]) for key in ("accuracy", "epoch_s", "time_to_target_s")]
    assert numbers == pytest.approx([0.955, 2, 6])
