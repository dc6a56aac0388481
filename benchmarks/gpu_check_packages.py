"""Keras and the worker's other needs, in a scratch folder beside a user's own framework."""

import re
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

LOCKS = Path(__file__).resolve().parents[1] / "envs"
_GLIBCS = ("2_28", "2_27", "2_24", "2_17", "2_12", "2_5")  # pip takes only those that are named


def _pins(lock: str) -> dict[str, str]:
    """With hashes and without markers. Of a name's releases, the first suits every Python."""
    lines = (LOCKS / f"{lock}.txt").read_text().replace("\\\n", "").splitlines()
    return {line.split("==")[0]: re.sub(r";.*?(?=--hash)", "", line) for line in reversed(lines)}


def worker_pins() -> dict[str, str]:
    """What the images of all three frameworks share."""
    shared = _pins("cpu").keys() & _pins("jax").keys()
    return {name: pin for name, pin in _pins("torch").items() if name in shared}


def install_missing(scratch: Path, wheels: Path | None) -> Path:
    """Gives a folder for PYTHONPATH. It hides no package of the user's but another Keras."""
    site = scratch / "site"
    source = ["--no-index", f"--find-links={wheels}"] if wheels else []
    if missing := [pin for name, pin in worker_pins().items() if not _is_installed(name, pin)]:
        _pip(scratch, missing, "install", f"--target={site}", *source)
    return site


def save_wheels(scratch: Path, folder: Path, python: str, machine: str) -> None:
    """For a Linux machine that is offline, and whose Python may be another than this one."""
    target = [f"--platform=manylinux_{glibc}_{machine}" for glibc in _GLIBCS]
    target += [f"--platform=manylinux2014_{machine}", f"--python-version={python}"]
    _pip(scratch, list(worker_pins().values()), "download", f"--dest={folder}", *target)


def _is_installed(name: str, pin: str) -> bool:
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        return False
    # The worker leans on some of Keras's private names.
    return name != "keras" or pin.startswith(f"keras=={version} ")


def _pip(scratch: Path, pins: list[str], *arguments: str) -> None:
    python = Path(sys.executable)
    if not find_spec("pip"):  # as in an environment that uv made
        subprocess.run([python, "-m", "venv", scratch / "pip"], check=True)
        python = scratch / "pip/bin/python"
    (requirements := scratch / "requirements.txt").write_text("\n".join(pins))
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--require-hashes"]
    subprocess.run([python, "-m", "pip", *arguments, *options, "-r", requirements], check=True)
