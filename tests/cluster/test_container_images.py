"""Choosing an engine and getting an image, against real engines and a registry on loopback."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil
import pytest
from support import engines, registry

from trainmark.launch.images import choice as images_auto
from trainmark.launch.images.build import build_image, forget_if_gone
from trainmark.launch.images.choice import choose_runtime
from trainmark.launch.images.plan import RECIPES, plan_image
from trainmark.launch.runtimes import runtime_named
from trainmark.launch.runtimes.apptainer import ISOLATION
from trainmark.launch.runtimes.container import VENV, Mount
from trainmark.launch.runtimes.task import Task
from trainmark.spec.errors import UserError
from trainmark.study.config import Config, Device

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("container_engines")]

CPU = Device(kind="cpu")
NEEDS = [(CPU, "tensorflow")]
both_engines = pytest.mark.parametrize("engine", ["apptainer", "podman"])


@pytest.fixture(scope="module")
def published(container_engines) -> Iterator[str]:
    with registry.serving(engines.BASE) as reference:
        yield reference


@pytest.fixture
def port() -> Iterator[socket.socket]:
    """It refuses connections; after `listen` it takes them and never answers."""
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        yield ours


@pytest.fixture(autouse=True)
def own_download_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("APPTAINER_CACHEDIR", str(tmp_path / "downloads"))


def at(port: socket.socket) -> str:
    return f"127.0.0.1:{port.getsockname()[1]}/tests/base:1.0"


def on(base: str, tmp_path: Path, **settings) -> Config:
    return Config(cache=str(tmp_path / "cache"), images={"base": base}, **settings)


@both_engines
def test_auto_takes_the_first_engine_that_can_pull_and_keeps_nothing(
    engine, published, tmp_path, monkeypatch
):
    monkeypatch.setattr(images_auto, "FETCH_SECONDS", 60)
    if engine == "podman":
        monkeypatch.setenv("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
    choice = choose_runtime(on(published, tmp_path), NEEDS)
    assert choice.why == f"{engine}, the first engine that works and can pull images."
    assert not list(tmp_path.glob("**/sha256/*"))


def test_auto_prefers_an_engine_that_has_the_base_to_one_that_would_pull(tmp_path):
    assert choose_runtime(on(engines.BASE_TAG, tmp_path), NEEDS).runtime == "podman"


def test_auto_ends_on_the_host_when_the_base_cannot_be_fetched(port, tmp_path, monkeypatch):
    monkeypatch.setattr(images_auto, "FETCH_SECONDS", 60)
    choice = choose_runtime(on(at(port), tmp_path), NEEDS)
    assert choice.runtime == "host"
    assert "\n" not in choice.why
    for engine in ("apptainer", "podman"):
        assert f"{engine}: it cannot fetch {at(port)}: connection refused" in choice.why


def test_auto_gives_up_on_a_registry_that_never_answers(port, tmp_path, monkeypatch):
    monkeypatch.setattr(images_auto, "FETCH_SECONDS", 1)
    port.listen()
    choice = choose_runtime(on(at(port), tmp_path), NEEDS)
    assert choice.runtime == "host"
    assert choice.why.count("no answer within 1 s") == 2


def test_auto_passes_over_an_engine_that_cannot_start_a_container(port, tmp_path, monkeypatch):
    broken = tmp_path / "containers.conf"
    broken.write_text('[engine]\nruntime = "not-installed"\n')
    monkeypatch.setenv("CONTAINERS_CONF", str(broken))
    monkeypatch.setenv("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
    choice = choose_runtime(on(engines.BASE_TAG, tmp_path), NEEDS)
    assert choice.runtime == "host"
    assert "not-installed" in choice.why


@both_engines
def test_a_ready_image_is_pulled_once_and_again_after_it_is_removed(engine, published, tmp_path):
    config, log = Config(cache=str(tmp_path / "my cache")), tmp_path / "log"
    plan = plan_image(engine, Device(kind="cpu", image=published), "tensorflow", config)
    image = build_image(plan, log)
    task, runtime = Task("trainmark.paths"), runtime_named(engine)
    command = runtime.command(task, image)
    assert subprocess.run(command.argv, env=command.environment).returncode == 0
    runtime.clean_up(task)

    pulled = log.read_text()
    assert build_image(plan, log) == image
    assert log.read_text() == pulled
    forget_if_gone(plan)
    assert plan.description.exists()

    if engine == "podman":
        subprocess.run(["podman", "rmi", published], check=True)
    else:
        Path(image.reference).unlink()
    forget_if_gone(plan)
    assert not plan.description.exists()
    build_image(plan, log)
    assert log.read_text() != pulled
    if engine == "podman":
        subprocess.run(["podman", "rmi", published], check=True)


@both_engines
def test_a_base_that_cannot_be_fetched_is_named_and_leaves_no_image(engine, port, tmp_path):
    plan = plan_image(engine, CPU, "tensorflow", on(at(port), tmp_path))
    with pytest.raises(UserError) as error:
        build_image(plan, tmp_path / "log")
    for part in (f"{engine} could not build", at(port), "connection refused", "images.base"):
        assert part in str(error.value)
    assert [path.suffix for path in plan.folder.iterdir()] in ([], [".lock"])


def test_a_base_without_python_is_named_as_the_cause(tmp_path):
    base = tmp_path / "old base"
    shutil.copytree(engines.BASE, base, symlinks=True, ignore=shutil.ignore_patterns("python3*"))
    plan = plan_image("apptainer", CPU, "tensorflow", on(str(base), tmp_path))
    with pytest.raises(UserError, match=r"images\.base needs Python 3\.11 or later"):
        build_image(plan, tmp_path / "log")
    assert not plan.description.exists()


@pytest.mark.parametrize(
    ("engine", "number"), [("apptainer", signal.SIGTERM), ("podman", signal.SIGINT)]
)
def test_a_stopped_build_leaves_nothing_behind(engine, number, port, tmp_path):
    port.listen()
    port.settimeout(120)
    # A lock of its own keeps Podman from reusing a layer. pip then waits for our port.
    (tmp_path / "cpu.txt").write_text(f"six==1.17.0 --hash=sha256:{'0' * 64}\n")
    config = engines.settings(engine) | {"cache": str(tmp_path / "cache")}
    code = f"""
from pathlib import Path
from trainmark.launch.images import plan as images
images.LOCKS = Path({str(tmp_path)!r})
from trainmark.launch.images.build import build_image
from trainmark.study.config import Config, Device
plan = images.plan_image({engine!r}, Device(kind="cpu"), "tensorflow", Config(**{config!r}))
build_image(plan, images.LOCKS / "log")
"""
    (scratch := tmp_path / "scratch").mkdir()
    index = f"http://127.0.0.1:{port.getsockname()[1]}/simple"
    variables = os.environ | {"PIP_INDEX_URL": index, "PIP_EXTRA_INDEX_URL": ""}
    variables["TMPDIR"] = str(scratch)
    with subprocess.Popen([sys.executable, "-c", code], env=variables) as builder, port.accept()[0]:
        helpers = psutil.Process(builder.pid).children(recursive=True)
        builder.send_signal(number)
        try:
            assert builder.wait(60) != 0
        finally:
            builder.terminate()  # or a failure would wait for it for ever
        assert psutil.wait_procs(helpers, timeout=10)[1] == []
    assert engines.containers() == []
    assert list(scratch.iterdir()) == []
    assert {path.suffix for path in (tmp_path / "cache/images").iterdir()} <= {".lock"}


def test_an_ordinary_user_gets_infinibands_libraries_with_nccl():
    """The lock names NCCL for no platform, so that nothing large is fetched."""
    user = pwd.getpwnam("nobody")
    with tempfile.TemporaryDirectory() as name:
        context, packages, work = folders = [Path(name, each) for each in ("mnt", "venv", "work")]
        for folder in (Path(name), *folders):
            folder.mkdir(exist_ok=True)
            os.chown(folder, user.pw_uid, user.pw_gid)
        shutil.copy(RECIPES / "install.sh", context)
        (context / "locked.txt").write_text('nvidia-nccl-cu13==2.32.3 ; sys_platform == "none"\n')
        mounts = [Mount(context, Path("/mnt")), Mount(packages, VENV, writable=True)]
        enter = ["apptainer", "exec", *ISOLATION, f"--workdir={work}"]
        enter += [*(mount.option for mount in mounts), str(engines.BASE)]
        load = "import ctypes; ctypes.CDLL('libibverbs.so.1'); ctypes.CDLL('libmlx5-rdmav34.so')"

        def status(*command):
            own = {"PATH": os.environ["PATH"], "HOME": name}
            ids = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
            return subprocess.run([*enter, *command], env=own, cwd=name, **ids).returncode

        assert status("env", "HOME=/tmp", "sh", "/mnt/install.sh", "locked", "/mnt/locked.txt") == 0
        assert status("python3", "-c", load) != 0
        assert status(VENV / "bin/with-rdma", "python3", "-c", load) == 0
