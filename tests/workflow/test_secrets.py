"""Made-up secrets go in by every route. The script gets each, and the results get none."""

import gzip
import json
import os
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from support.leaks import leaks, own_environment  # noqa: F401
from support.records import make_record
from support.workflows import Workdir

from trainmark.analysis.load import load_results
from trainmark.plan.resolve import resolve_studies
from trainmark.recipe.contents import RecipeFolder
from trainmark.recipe.secrets import with_home_folder
from trainmark.recipe.write import write_recipe
from trainmark.records.manifest import write_manifest
from trainmark.records.read import read_record
from trainmark.records.record import CUT_OFF, Launch, Machine
from trainmark.records.write import store
from trainmark.report.outputs import render
from trainmark.spec.errors import UserError
from trainmark.study.config import Config
from trainmark.study.load import load_config
from trainmark.tools.reproduce.recipe import read_recipe
from trainmark.workflow.planning import make_plan
from trainmark.workflow.queue import Queue
from trainmark.workflow.starter import start_folder

MARK, USER = "Made4Up", "annlee"  # in every secret, and in the home path
SCRIPT = """
import base64, html, json, os, sys, time, urllib.parse
from trainmark import timed

got = [*sys.argv[1:], *map(os.environ.get, ["HF_TOKEN", "DATABASE_URL", "WANDB_API_KEY", "CACHE"])]
with open("got.jsonl", "a") as file:
    print(json.dumps(got), file=file)
print(dict(os.environ), __file__, "hf_" + ("Made" + "4Up") * 5)
for value in got:
    print(value, json.dumps(value), html.escape(value), urllib.parse.quote_plus(value))
print(base64.b64encode(os.environ["HF_TOKEN"].encode()))
for character in os.environ["HF_TOKEN"]:
    print(character, end="", flush=True)
    time.sleep(0.02)
os.system("cp -a results during-$$")
if sys.argv[1] == "crash":
    raise RuntimeError(f"refused {got}")
for batch in timed(range(10**6)):
    time.sleep(0.002)
"""


@pytest.fixture
def here(tmp_path, monkeypatch, own_environment):  # noqa: F811
    (root := tmp_path / USER / "study").mkdir(parents=True)
    os.environ.update(HOME=str(root.parent), TRAINMARK_LOCK=str(tmp_path / "lock"))
    monkeypatch.chdir(root)
    Path("train.py").write_text("")
    return Workdir(root)


def configure(here, command="python train.py", grid=None, **network):
    grid = {"network": "own", "device": "cpu", "batch": 8} | (grid or {})
    study = {"grid": grid, "epochs": None, "steps": 5}
    return here.configure(study, networks={"own": {"command": command, **network}})


def as_released(here):
    """The study as it was resolved before secrets had aliases."""
    return resolve_studies(Config(**json.loads(Path("config/config.yaml").read_text())))[0]


def pending():
    return list(make_plan(load_config()).studies[0].pending())


def test_the_script_gets_every_secret_and_the_results_get_none(here):
    os.environ.update(HF_TOKEN=f"shell_{MARK}_0123", DATABASE_URL=f"db://me:{MARK}1@db.invalid/")
    odd, home = f'a "{MARK}" & <é>\\_%\'{{x', str(here.root.parent)
    words = [
        *("--token", f"flag{MARK}", f"--api-key=joined{MARK}", "--hf", os.environ["HF_TOKEN"]),
        *(f"db://me:url{MARK}@db.invalid/x?sig=signed{MARK}", f"{home}/data"),
    ]
    command = f"python train.py {{mode}} {' '.join(words)} {{password}} --secret {{harmless}}"
    keys = [f"{'long' * 20}{MARK}{n}" for n in range(2)]
    grid = {"args.mode": ["ok", "crash"], "env.WANDB_API_KEY": keys, "env.CACHE": f"{home}/c"}
    configure(here, command, grid, args={"password": odd})
    config = json.loads(Path("config/config.yaml").read_text())
    config["studies"]["tiny"] |= {
        "exclude": {"args.mode": "crash", "env.WANDB_API_KEY": keys[1]},
        "baseline": {"env.WANDB_API_KEY": keys[0]},
        "description": f"With {keys[0]} in {home}.",
        "interleave": True,
    }
    Path("config/config.yaml").write_text(json.dumps(config))
    Path("train.py").write_text(SCRIPT)
    start_folder(here.root)
    typed = {"networks": {"own": {"args": {"harmless": f"typed{MARK}"}}}}
    option = f"--config=networks.own.args.harmless=typed{MARK}"
    # Few variables, as the script prints them all.
    names = ("PATH", "PYTHONPATH", "HOME", "TRAINMARK_LOCK", "HF_TOKEN", "DATABASE_URL")
    variables = {name: os.environ[name] for name in names if name in os.environ}
    ended = subprocess.run(
        [sys.executable, "-m", "trainmark", "run", option], env=variables, capture_output=True
    )

    assert sorted(row["status"] for row in here.summary()) == ["failed", "ok", "ok"], ended.stderr
    rest = [*words, odd, "--secret", f"typed{MARK}", *map(variables.get, names[-2:])]
    assert sorted(map(json.loads, Path("got.jsonl").read_text().splitlines())) == [
        [mode, *rest, key, f"{home}/c"]
        for mode, key in [("crash", keys[0]), ("ok", keys[0]), ("ok", keys[1])]
    ]
    during = list(here.root.glob("during-*"))
    assert len(during) == 3
    assert all(list(folder.glob("tiny/.work/*/job.json")) for folder in during)
    assert here.study.report.exists()
    assert (here.study.root / "recipe/files/train.py").exists()
    for folder in ["results", *during]:
        assert leaks(folder, MARK, USER) == []
    assert leaks(".snakemake", MARK)  # so the search can find one
    (again,) = make_plan(load_config(overrides=typed)).studies[0].pending()
    assert again.cell.spec.cell.value("args.mode") == "crash"


def test_a_study_without_secrets_keeps_its_hash_and_its_runs(here):
    home = here.root.parent
    grid = {"env.TOKENIZERS_PARALLELISM": False, "args.data": f"{home}/a", "args.max_tokens": 512}
    command = f"python {here.root}/train.py --tokenizer gpt2 {{data}} {{max_tokens}} ~/b {{more}}"
    (old,) = as_released(configure(here, command, grid, args={"more": [f"{home}/c"]})).specs
    (new,) = resolve_studies(load_config())[0].specs
    assert USER in repr(old)
    assert USER not in repr(new)
    assert new.key != old.key
    assert new.key[-13:] == old.key[-13:]
    assert pending()
    store(here.study, replace(make_record(), spec=old))
    assert not pending()


def test_another_secret_is_another_cell(here):
    def key(token):
        return resolve_studies(load_config(overrides=token))[0].specs[0].key

    configure(here, "python train.py --token {t}")
    first, second = ({"networks": {"own": {"args": {"t": f"{MARK}{n}"}}}} for n in "12")
    assert key(first) == key(first) != key(second)


def test_a_secret_cannot_name_a_folder(here):
    os.environ["HF_TOKEN"] = f"{MARK}Token0123"
    here.configure(devices={f"cpu-{MARK}Token0123": {"kind": "cpu"}})
    with pytest.raises(UserError, match="devices: one's name holds a secret"):
        load_config()


@pytest.mark.parametrize("password", ["failed", "tensorflow", "float32", "before", "12345678"])
def test_no_password_can_spoil_a_record(here, password):
    os.environ["DB_PASSWORD"] = password
    record = replace(make_record(), id="12345678", status="failed", reason=CUT_OFF)
    record = replace(record, timing=replace(record.timing, compile_s=0.12345678))
    assert read_record(store(here.study, record)) == record


def test_what_is_made_from_an_earlier_release_s_folder_is_clean(here):
    grid = {"env.API_KEY": [f"{'long' * 12}{MARK}/{n}0123456789" for n in range(2)]}
    study = as_released(configure(here, f"python train.py --token flag{MARK} {here.root}", grid))
    study = replace(study, baseline={"env.API_KEY": grid["env.API_KEY"][0]})
    write_manifest(study.folder, study.manifest(lambda spec: None))
    for spec, status in zip(study.specs, ["ok", "failed"], strict=True):
        record = replace(
            make_record(),
            spec=spec,
            status=status,
            reason=f"in {here.root} with flag{MARK}" * (status == "failed"),
            machine=Machine(settings=spec.cell.environment),
            launch=Launch(log=f"logs/{spec.key}-0.log"),
            revision=0,
        )
        (folder := study.folder.runs / spec.key).mkdir(parents=True)
        (folder / "0-a.json").write_text(json.dumps(asdict(record)))
    (folder / "1-damaged.json").write_text("{")
    render(study.folder)
    assert [row["status"] for row in here.summary()] == ["ok", "failed"]
    assert float(here.summary()[0]["speedup"]) == 1
    assert "Change those secrets" in load_results(study.folder).notes[0]
    stored = ("/runs/", "study.json")
    assert leaks("results", MARK)
    assert [x for x in leaks("results", MARK, USER) if not any(s in x for s in stored)] == []


def test_a_recipe_says_which_secret_it_needs_and_then_gives_the_same_cells(here, tmp_path):
    Path("train.py").write_text(f"DATA = '{here.root}/data'\nNEEDS = 'MY_TOKEN'\n")
    os.environ["MY_TOKEN"] = f"shell{MARK}"
    Path("login.sh").write_text(f"export HF_TOKEN=other{MARK}\n")
    Path("packed.gz").write_bytes(gzip.compress(f"flag{MARK}".encode() * 9))
    Path(f"flag{MARK}.txt").write_text("")
    configure(here, f"python train.py --token flag{MARK}", files=["*.sh", "*.gz", "*.txt"])
    write_recipe(resolve_studies(config := load_config())[0], config)
    assert leaks("results", MARK, USER) == []
    copy = (here.study.root / "recipe/files/train.py").read_bytes()
    assert with_home_folder(copy) == Path("train.py").read_bytes()

    (alias,) = [name for name in os.environ if name.startswith("WITHHELD_")]
    del os.environ[alias]
    recipe = RecipeFolder(here.study)
    lacks = " ".join(read_recipe(recipe, tmp_path).lacks)
    assert f"the secret for --token. Set the variable {alias}" in lacks
    assert "train.py names the secret variable MY_TOKEN" in read_recipe(recipe, tmp_path).notes[0]
    theirs = load_config([recipe.config])
    (planned,) = make_plan(theirs).studies
    with pytest.raises(UserError, match=f"{alias} stands for a secret"):
        Queue(tmp_path, theirs, "host", None).add_wave(planned, 1)
    os.environ[alias] = "their own"
    assert "the secret for" not in " ".join(read_recipe(recipe, tmp_path).lacks)
    assert (
        resolve_studies(load_config([recipe.config]))[0].specs == resolve_studies(config)[0].specs
    )
