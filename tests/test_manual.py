"""The manual: its links lead somewhere, its configs and commands are valid, and its jobs work."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import typer.main
import yaml
from jsonschema import Draft202012Validator
from PIL import Image
from snakemake.cli import get_argument_parser
from support.workflows import Workdir

import trainmark
from trainmark.cli import app
from trainmark.paths import ASSETS
from trainmark.workflow.schema import schema_text
from trainmark.workflow.starter import TEMPLATES, start_folder

PAGES = [
    str(page.relative_to(ASSETS))
    for pattern in ("*.md", "docs/*.md", "config/README.md", "examples/*/README.md")
    for page in sorted(ASSETS.glob(pattern))
]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [text for kind, text in FENCED.findall((ASSETS / page).read_text()) if kind == language]


def commands(block):
    """The words of each simple command, up to a redirection."""
    for line in block.splitlines():
        for part in re.split(r"&&|\|\|", line):
            if words := shlex.split(part.split(" > ")[0], comments=True):
                yield words


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    path = ASSETS / page
    for file, anchor in re.findall(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)', path.read_text()):
        target = path.parent / file if file else path
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_configs_fit_the_schema():
    schema = Draft202012Validator(json.loads(schema_text()))
    configs = [yaml.safe_load(text) for page in PAGES for text in blocks(page, "yaml")]
    assert len(configs) > 15
    for config in filter(None, configs):
        schema.validate(config)


def test_commands_and_their_options_exist():
    known = typer.main.get_command(app).commands
    targets = re.search(r"^\.PHONY: (.*)", (ASSETS / "Makefile").read_text(), re.MULTILINE)[1]
    scripts = [text for page in PAGES for text in blocks(page, "sh")]
    for page in PAGES:
        scripts += re.findall(r"^\$ (.*)", "".join(blocks(page, "console")), re.MULTILINE)
    assert len(scripts) > 25
    for program, *words in (each for script in scripts for each in commands(script)):
        if program == "trainmark":
            command = known[words[0]]
            context = command.make_context(words[0], words[1:])
            get_argument_parser().parse_args(context.args)
        elif program == "snakemake":
            get_argument_parser().parse_args(words)
        elif program == "make":
            assert words[0] in targets.split()


def follow(script, folder, *more, framework=True):
    for words in commands(script):
        subprocess.run(
            [sys.executable, "-m", *words, *more],
            cwd=folder,
            env=Workdir(folder, framework).environment,
            check=True,
        )


def follow_briefly(page, folder, framework=False, **briefer):
    """Saves the page's first config where the commands after it look, and runs them."""
    config = blocks(page, "yaml")[0]
    script = next(text for text in blocks(page, "sh") if "--configfile" in text)
    name = yaml.safe_load(config)["run"]
    start_folder(folder)
    (folder / f"{name}.yaml").write_text(config)
    settings = json.dumps({name: {"repeats": 1, **briefer}})
    follow(script, folder, "--config", "runtime=host", f"studies={settings}", framework=framework)
    assert name in (folder / "results" / name / "report.html").read_text()
    summary = trainmark.load(folder / "results" / name).summary
    assert set(summary.status) <= {"ok", "skipped"}
    return summary[summary.status == "ok"]


@pytest.mark.slow
def test_comparing_devices(tmp_path):
    cells = follow_briefly("docs/compare-devices.md", tmp_path, seconds=0.5)
    assert cells.set_index("device").speedup["all-cores"] > 0


@pytest.mark.slow
def test_a_keras_model_of_one_s_own(tmp_path):
    (tmp_path / "model.py").write_text(blocks("docs/own-model.md", "python")[0])
    random = np.random.RandomState(0)
    for name, darkest in (("day", 128), ("night", 0)):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(60):
            pixels = random.randint(darkest, darkest + 128, (40, 30 + number, 3), np.uint8)
            Image.fromarray(pixels).save(tmp_path / "photos" / name / f"{number}.jpg")
    assert set(follow_briefly("docs/own-model.md", tmp_path, framework=True).batch) == {16, 64}


@pytest.mark.slow
def test_a_model_by_name(tmp_path):
    (tmp_path / "corpus.txt").write_text((TEMPLATES / "hub/corpus.txt").read_text() * 5)
    cells = follow_briefly(
        "docs/pytorch.md", tmp_path, framework=True, steps=2, grid={"accumulate": 1}
    )
    assert cells.tokens_per_s.min() > 0


@pytest.mark.slow
def test_a_script_of_one_s_own(tmp_path):
    loop = blocks("docs/scripts.md", "python")[0]
    (tmp_path / "train.py").write_text(f"loader = range(10**9)\n{loop}")
    assert set(follow_briefly("docs/scripts.md", tmp_path)["args.workers"]) == {0, 2, 4}


@pytest.mark.slow
def test_finding_the_best_setting(tmp_path):
    grid = {"batch": [8, 1024]}
    follow_briefly("docs/best-setting.md", tmp_path, seconds=0.5, grid=grid, resolution=0.5)
    assert json.loads((tmp_path / "results/tune/best.json").read_text())["best"]["batch"] == 1024


@pytest.mark.slow
def test_a_paper_s_figures(tmp_path):
    start_folder(tmp_path)
    study = tmp_path / "results/quick"
    shutil.copytree(ASSETS / "examples/quick/runs", study / "runs")
    shutil.copy(ASSETS / "examples/quick/study.json", study)
    for line in blocks("docs/figures.md", "sh")[0].splitlines():
        follow(line, tmp_path)
        (study / "figures/throughput.pdf").unlink()
