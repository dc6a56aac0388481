"""From a results folder, by way of its recipe, to a new study folder and a verdict."""

import json
import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.records import add_records, make_record
from support.workflows import TINY, Workdir
from typer.testing import CliRunner

from trainmark.cli import app
from trainmark.launch.images.plan import plan_image
from trainmark.paths import ASSETS, StudyFolder
from trainmark.plan.resolve import resolve_studies
from trainmark.recipe import write
from trainmark.recipe.write import write_locks, write_recipe
from trainmark.records.manifest import read_manifest, write_manifest
from trainmark.study.arguments import for_snakemake
from trainmark.study.config import Device
from trainmark.study.load import load_config
from trainmark.tools.reproduce import reproduction
from trainmark.tools.reproduce.child import Ended
from trainmark.workflow.starter import start_folder

MODEL = """
import keras
from sizes import WIDTH

def build(input_shape, classes):
    layers = [keras.layers.Flatten(), keras.layers.Dense(WIDTH), keras.layers.Dense(classes)]
    return keras.Sequential([keras.Input(input_shape), *layers])
"""
OWN = {"grid": {"network": "own", "device": "cpu", "batch": 100}}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    (tmp_path / "reviewer").mkdir()
    monkeypatch.chdir(tmp_path / "reviewer")
    monkeypatch.setenv("TRAINMARK_LOCK", str(tmp_path / "lock"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def author(tmp_path):
    (root := tmp_path / "author").mkdir()
    (root / "model.py").write_text(MODEL)
    (root / "sizes.py").write_text("WIDTH = 8\n")
    return Workdir(root)


def published(author):
    """The author's folder with made-up records, copied alone to the working folder."""
    with chdir(author.root):
        config = load_config()
        [study] = resolve_studies(config)
        write_manifest(study.folder, study.manifest(lambda spec: None))
        write_recipe(study, config)
        write_locks(study, {"cpu.txt": "tensorflow==2.1 --hash=sha256:0\n"}, on_host=True)
        add_records(study.folder, [replace(make_record(), spec=spec) for spec in study.specs])
    return shutil.copytree(author.study.root, Path("theirs"))


@pytest.fixture
def set_up(monkeypatch):
    """Go as far as the training. Gives the output, and the study that would be trained."""
    monkeypatch.setattr(reproduction, "_run", lambda arguments, into: Ended(0))

    def go(folder, *arguments, answer="y\n"):
        words = ["reproduce", str(folder), "--into", "again", *map(str, arguments)]
        ended = CliRunner().invoke(app, words, input=answer)
        assert ended.exit_code == 2, ended.output or ended.exception
        if "did not start" not in ended.output:
            return ended.output, None
        with chdir("again"):
            return ended.output, resolve_studies(load_config())[0]

    return go


def keys(folder):
    return {entry.key for entry in read_manifest(StudyFolder(folder)).cells}


def test_files_from_outside_the_folder_and_dotted_axes_give_the_same_runs(author, set_up):
    shutil.copytree(author.root, shared := author.root.with_name("my models"))
    (shared / "hp.json").write_text("{}")
    own = {"source": f"{shared}/model.py:build", "files": [f"{shared}/*.json"]}
    grid = OWN["grid"] | {"args.rate": [1e-5, 2], "optimizer.learning_rate": 1e-5}
    theirs = published(author.configure({"grid": grid}, networks={"own": own}))
    shutil.rmtree(shared)
    assert {spec.key for spec in set_up(theirs)[1].specs} == keys(theirs)


@pytest.mark.parametrize("answer", ["n\n", ""])
def test_it_lists_the_code_and_writes_nothing_without_a_yes(author, set_up, answer):
    networks = {"own": {"command": f"python {author.root}/sizes.py --fast"}}
    grid = OWN["grid"] | {"env.LD_PRELOAD": "mine.so"}
    study = {"grid": grid, "epochs": None, "steps": 5}
    output, _ = set_up(published(author.configure(study, networks=networks)), answer=answer)
    for code in "recipe/files/sizes.py", "python sizes.py --fast", "mine.so", "nothing was run":
        assert code in output
    assert not Path("again").exists()


def test_what_has_to_be_installed_gets_the_originals_versions(author, set_up):
    output, _ = set_up(published(author.configure()))
    assert "recipe/locks/cpu.txt" in output
    with chdir("again"):
        plan = plan_image("host", Device(kind="cpu"), "tensorflow", load_config())
    assert plan.lock.startswith("tensorflow==2.1 ")


def test_the_question_says_whether_a_container_will_be_used(author, set_up):
    theirs = published(author.configure(runtime="apptainer"))
    assert "in a container if one works" in set_up(theirs, answer="n\n")[0]
    assert "with no container" in set_up(theirs, "--config", "runtime=host", answer="n\n")[0]


def test_no_secret_reaches_the_folder_and_what_is_withheld_is_named(author, set_up, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    (author.root / ".env").write_text("DB=hunter2hunter2")
    (author.root / "hp.json").write_text('{"key": "hf_0123456789"}')
    (author.root / "extra.txt").write_text("--index-url https://me:hunter2@example.invalid/\nrich")
    own = {"source": "model.py", "files": [".env", "hp.json"], "args": {"key": "hf_0123456789"}}
    theirs = published(
        author.configure(OWN, networks={"own": own}, images={"requirements": "extra.txt"})
    )
    stored = b"".join(path.read_bytes() for path in theirs.glob("recipe/**/*") if path.is_file())
    assert [secret for secret in (b"hunter2", b"hf_0123") if secret in stored] == []
    assert "\nnumpy==" in (theirs / "recipe/locks/host.txt").read_text()
    assert "lacks .env, hp.json (may hold a secret)" in set_up(theirs)[0]


def test_a_file_too_large_to_keep_can_be_supplied(author, set_up, monkeypatch):
    monkeypatch.setattr(write, "MOST_MB", 0.01)
    (author.root / "table.bin").write_bytes(bytes(20_000))
    own = {"source": "model.py", "files": "table.bin"}
    theirs = published(author.configure(OWN, networks={"own": own}))
    assert "lacks table.bin (over 0.01 MB in all)" in set_up(theirs)[0]
    Path("again").mkdir()
    shutil.copy(author.root / "table.bin", "again")
    assert {spec.key for spec in set_up(theirs)[1].specs} == keys(theirs)


def test_a_private_dataset_is_asked_for_and_must_have_its_checksum(author, set_up):
    for name, seed in ("points.npz", 0), ("other.npz", 1):
        x = np.random.RandomState(seed).rand(200, 4).astype("float32")
        np.savez(author.root / name, x=x, y=np.arange(200) % 2)
    datasets = {"points": {"path": "points.npz"}}
    theirs = published(author.configure({"dataset": "points"}, datasets=datasets))
    assert not list(theirs.rglob("*.npz"))
    assert "add --data points=PATH" in set_up(theirs)[0]
    assert "not the dataset 'points'" in set_up(theirs, f"--data=points={author.root}/other.npz")[0]
    _, study = set_up(theirs, f"--data=points={author.root}/points.npz")
    assert {spec.key for spec in study.specs} == keys(theirs)


def test_another_sites_profiles_are_mapped_and_a_cpu_never_takes_a_gpus_name(author, set_up):
    devices = {
        "big": {"kind": "cpu", "threads": 9999, "slurm": {"partition": "theirs"}},
        "a100": {"kind": "gpu"},
        "tpu": {"kind": "tpu", "address": "tpu.invalid:8470"},
    }
    study = {"grid": TINY["grid"] | {"device": "all"}, "baseline": {"device": "A100"}}
    theirs = published(author.configure(study | {"labels": {"a100": "A100"}}, devices=devices))
    output, study = set_up(theirs, "--device", "a100=cpu")
    assert list(study.devices) == ["big", "cpu-for-a100", "tpu"]
    assert (study.baseline, study.settings.labels) == ({"device": "cpu-for-a100"}, {})
    assert (study.devices["tpu"].address, study.devices["big"].slurm.partition) == (None, None)
    assert "had 9999 threads" in output
    assert "add --device tpu=PROFILE" in output


@pytest.mark.parametrize("place", ["../../../outside.py", "link.py"])
def test_a_recipe_cannot_reach_outside_its_folder(author, set_up, place):
    theirs = published(author.configure(OWN, networks={"own": {"source": "model.py"}}))
    (theirs / "recipe/files/link.py").symlink_to(author.root / "model.py")
    (theirs / "recipe/contents.json").write_text(json.dumps({"files": {place: {"sha256": None}}}))
    assert "names a file outside its folder" in set_up(theirs)[0]


def test_a_study_folder_of_ones_own_is_not_written_over(author, set_up):
    theirs = published(author.configure())
    Workdir(Path("again")).configure()
    assert "already a study folder" in set_up(theirs)[0]


def test_the_shipped_example_is_rebuilt_from_its_records(set_up):
    output, study = set_up(ASSETS / "examples/quick")
    assert "no recipe/" in output
    assert {s.key for s in study.specs} == {p.name for p in ASSETS.glob("examples/quick/runs/*")}


def test_a_released_folder_runs_what_it_can_and_takes_what_it_lacks(set_up):
    released = ASSETS / "tests/released/folder"
    output, study = set_up(theirs := released / "results/finished")
    assert ("--source own=FILE.py" in output, "--data points=PATH" in output) == (True, True)
    assert [spec.cell.name for spec in study.specs] == ["mlp-cpu-b64"]
    given = f"--source=own={released}/model.py", f"--data=points={released}/points.npz"
    rebuilt = {spec.key for spec in set_up(theirs, *given)[1].specs}
    assert rebuilt == {key for key in keys(theirs) if "-cpu-" in key}


@pytest.mark.slow
def test_a_users_model_reproduces_alone_and_an_altered_loss_does_not(tmp_path, monkeypatch):
    start_folder(author := tmp_path / "author", "keras")
    brief = "studies.mine={repeats: 1, epochs: 1, grid: {batch: 32}}"
    Workdir(author, framework=True).run(
        "--until", "study", *for_snakemake(["--config", "runtime=host", brief])
    )
    theirs = shutil.copytree(author / "results/mine", Path("theirs"))
    shutil.rmtree(author)
    words = ["reproduce", "theirs", "--into", "again", "--yes", "--until", "study"]
    ended = CliRunner().invoke(app, words)
    assert ended.exit_code == 0, ended.output
    assert "The study reproduces." in Path("again/reproduction.html").read_text()

    monkeypatch.setattr(reproduction, "_run", lambda arguments, into: Ended(1))
    ended = CliRunner().invoke(app, words)
    assert (ended.exit_code, "agree" in ended.output) == (3, False)
    assert "The run here failed" in Path("again/reproduction.html").read_text()

    [path] = theirs.glob("runs/*/*.json")
    record = json.loads(path.read_text())
    record["history"]["loss"][0] *= 0.9
    path.write_text(json.dumps(record))
    monkeypatch.setattr(reproduction, "_run", lambda arguments, into: Ended(0))  # its run is stored
    ended = CliRunner().invoke(app, words)
    assert (ended.exit_code, "mine-cpu-b32: differs" in ended.output) == (1, True)
