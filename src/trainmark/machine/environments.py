"""Virtual environments that uv builds from a lock, for what this Python does not have."""

import hashlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from functools import partial
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path

from trainmark.events import Notice, emit
from trainmark.machine import programs
from trainmark.paths import ASSETS
from trainmark.spec.errors import UserError

LOCKS = ASSETS / "envs"
_PIN = re.compile(r"([\w.-]+)==([^\s;\\]+) *(;[^\\\n]*)?")
_SIZE = re.compile(r"^# (\d+) MB to download", re.MULTILINE)
_FRAMEWORKS = ("tensorflow", "jax", "torch")
_WITH_CPU_BUILDS = ("torch", "torchvision")
_ONLY_FOR_CUDA = re.compile(r"nvidia-(?!ml-py)|cuda-|triton")
# A site that has set pip up should not have to set uv up too.
_OF_PIP = {
    "UV_DEFAULT_INDEX": "PIP_INDEX_URL",
    "UV_EXTRA_INDEX_URL": "PIP_EXTRA_INDEX_URL",
    "UV_INSECURE_HOST": "PIP_TRUSTED_HOST",
    "SSL_CERT_FILE": "PIP_CERT",
}


class _Failed(Exception):
    """The message is uv's own cause."""


def interpreter() -> str:
    """The Python that environments are made from, and depend on."""
    return str(Path(sys.executable).resolve())


def python_of(folder: Path) -> Path:
    return folder / "bin" / "python"


def packages_of(folder: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": folder}))


def is_built(folder: Path) -> bool:
    return python_of(folder).exists()


def is_hashed(lock: str) -> bool:
    return "--hash" in lock


def digest_of(folder: Path) -> str:
    """Of the names and versions of what is installed."""
    names = sorted(path.name for path in packages_of(folder).glob("*.dist-info"))
    return f"sha256:{hashlib.sha256(' '.join(names).encode()).hexdigest()}"


def at_versions(lock: str, listing: str) -> str:
    """The lock's packages at the versions of a `pip freeze`, if that has the lock's framework."""

    def key(name: str) -> str:
        return re.sub(r"[-_.]+", "-", name).lower().removesuffix("-cpu")

    versions = {key(name): v.partition("+")[0] for name, v, _ in _PIN.findall(listing)}
    pins = [(name, marker) for name, _, marker in _PIN.findall(lock) if key(name) in versions]
    if not any(key(name) in _FRAMEWORKS for name, _ in pins):
        return lock
    return "".join(f"{name}=={versions[key(name)]} {marker}\n" for name, marker in pins)


def build_environment(
    folder: Path, lock: str, log: Path, requirements: str = "", *, cpu_builds: bool = False
) -> None:
    """The folder takes its name only once it is whole. The caller holds a lock on that name."""
    if is_built(folder):
        return
    for remains in [folder, *folder.parent.glob(f".{folder.name}.partial*")]:
        shutil.rmtree(remains, ignore_errors=True)
    made = Path(tempfile.mkdtemp(prefix=f".{folder.name}.partial", dir=folder.parent))
    names = {name.removesuffix("-cpu") for name, *_ in _PIN.findall(lock)}
    what = next((name for name in (*_FRAMEWORKS, "transformers") if name in names), "the packages")
    try:
        _uv(log, "venv", "--relocatable", "--python", interpreter(), str(made / "venv"))
        install = partial(_install, made / "venv", log)
        size = f"about {found[1]} MB" if (found := _SIZE.search(lock)) else "perhaps gigabytes"
        if cpu_builds and sys.platform == "linux" and _has_cpu_builds(lock, log):
            lock, own = _without_cuda(lock)
            emit(Notice(f"Fetching {what} for the CPU, about 300 MB, into {folder}. Log: {log}"))
            install(own, "--no-deps")
        else:
            lock = re.sub(rf"(?m)^({'|'.join(_WITH_CPU_BUILDS)})==", r"\1===", lock)  # not +cpu
            emit(Notice(f"Fetching {what} and what it needs, {size}, into {folder}. Log: {log}"))
        install(lock, *(["--require-hashes", "--no-deps"] if is_hashed(lock) else []))
        if requirements.strip():
            kept = _uv(log, "pip", "freeze", "--python", str(made / "venv"))
            (made / "kept.txt").write_text(kept)
            install(requirements, "--constraint", str(made / "kept.txt"))
        (made / "venv").rename(folder)
    except _Failed as failure:
        extra = what if what in _FRAMEWORKS else "torch"
        raise UserError(
            f"{what} could not be installed: {failure}. Nothing of it is kept. Run the same "
            f"command again once the package index can be reached. For a machine that is offline, "
            f"install trainmark with its `{extra}` extra. The whole output is in {log}"
        ) from None
    finally:
        shutil.rmtree(made, ignore_errors=True)


def make_importable(module: str, lock_name: str, cache: Path) -> None:
    """For a large library that planning needs only for some studies."""
    if find_spec(module):
        return
    from filelock import FileLock

    lock = (LOCKS / f"{lock_name}.txt").read_text()
    digest = hashlib.sha256(f"{interpreter()}\n{lock}".encode()).hexdigest()[:12]
    folder = cache.absolute() / "images" / f"{lock_name}-planning-{digest}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        build_environment(folder, lock, folder.with_name(f"{folder.name}.log"), cpu_builds=True)
    sys.path.append(str(packages_of(folder)))
    invalidate_caches()


def _without_cuda(lock: str) -> tuple[str, str]:
    """The rest of the lock, and the CPU builds of its versions. No lock has their hashes."""
    rest, own = [], []
    for entry in re.split(r"\n(?=\S)", lock):
        if (pin := _PIN.match(entry)) and pin[1] in _WITH_CPU_BUILDS:
            own.append(f"{pin[1]}=={pin[2]}+cpu")
        elif not _ONLY_FOR_CUDA.match(entry):
            rest.append(entry)
    return "\n".join(rest), "\n".join(own)


def _has_cpu_builds(lock: str, log: Path) -> bool:
    if not (own := _without_cuda(lock)[1]):
        return False
    try:
        _uv(
            log,
            "pip",
            "compile",
            "--python",
            interpreter(),
            "--no-deps",
            *_sources(),
            "-",
            text=own,
        )
    except _Failed:
        return False
    return True


def _install(venv: Path, log: Path, requirements: str, *options: str) -> None:
    # Without bytecode, every run would take many seconds more to import its framework.
    arguments = ["--python", str(venv), "--compile-bytecode", *_sources(), *options]
    _uv(log, "pip", "install", *arguments, "--requirement", "-", text=requirements)


def _sources() -> list[str]:
    """As with pip, a package may come from any index that the user has named."""
    links = (f"--find-links={each}" for each in os.environ.get("PIP_FIND_LINKS", "").split())
    return ["--index-strategy=unsafe-best-match", *links]


def _uv(log: Path, *arguments: str, text: str = "") -> str:
    """Its output. It runs in the root folder, where no project's settings apply."""
    from uv import find_uv_bin

    settings = {name: os.environ[pips] for name, pips in _OF_PIP.items() if pips in os.environ}
    with log.open("ab+", buffering=0) as stream:
        stream.write(f"$ {shlex.join(['uv', *arguments])}\n".encode())
        start = stream.tell()
        ended = subprocess.run(
            [find_uv_bin(), "--color=never", *arguments],
            input=text.encode(),
            stdout=subprocess.PIPE,
            stderr=stream,
            cwd="/",
            env=settings | dict(os.environ),
            preexec_fn=partial(programs.die_with_parent, signal.SIGKILL),
        )
        if ended.returncode:
            said = re.sub(
                r"(?m)^\W*((error|cause|Caused by): )?", "", programs.contents(stream, start)
            )
            words = " ".join(said.split()).rstrip(".")
            raise _Failed(words if len(words) <= 300 else f"... {words[-300:]}")
    return ended.stdout.decode()
