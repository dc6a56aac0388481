"""The rules that draw, in the real workflow, on made-up records."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from support.records import add_records, make_imported, make_record, make_study
from support.tables import read_table
from support.workflows import Workdir

from trainmark.report.outputs import write_tables

# Every Python process notes each figure that it saves.
SPY = """
import sys
def note(event, arguments):
    if event == "import" and arguments[0].endswith(".figures.along_axis"):
        from matplotlib.figure import Figure
        save = Figure.savefig
        def noted(figure, *args, format, **options):
            with open({log!r}, "a") as log:
                print(format, file=log)
            save(figure, *args, format=format, **options)
        Figure.savefig = noted
sys.addaudithook(note)
"""


@pytest.fixture
def here(tmp_path):
    """Its one cell needs a TPU, so nothing trains. Imported records join its tables."""
    grid = {"network": "mlp", "device": "tpu", "batch": 100}
    return Workdir(tmp_path).configure({"grid": grid}, devices={"tpu": {"kind": "tpu"}})


def test_a_history_that_is_older_than_the_records_is_written_again(here):
    first = make_imported([9.0, 1.0])
    add_records(here.study, [first])
    write_tables(here.study)
    again = replace(make_imported([9.0, 2.0]), supersedes=[first.id])
    add_records(here.study, [again])
    from_a_fast_clock = here.study.runs / "empty"
    from_a_fast_clock.mkdir()
    os.utime(from_a_fast_clock, (time.time() + 3600,) * 2)

    here.run("results/tiny/tables/history.csv")
    rows = read_table(here.study, "history")
    assert [(row["record"], row["epoch_s"]) for row in rows] == [
        (again.id, "9.0"),
        (again.id, "2.0"),
    ]


def test_an_invocation_draws_each_figure_once(here, tmp_path):
    add_records(here.study, [make_imported([9.0])])
    log = tmp_path / "saved.txt"
    (tmp_path / "sitecustomize.py").write_text(SPY.format(log=str(log)))
    here.run(PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    files = [path.suffix[1:] for path in here.study.figures.iterdir()]
    assert sorted(log.read_text().split()) == sorted(files)
    assert here.study.report.read_text().count("<img") == files.count("png") > 0


def test_figures_draws_the_studies_that_have_run_and_names_the_others(here):
    study = json.loads((here.root / "config/config.yaml").read_text())["studies"]["tiny"]
    (here.root / "more.yaml").write_text(
        json.dumps({"run": ["later", "tiny"], "studies": {"later": study}})
    )
    add_records(here.study, [make_imported([9.0])])
    output = here.run("--configfile", "more.yaml", "--", "figures")
    assert "results/later has nothing to draw yet" in output
    assert (here.study.figures / "accuracy.pdf").is_file()


def test_figures_takes_new_labels_from_the_config(here):
    make_study(here.study.root, [make_record()])
    (here.root / "more.yaml").write_text("studies: {tiny: {labels: {batch: Mini-batch}}}")
    here.run("--configfile", "more.yaml", "--", "figures")
    assert "| Mini-batch |" in (here.study.tables / "summary.md").read_text()


def test_figures_before_any_run_says_what_to_do_and_trains_nothing(tmp_path):
    here = Workdir(tmp_path).configure()
    assert "First run: snakemake --cores all" in here.run("--", "figures")
    assert not here.study.root.exists()


def test_what_the_rules_and_the_commands_import_leaves_pandas_out():
    # Not in a real dry run, where Snakemake's SLURM plugin imports it anyway.
    modules = "trainmark.cli, trainmark.workflow.invocation"
    code = f"import sys; sys.modules['pandas'] = None; import {modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
