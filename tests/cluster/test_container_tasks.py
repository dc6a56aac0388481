"""What a task finds inside a real container, and what it leaves behind."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from support import engines

from trainmark.launch.images.build import build_image
from trainmark.launch.images.plan import plan_image
from trainmark.launch.runtimes import runtime_named
from trainmark.launch.runtimes.task import Image, Task
from trainmark.paths import PACKAGE
from trainmark.study.config import Config, Device

pytestmark = pytest.mark.cluster

SECRET = {"WITHHELD_0123abcd": "two\nlines, and $HOME"}
AWKWARD = '{"hosts": ["a:1", "b:2"], "shell": "$(echo no) `no` $HOME"}'
LOOK_AROUND = """
import importlib.util, json, os, socket, sys, trainmark
from pathlib import Path
from trainmark.machine.limits import host_memory_bytes

data, out, *elsewhere = map(Path, sys.argv[1:])
Path("/tmp/large").write_bytes(bytes(100_000_000))
try:
    (data / "new").touch()
except OSError:
    pass
out.joinpath("seen.json").write_text(json.dumps({
    "environment": dict(os.environ),
    "data": (data / "x").read_text(),
    "elsewhere": [str(path) for path in elsewhere if path.exists()],
    "importable": [name for name in ("planted", "snakemake", "pandas", "keras", "tensorflow")
                   if importlib.util.find_spec(name)],
    "beside_trainmark": os.listdir(Path(trainmark.__file__).parents[1]),
    "code_writable": os.access(trainmark.__file__, os.W_OK),
    "cpus": sorted(os.sched_getaffinity(0)),
    "host": socket.gethostname(),
    "memory": host_memory_bytes(),
}))
sys.exit(7)
"""
WAIT = """
import os, signal, subprocess, sys, time
from pathlib import Path

def stop(*_):
    import sqlite3  # read from the image only now, as saving a checkpoint would
    sys.exit(75)

signal.signal(signal.SIGTERM, stop)
child = subprocess.Popen(["sleep", "120"]).pid if sys.argv[2] == "child" else os.getpid()
Path(sys.argv[1] + ".new").write_text(f"{os.getpid()} {child}")
os.rename(sys.argv[1] + ".new", sys.argv[1])
time.sleep(120)
"""


@pytest.fixture(scope="module", params=["apptainer", "podman"])
def image(request, container_engines, tmp_path_factory) -> Image:
    config = Config(**engines.settings(request.param))
    plan = plan_image(request.param, Device(kind="cpu"), "tensorflow", config)
    return build_image(plan, tmp_path_factory.mktemp("build") / "log")


@contextmanager
def started(task: Task, image: Image) -> Iterator[subprocess.Popen]:
    runtime = runtime_named(image.runtime)
    try:
        command = runtime.command(task, image)
        yield subprocess.Popen(command.argv, env=command.environment, start_new_session=True)
    finally:
        runtime.clean_up(task)


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_task_sees_its_mounts_and_settings_and_nothing_else_of_the_host(
    image, tmp_path, monkeypatch
):
    data = tmp_path / 'da ta, "a":b=é'
    out, planted, script = data / "out", tmp_path / "planted.py", tmp_path / "look.py"
    out.mkdir(parents=True)
    (data / "x").write_text("samples")
    planted.touch()
    script.write_text(LOOK_AROUND)
    for name in ("PYTHONPATH", "APPTAINERENV_PYTHONPATH", "APPTAINER_BIND", "SECRET"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "300")
    home = [path for path in Path.home().iterdir() if not Path(f"{engines.BASE}{path}").exists()]
    # The folders that lead to a mount exist inside too, but are empty.
    home = [path for path in home if not data.is_relative_to(path)]
    elsewhere = [planted, PACKAGE / "paths.py", Path(pytest.__file__), *home]
    arguments = tuple(map(str, [data, out, *elsewhere]))
    task = Task(script, arguments, (data,), (out,), {"TF_CONFIG": AWKWARD} | SECRET)
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cpus)})
    try:
        with started(task, image) as process:
            assert process.wait(120) == 7
    finally:
        os.sched_setaffinity(0, cpus)

    seen = json.loads((out / "seen.json").read_text())
    assert seen["data"] == "samples"
    assert not (data / "new").exists()
    assert seen["elsewhere"] == []
    assert seen["importable"] == ["keras", "tensorflow"]
    assert seen["beside_trainmark"] == ["trainmark"]
    assert not seen["code_writable"]
    assert seen["environment"]["TF_CONFIG"] == AWKWARD
    assert SECRET.items() <= seen["environment"].items()
    assert seen["environment"]["CUDA_VISIBLE_DEVICES"] == ""
    assert "SECRET" not in seen["environment"]
    assert seen["cpus"] == [max(cpus)]
    assert seen["memory"] == 300 * 2**20
    assert seen["host"] == os.uname().nodename
    assert (out / "seen.json").stat().st_uid == os.getuid()
    assert not Path(tempfile.gettempdir(), task.name).exists()


@pytest.mark.parametrize(
    ("number", "statuses"), [(signal.SIGTERM, {75}), (signal.SIGKILL, {-9, 137})]
)
def test_a_signal_reaches_the_task_and_nothing_outlives_it(image, tmp_path, number, statuses):
    script, ready = tmp_path / "wait.py", tmp_path / "ready"
    script.write_text(WAIT)
    with_child = "child" if number == signal.SIGKILL else "alone"
    task = Task(script, (str(ready), with_child), writable=(tmp_path,))
    with started(task, image) as process:
        while not ready.exists():
            assert process.poll() is None
            time.sleep(0.05)
        helpers = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        runtime_named(image.runtime).signal(task, process.pid, number)
        assert process.wait(60) in statuses
    pids = [*helpers, *map(int, ready.read_text().split())]
    deadline = time.monotonic() + 20
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, pids))
    assert task.name not in engines.containers()


def test_a_build_leaves_no_setting_of_the_host_in_the_image(image, tmp_path):
    script = tmp_path / "look.py"
    script.write_text(
        "import sys, pathlib\n"
        "files = [*pathlib.Path('/mnt').iterdir(), *pathlib.Path('/opt/trainmark').iterdir()]\n"
        "sys.exit(any(f.stat().st_size for f in files if f.name in ('pip.env', 'ca.pem')))"
    )
    with started(Task(script), image) as process:
        assert process.wait(60) == 0
