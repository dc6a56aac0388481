"""The real uv builds environments, from an index of tiny packages that the tests write."""

import hashlib
import os
import socket
import subprocess
import sys
import zipfile

import pytest

from trainmark.launch.images.plan import plan_image
from trainmark.machine import environments
from trainmark.machine.environments import LOCKS, build_environment, make_importable, python_of
from trainmark.spec.errors import UserError
from trainmark.study.config import Config, Device


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a package on the only index, and gives its line of a lock."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    (index := tmp_path / "index").mkdir()
    settings = {"PIP_INDEX_URL": index.as_uri(), "UV_NO_CONFIG": "1", "UV_HTTP_RETRIES": "0"}
    for name, value in (settings | {"UV_CACHE_DIR": str(tmp_path / "uv")}).items():
        monkeypatch.setenv(name, value)

    def published(name, version):
        (folder := index / name).mkdir(exist_ok=True)
        module = name.replace("-", "_")
        wheel, info = (
            folder / f"{module}-{version}-py3-none-any.whl",
            f"{module}-{version}.dist-info",
        )
        with zipfile.ZipFile(wheel, "w") as files:
            files.writestr(f"{module}.py", f"VERSION = {version!r}")
            about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            files.writestr(f"{info}/METADATA", about)
            files.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            files.writestr(f"{info}/RECORD", "")
        links = (f'<a href="{each.name}">{each.name}</a>' for each in folder.glob("*.whl"))
        (folder / "index.html").write_text("".join(links))
        digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
        return f"{name}=={version} \\\n    --hash=sha256:{digest}\n"

    return published


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my cache").mkdir()
    return tmp_path / "my cache" / "built"


def version_in(folder, module):
    code = f"import {module}; print({module}.VERSION)"
    ended = subprocess.run([python_of(folder), "-I", "-c", code], capture_output=True, text=True)
    return ended.stdout.strip() or None


def test_it_says_what_it_fetches_and_keeps_the_locked_versions(publish, folder, tmp_path, capsys):
    lock = "# 12 MB to download\n" + publish("tensorflow", "1.0")
    publish("tensorflow", "2.0")
    publish("mine", "3.0")
    build_environment(folder, lock, tmp_path / "log", "mine\ntensorflow\n")
    assert "Fetching tensorflow and what it needs, about 12 MB" in capsys.readouterr().err
    assert (version_in(folder, "tensorflow"), version_in(folder, "mine")) == ("1.0", "3.0")


def test_a_package_with_another_hash_is_refused_and_nothing_is_kept(publish, folder, tmp_path):
    lock = publish("jax", "1.0").partition("sha256:")[0] + f"sha256:{'0' * 64}\n"
    with pytest.raises(UserError, match=r"(?i)jax could not be installed.*hash"):
        build_environment(folder, lock, tmp_path / "log")
    assert list(folder.parent.iterdir()) == []


def test_offline_it_names_the_extra_and_nothing_is_kept(publish, folder, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
    with pytest.raises(UserError, match=r"refused.*install trainmark with its `tensorflow` extra"):
        build_environment(folder, publish("tensorflow-cpu", "1.0"), tmp_path / "log")
    assert list(folder.parent.iterdir()) == []


def test_a_killed_build_ends_uv_and_the_next_starts_afresh(publish, folder, tmp_path):
    lock, log = publish("jax", "1.0"), tmp_path / "log"
    code = (
        "import sys, pathlib; from trainmark.machine.environments import build_environment as b; "
        "b(pathlib.Path(sys.argv[1]), sys.argv[2], pathlib.Path(sys.argv[3]))"
    )
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        index = {"PIP_INDEX_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        build = subprocess.Popen(
            [sys.executable, "-c", code, folder, lock, log], env=os.environ | index
        )
        with silent.accept()[0] as request:
            build.kill()
            request.settimeout(20)
            while request.recv(4096):  # until uv has gone too
                pass
        build.wait()
    assert not folder.exists()
    build_environment(folder, lock, log)
    assert (list(folder.parent.iterdir()), version_in(folder, "jax")) == ([folder], "1.0")


@pytest.mark.parametrize(
    ("wanted", "offered", "torch", "cuda"),
    [(True, True, "1.0+cpu", None), (True, False, "1.0", "9"), (False, True, "1.0", "9")],
)
def test_cpu_builds_are_taken_if_they_are_wanted_and_the_index_has_them(
    publish, folder, tmp_path, wanted, offered, torch, cuda
):
    lock = publish("nvidia-cudnn", "9") + publish("nvidia-ml-py", "2") + publish("torch", "1.0")
    if offered:
        publish("torch", "1.0+cpu")
    build_environment(folder, lock, tmp_path / "log", cpu_builds=wanted)
    found = [version_in(folder, name) for name in ("torch", "nvidia_cudnn", "nvidia_ml_py")]
    assert found == [torch, cuda, "2"]


def test_a_library_for_planning_is_fetched_once_and_imported_here(publish, tmp_path, monkeypatch):
    (tmp_path / "own.txt").write_text(publish("only-for-planning", "4"))
    monkeypatch.setattr(environments, "LOCKS", tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    make_importable("only_for_planning", "own", tmp_path / "cache")
    assert __import__("only_for_planning").VERSION == "4"
    del sys.modules["only_for_planning"]


@pytest.mark.parametrize(
    ("name", "text", "runtime", "pins"),
    [
        ("cpu.txt", "tensorflow==2.1 --hash=sha256:0", "podman", ["tensorflow==2.1"]),
        ("cpu.txt", "tensorflow==2.1", "host", ["tensorflow==2.1"]),
        ("cpu.txt", "tensorflow==2.1", "podman", None),
        (
            "host.txt",
            "Keras==3.1\npytest==8\ntensorflow==2.1\n",
            "host",
            ["keras==3.1", "cpu==2.1"],
        ),
        ("host.txt", "Keras==3.1\ntorch==2.1\n", "host", None),
    ],
)
def test_a_folders_own_locks_serve_where_they_can(tmp_path, name, text, runtime, pins):
    (tmp_path / name).write_text(text)
    config = Config(images={"locks": str(tmp_path)})
    lock = plan_image(runtime, Device(kind="cpu"), "tensorflow", config).lock
    assert all(pin in lock for pin in pins) if pins else lock == (LOCKS / "cpu.txt").read_text()
    assert "pytest" not in lock
