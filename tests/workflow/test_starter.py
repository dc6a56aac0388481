"""The templates of `trainmark init`, and the schema that they point to."""

import json
import os
import subprocess
import sys

import pytest
import yaml
from jsonschema import Draft202012Validator
from typer.testing import CliRunner

import trainmark
from trainmark.cli import app
from trainmark.paths import ASSETS, CONFIG_FILE
from trainmark.study.load import load_config
from trainmark.workflow.schema import reference_text
from trainmark.workflow.starter import TEMPLATES, start_folder

NAMES = sorted(folder.name for folder in TEMPLATES.iterdir())


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture(scope="module")
def schema():
    written = json.loads(command("schema").stdout)
    Draft202012Validator.check_schema(written)
    return Draft202012Validator(written)


def test_the_version():
    assert command("--version").stdout == f"trainmark {trainmark.__version__}\n"


@pytest.mark.parametrize(
    "path",
    [CONFIG_FILE, "examples/crnn/config.yaml", "tests/released/folder/mine.yaml"],
    ids=str,
)
def test_the_schema_accepts_real_configs(schema, path):
    schema.validate(yaml.safe_load((ASSETS / path).read_text()))


@pytest.mark.parametrize(
    ("study", "fits"),
    [
        ("{optimizer: adam, repeats: auto, grid: {batch: max, args.width: [1, 2]}}", True),
        ("{epocs: 2}", False),
        ("{grid: {bach: 2}}", False),
        ("{grid: {precision: [float8]}}", False),
    ],
)
def test_the_schema_takes_short_forms_and_finds_mistakes(schema, study, fits):
    assert schema.is_valid({"studies": {"mine": yaml.safe_load(study)}}) == fits


def test_the_reference_is_current_and_the_schema_has_its_words(schema):
    assert (ASSETS / "config/README.md").read_text() == reference_text(), "Run make format."
    assert "seed + r" in schema.schema["$defs"]["StudyConfig"]["properties"]["seed"]["description"]


@pytest.mark.parametrize("name", NAMES)
def test_a_template_is_a_valid_config_that_points_to_the_schema(
    name, schema, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert command("init", "--template", name).exit_code == 0
    text = CONFIG_FILE.read_text()
    pointer = text.splitlines()[0].removeprefix("# yaml-language-server: $schema=")
    assert json.loads(CONFIG_FILE.with_name(pointer).read_text()) == schema.schema
    schema.validate(yaml.safe_load(text))
    assert load_config().run == ["mine"]


def test_a_template_is_refused_if_unknown_or_if_a_config_is_in_its_way(tmp_path):
    assert "Did you mean 'torch'" in command("init", tmp_path, "--template", "pytorch").output
    start_folder(tmp_path)
    refused = command("init", tmp_path, "--template", "keras")
    assert (refused.exit_code, "Name a new folder" in refused.output) == (2, True)
    assert not (tmp_path / "model.py").exists()


def test_the_cluster_template_plans_its_jobs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start_folder(tmp_path, "slurm")
    cells = json.loads(command("plan", "--slurm", "--json", "--config", "runtime=host").stdout)
    assert [cell["pending_runs"] for cell in cells] == [3, 3]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hub", "script", "torch"])  # tests/tools/reproduce trains keras
def test_a_template_trains(name, tmp_path):
    start_folder(tmp_path, name)
    brief = "{repeats: 1, steps: 3, baseline: null, grid: {batch: 8, device: cpu}}"
    one_run = ["runtime=host", f"studies.mine={brief}"]
    subprocess.run(
        [sys.executable, "-m", "trainmark", "run", "--until", "study", "--config", *one_run],
        cwd=tmp_path,
        env=os.environ | {"TRAINMARK_LOCK": str(tmp_path / "lock")},
        check=True,
    )
    assert set(trainmark.load(tmp_path / "results/mine").runs.status) == {"ok"}
