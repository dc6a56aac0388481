"""Studies through the real workflow, in images built from containers/."""

import csv
import json
import os
import pwd
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pytest
import yaml
from PIL import Image as Picture
from support import engines

from trainmark.paths import ASSETS

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("container_engines")]

both_engines = pytest.mark.parametrize("engine", ["apptainer", "podman"])
# The model reports what it can import where it runs.
MODEL = """
import importlib.util
import keras

def build(input_shape, classes):
    print("planted is visible:", importlib.util.find_spec("planted") is not None)
    layers = [keras.layers.Flatten(), keras.layers.Dense(32, "relu"), keras.layers.Dense(classes)]
    return keras.Sequential([keras.Input(input_shape), *layers])
"""
MODEL_WITH_EXTRA = """
import keras
import tomli_w
from beside import WORD

def build(input_shape, classes):
    print(tomli_w.dumps({"extra": WORD, "read": open("conf/word.txt").read()}))
    layers = [keras.layers.Flatten(), keras.layers.Dense(classes)]
    return keras.Sequential([keras.Input(input_shape), *layers])
"""


def make_folder(parent: Path, settings: dict[str, Any], model: str = MODEL, **study: Any) -> Path:
    folder = parent / "my study"
    (folder / "planted" / "planted").mkdir(parents=True)
    (folder / "planted" / "planted" / "__init__.py").touch()
    (folder / "mine.py").write_text(model)
    grid = {"network": "mine", "device": "cpu", "batch": 32}
    tiny = {"dataset": "fashion-mnist-sample", "grid": grid, "epochs": 2, "repeats": 1} | study
    networks = {"mine": {"source": "mine.py:build"}}
    config = {"run": "tiny", "networks": networks, "studies": {"tiny": tiny}} | settings
    (folder / "study.yaml").write_text(yaml.safe_dump(config))
    return folder


def start(folder: Path, python: list[str] | None = None, **variables: str) -> subprocess.Popen:
    argv = [*(python or [sys.executable]), "-m", "snakemake", "--cores", "all"]
    shutil.copy(ASSETS / "Snakefile", folder)
    argv += ["--configfile", "study.yaml"]
    own = {"PYTHONPATH": str(folder / "planted"), "TRAINMARK_LOCK": str(folder / "lock")}
    with (folder.parent / "output").open("w") as output:
        return subprocess.Popen(
            argv,
            cwd=folder,
            env=os.environ | own | variables,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def output_of(folder: Path) -> str:
    return (folder.parent / "output").read_text()


def run(folder: Path, python: list[str] | None = None, **variables: str) -> None:
    status = start(folder, python, **variables).wait()
    assert status == 0, output_of(folder) + log_of(folder)


def log_of(folder: Path) -> str:
    return "".join(log.read_text() for log in folder.glob("results/tiny/logs/*.log"))


def records_of(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in folder.glob("results/tiny/runs/*/*")]


def assert_trained_in(engine: str, folder: Path, host_record: dict[str, Any]) -> None:
    (record,) = records_of(folder)
    assert (record["status"], record["launch"]["runtime"]) == ("ok", engine)
    assert len(record["launch"]["image_digest"].removeprefix("sha256:")) == 64
    for column in ("loss", "val_loss"):
        assert len(record["history"][column]) == 2
        assert record["history"][column] == pytest.approx(host_record["history"][column], abs=1e-6)
    assert "planted is visible: False" in log_of(folder)
    assert (folder / "results/tiny/report.html").exists()


@pytest.fixture(scope="module")
def host_record(tmp_path_factory) -> dict[str, Any]:
    folder = make_folder(tmp_path_factory.mktemp("host"), {"runtime": "host"})
    run(folder)
    assert "planted is visible: True" in log_of(folder)
    (record,) = records_of(folder)
    return record


@pytest.mark.parametrize(("asked", "engine"), [("auto", "apptainer"), ("podman", "podman")])
def test_an_image_gives_the_hosts_losses_and_hides_its_packages(
    asked, engine, host_record, tmp_path
):
    folder = make_folder(tmp_path, engines.settings(engine) | {"runtime": asked})
    run(folder)
    assert_trained_in(engine, folder, host_record)
    assert engines.containers() == []


@pytest.fixture
def open_folder() -> Iterator[Path]:
    """pytest's own folders are closed to other users."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


def python_for_everyone(folder: Path) -> Path:
    """Copies of the checkout and its packages under the system's Python: any may be private."""
    version = f"python{sysconfig.get_python_version()}"
    system = shutil.which(version, path="/usr/local/bin:/usr/bin")
    assert system, f"The test needs a {version} that all users can run."
    subprocess.run([system, "-m", "venv", "--without-pip", folder], check=True)
    frameworks = ("tensorflow", "torch", "triton", "nvidia", "jaxlib")  # the image has its own
    packages = Path(sysconfig.get_path("purelib"))
    shutil.copytree(
        packages,
        folder / "packages",
        ignore=lambda parent, names: frameworks if Path(parent) == packages else (),
    )
    shutil.copytree(ASSETS, folder / "checkout", ignore=shutil.ignore_patterns(".*", "results"))
    paths = f"{folder / 'packages'}\n{folder / 'checkout/src'}\n"
    (folder / "lib" / version / "site-packages" / "checkout.pth").write_text(paths)
    return folder / "bin" / "python"


def test_an_ordinary_user_needs_neither_root_nor_fakeroot(host_record, open_folder):
    user, cache = pwd.getpwnam("nobody"), engines.BUILT / "unprivileged"
    folder = make_folder(open_folder, engines.settings("apptainer") | {"cache": str(cache)})
    home = open_folder / "home"
    for owned in (folder, home, cache):
        owned.mkdir(exist_ok=True)
        os.chown(owned, user.pw_uid, user.pw_gid)
    become = ["setpriv", f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"]
    own = ["env", "-u", "APPTAINER_DROP_CAPS", str(python_for_everyone(open_folder / "venv"))]
    homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "APPTAINER_CACHEDIR"), str(home))
    run(folder, [*become, *own], USER=user.pw_name, APPTAINER_CONFIGDIR=str(home), **homes)

    assert_trained_in("apptainer", folder, host_record)
    (description,) = cache.glob("images/*.json")
    image = json.loads(description.read_text())
    assert image["reference"] == str(engines.BASE)
    assert Path(image["packages"]).stat().st_uid == user.pw_uid
    assert {path.stat().st_uid for path in (folder / "results").rglob("*")} == {user.pw_uid}


def test_a_users_model_pictures_and_extra_package_reach_a_report(tmp_path):
    settings = engines.settings("podman") | {"datasets": {"shades": {"path": "my pictures"}}}
    settings["images"]["requirements"] = "requirements.txt"
    optimizer = {"name": "adam", "learning_rate": 0.05}
    folder = make_folder(
        tmp_path, settings, MODEL_WITH_EXTRA, dataset="shades", epochs=15, optimizer=optimizer
    )
    (folder / "beside.py").write_text("WORD = 'imported'")
    (folder / "conf").mkdir()
    (folder / "conf/word.txt").write_text("from the working folder")
    (folder / "requirements.txt").write_bytes(b"\xef\xbb\xbftomli-w==1.2.0\r\n")
    random = np.random.default_rng(0)
    for channel, label in enumerate(["red", "green"]):
        (folder / "my pictures" / label).mkdir(parents=True)
        for number in range(40):
            pixels = random.integers(0, 100, (8, 8, 3), dtype=np.uint8)
            pixels[..., channel] += 150
            Picture.fromarray(pixels).save(folder / "my pictures" / label / f"{number}.png")
    run(folder)

    with (folder / "results/tiny/tables/runs.csv").open() as table:
        (row,) = csv.DictReader(table)
    assert (row["status"], row["runtime"], float(row["accuracy"])) == ("ok", "podman", 1.0)
    assert 'extra = "imported"' in log_of(folder)
    assert 'read = "from the working folder"' in log_of(folder)
    assert "mine" in (folder / "results/tiny/report.html").read_text()


def processes_about(folder: Path) -> list[list[str]]:
    found = psutil.process_iter(["cmdline", "cwd"])
    return [
        process.info["cmdline"]
        for process in found
        if str(folder) in " ".join([*(process.info["cmdline"] or []), process.info["cwd"] or ""])
    ]


@both_engines
def test_ctrl_c_leaves_no_process_no_container_and_no_record(engine, tmp_path):
    folder = make_folder(tmp_path, engines.settings(engine), epochs=100_000)
    workflow = start(folder)
    try:
        while "epoch" not in log_of(folder).lower():
            assert workflow.poll() is None, output_of(folder) + log_of(folder)
            time.sleep(0.2)
        assert any("worker.py" in " ".join(argv) for argv in processes_about(folder))
    finally:
        os.killpg(workflow.pid, signal.SIGINT)
    assert workflow.wait(120) != 0

    assert processes_about(folder) == []
    assert engines.containers() == []
    assert records_of(folder) == []
    assert list(folder.glob("results/tiny/.work/**/checkpoint-*.npz"))


def test_a_missing_engine_is_one_clear_message(tmp_path):
    folder = make_folder(tmp_path, engines.settings("apptainer"))
    for program in ("bash", "which"):  # all that Snakemake needs to start
        (tmp_path / program).symlink_to(shutil.which(program))
    assert start(folder, PATH=str(tmp_path)).wait() != 0
    assert "runtime: apptainer is not installed, or not on PATH." in output_of(folder)
    assert "Traceback" not in output_of(folder)
    assert records_of(folder) == []


def test_a_failed_build_names_its_cause_and_its_log(tmp_path):
    settings = engines.settings("podman")
    settings["images"]["requirements"] = "requirements.txt"
    folder = make_folder(tmp_path, settings)
    (folder / "requirements.txt").write_text("einops=0.8\n")
    assert start(folder).wait() != 0

    message = next(line for line in output_of(folder).splitlines() if "could not build" in line)
    assert "podman could not build the cpu image" in message
    assert "Invalid requirement: 'einops=0.8'" in message
    assert "Check images.requirements" in message
    assert "einops=0.8" in Path(message.rpartition("output is in ")[2]).read_text()
    assert "Traceback" not in output_of(folder)
    assert records_of(folder) == []
    assert engines.containers() == []


@both_engines
def test_short_runs_take_turns_in_containers_and_learn_the_same(tmp_path, engine, host_record):
    grid = {"network": "mine", "device": "cpu", "batch": 32, "env.NAME": ["a", "b"]}
    study = {"grid": grid, "interleave": True, "timed_seconds": 2}
    folder = make_folder(tmp_path, engines.settings(engine) | {"runtime": engine}, **study)
    run(folder)
    one, other = records = records_of(folder)
    assert one["launch"]["turns"] == other["launch"]["turns"] is not None
    for record in records:
        assert (record["status"], record["launch"]["runtime"]) == ("ok", engine)
        assert record["history"]["loss"] == pytest.approx(host_record["history"]["loss"], abs=1e-6)
        assert sum(record["timing"]["window_s"]) > 1  # the start of each turn is left out
