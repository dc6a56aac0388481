"""The manual: its links lead somewhere, its configs and commands are valid, and its jobs work."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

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
    assert len(configs) == sum((ASSETS / page).read_text().count("```yaml") for page in PAGES) > 0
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


def console(page):
    """The commands of the page's first terminal session, and the lines that it shows them print."""
    lines = blocks(page, "console")[0].splitlines()
    typed = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    return typed, [line for line in lines if not line.startswith("$ ")]


def follow(line, folder, *more, framework=True, statuses=(0,)):
    """Runs one command of the manual, and returns the lines that it prints."""
    (words,) = commands(line)
    activated = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        [sys.executable, "-m", *words, *more],
        cwd=folder,
        env=Workdir(folder, framework).environment | {"COLUMNS": "100", "PATH": activated},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode in statuses, done.stdout + done.stderr
    return done.stdout.splitlines()


def briefly(study, **briefer):
    settings = json.dumps({study: {"repeats": 1, **briefer}})
    return "--config", "runtime=host", f"studies={settings}"


def columns(lines, first):
    """The headings of the table whose first column is `first`."""
    return next(re.split(r" {2,}", line.strip()) for line in lines if line.startswith(f"{first}  "))


def unprinted(shown, printed):
    return [line for line in shown if line not in {"...", *map(str.rstrip, printed)}]


def measured(study):
    assert study.name in (study / "report.html").read_text()
    summary = trainmark.load(study).summary
    assert set(summary.status) <= {"ok", "skipped"}
    return summary[summary.status == "ok"]


def save_study(page, folder, holding):
    """Saves the page's config that holds some text, where the page's commands look for it."""
    config = next(text for text in blocks(page, "yaml") if holding in text)
    name = yaml.safe_load(config)["run"]
    start_folder(folder)
    (folder / f"{name}.yaml").write_text(config)
    return name


def follow_study(page, holding, folder, framework=False, **briefer):
    name = save_study(page, folder, holding)
    line = next(text for text in blocks(page, "sh") if f"--configfile {name}.yaml" in text)
    follow(line, folder, *briefly(name, **briefer), framework=framework)
    return measured(folder / "results" / name)


@pytest.mark.slow
def test_the_openings_of_comparing_devices_and_of_comparing_folders(tmp_path):
    name = save_study("docs/fastest.md", tmp_path, "one-core")
    (run,), shown = console("docs/fastest.md")
    for results in ("before", "after"):
        settings = *briefly(name, seconds=0.3, repeats=2), f"results={results}"
        printed = follow(run, tmp_path, *settings, framework=False)
    assert columns(printed, "Device") == columns(shown, "Device")
    assert measured(tmp_path / "after" / name).set_index("device").speedup["all-cores"] > 0

    (compare,), shown = console("docs/compare.md")
    printed = follow(compare, tmp_path, statuses=(0, 1, 3))  # other tests disturb these runs
    assert columns(printed, "Cell") == columns(shown, "Cell")


@pytest.mark.slow
def test_the_opening_of_forecast(tmp_path):
    save_study("docs/forecast.md", tmp_path, "card")
    (forecast,), shown = console("docs/forecast.md")
    assert unprinted(shown, follow(forecast, tmp_path)) == []


@pytest.mark.slow
def test_the_opening_of_timing_a_model(tmp_path):
    (init, enter, run), shown = console("docs/models.md")
    follow(init, tmp_path)
    folder = tmp_path / enter.removeprefix("cd ")
    printed = follow(run, folder, *briefly("mine", epochs=1))
    assert columns(printed, "Device") == columns(shown, "Device")
    assert set(measured(folder / "results/mine").batch) == {32, 128}


@pytest.mark.slow
def test_the_opening_of_bench(tmp_path):
    shutil.copy(TEMPLATES / "script/train.py", tmp_path)
    (bench,), shown = console("docs/bench.md")
    printed = follow(bench, tmp_path, "--repeats", "1", "--seconds", "0.3", statuses=(3,))
    assert columns(printed, "Command") == columns(shown, "Command")
    assert any(line.rstrip().endswith("  agrees") for line in printed)


@pytest.mark.slow
def test_the_opening_of_why(tmp_path):
    shutil.copy(ASSETS / "benchmarks/baselines/slow_script.py", tmp_path / "train.py")
    (why,), shown = console("docs/why.md")
    printed = follow(why, tmp_path, "--no-fixes", "--repeats", "1", "--seconds", "0.5")
    findings = re.compile(r"^Cause: \w+|^Place: .*", re.MULTILINE)
    cause, place = findings.findall("\n".join(shown))
    assert findings.findall("\n".join(printed)) == [cause, place]


@pytest.mark.parametrize(
    ("page", "table", "status"),
    [
        ("docs/check-a-cluster.md", "examples/fleet/resnet-ls6-agg.csv", 1),
        ("docs/import.md", "tests/tools/imports/logs/timm/summary.csv", 0),
    ],
)
def test_an_opening_that_reads_a_table_prints_what_its_page_shows(tmp_path, page, table, status):
    shutil.copy(ASSETS / table, tmp_path)
    (line,), shown = console(page)
    assert follow(line, tmp_path, statuses=(status,)) == shown


@pytest.mark.slow
def test_the_openings_of_the_readme_and_of_publishing(tmp_path):
    study = tmp_path / "examples/quick"
    shutil.copytree(ASSETS / "examples/quick", study)
    (report,), shown = console("docs/publish.md")
    shown += blocks("README.md", "")[0].splitlines()
    assert unprinted(shown, follow(report, tmp_path)) == []
    (study / "figures/throughput.pdf").unlink()
    start_folder(tmp_path)
    follow(blocks("docs/publish.md", "sh")[0], tmp_path, "--config", "results=examples")
    assert (study / "figures/throughput.pdf").exists()


@pytest.mark.slow
def test_a_keras_model_of_one_s_own(tmp_path):
    (tmp_path / "model.py").write_text(blocks("docs/models.md", "python")[0])
    random = np.random.RandomState(0)
    for name, darkest in (("day", 128), ("night", 0)):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(60):
            pixels = random.randint(darkest, darkest + 128, (40, 30 + number, 3), np.uint8)
            Image.fromarray(pixels).save(tmp_path / "photos" / name / f"{number}.jpg")
    cells = follow_study("docs/models.md", "photos", tmp_path, framework=True)
    assert set(cells.batch) == {16, 64}


@pytest.mark.slow
def test_a_model_by_name(tmp_path):
    (tmp_path / "corpus.txt").write_text((TEMPLATES / "hub/corpus.txt").read_text() * 5)
    cells = follow_study(
        "docs/models.md", "corpus", tmp_path, framework=True, steps=2, grid={"accumulate": 1}
    )
    assert cells.tokens_per_s.min() > 0


@pytest.mark.slow
def test_a_script_of_one_s_own(tmp_path):
    loop = blocks("docs/bench.md", "python")[0]
    (tmp_path / "train.py").write_text(f"loader = range(10**9)\n{loop}")
    assert set(follow_study("docs/bench.md", "command", tmp_path)["args.workers"]) == {0, 2, 4}


@pytest.mark.slow
def test_finding_the_best_setting(tmp_path):
    # In NumPy, a batch of 8 trains about as many samples a second as one of 1024.
    apart = {"grid": {"batch": [1, 1024]}, "baseline": {"batch": 1}}
    follow_study("docs/fastest.md", "search", tmp_path, seconds=0.5, resolution=0.5, **apart)
    assert json.loads((tmp_path / "results/tune/best.json").read_text())["best"]["batch"] == 1024
