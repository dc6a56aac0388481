import shutil
import subprocess
import sys

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient
from support.grids import small_grid
from support.records import make_record, make_study
from support.workflows import Workdir

import trainmark
from trainmark.paths import ASSETS


def test_importing_the_package_imports_no_library():
    code = "import sys, trainmark; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not imported & {"numpy", "pandas", "pydantic", "msgspec", "typer", "trainmark.api"}


def test_every_lazy_name_has_a_type():
    stub = (ASSETS / "src/trainmark/__init__.pyi").read_text()
    for name in trainmark.__all__:
        assert f"from {getattr(trainmark, name).__module__} import {name} as {name}\n" in stub


def test_load_gives_the_tables_from_the_records_and_writes_nothing(tmp_path):
    small_grid(tmp_path)
    before = set(tmp_path.rglob("*"))
    study = trainmark.load(str(tmp_path))
    assert (len(study.summary), len(study.runs), len(study.history)) == (6, 12, 36)
    assert study.summary.step_ms.dtype == study.summary.energy_j.dtype == float
    assert list(study.summary.step_ms.isna()) == list(study.summary.status == "skipped")
    assert set(study.history.record) == set(study.runs.record)
    assert set(tmp_path.rglob("*")) == before


def test_names_that_look_like_numbers_or_gaps_stay_text(tmp_path):
    study = trainmark.load(make_study(tmp_path, [make_record(device="4090", network="NA")]).root)
    for frame in study.summary, study.runs, study.history:
        assert (frame.device[0], frame.network[0]) == ("4090", "NA")
    assert pd.api.types.is_float_dtype(study.history.loss)


def test_a_figure_keeps_its_fonts_when_saved_and_a_wrong_name_gets_the_nearest(tmp_path):
    study = trainmark.load(make_study(tmp_path, [make_record(epochs=1)]).root)
    study.figure("throughput").savefig(tmp_path / "mine.pdf")
    assert b"/FontFile2" in (tmp_path / "mine.pdf").read_bytes()
    with pytest.raises(trainmark.UserError, match="Did you mean 'throughput'"):
        study.figure("thruput")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"studies": {"quick": {"epocs": 1}}}, "unknown key 'epocs'"),
        ({"results": object()}, "holds only text, numbers"),
        ("absent.yaml", "absent.yaml cannot be read"),
    ],
)
def test_run_refuses_a_bad_config_before_it_starts(tmp_path, monkeypatch, config, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(trainmark.UserError, match=message):
        trainmark.run(config)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_example_notebook_shows_a_figure_and_trains(tmp_path, monkeypatch):
    for name in ("TRAINMARK_LOCK", "PYTHONPATH"):
        monkeypatch.setenv(name, Workdir(tmp_path).environment[name])
    shutil.copytree(ASSETS / "examples/quick", tmp_path / "quick")
    notebook = nbformat.read(ASSETS / "examples/notebook.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 1
    printed = "".join(output.get("text", "") for output in outputs)
    assert "[1/1] first: mlp-cpu-b100 repeat 0: ok" in printed
    assert printed.endswith("Report: results/first/report.html\n")
    assert "localrule" not in printed
    assert "val_accuracy" in outputs[-1]["data"]["text/html"]
