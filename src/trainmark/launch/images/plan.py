"""Which image a profile and a framework need, and where it is kept."""

import hashlib
import json
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trainmark.launch.runtimes.task import READY
from trainmark.machine.environments import LOCKS, at_versions, interpreter, is_hashed
from trainmark.machine.software import is_installed
from trainmark.parsing.text import decode_text
from trainmark.paths import ASSETS
from trainmark.spec.cell import Framework, Kind
from trainmark.spec.errors import UserError
from trainmark.spec.files import file_digest
from trainmark.spec.run import RunSpec
from trainmark.study.config import Config, Device

DEFAULT_BASE = "docker.io/library/python:3.11.13-slim-bookworm"
# The same with a C++ compiler, which torch.compile calls and an ordinary user cannot install.
TORCH_BASE = "docker.io/library/python:3.11.13-bookworm"
RECIPES = ASSETS / "containers"
# Adds only libtpu, at the release that the locked JAX names. Not every index has it to lock.
_LIBTPU = "jax[tpu]"
# What an image must hold: Keras on a framework, or PyTorch with its model libraries and no Keras.
Stack = Framework | Literal["pytorch"]


@dataclass(frozen=True)
class ImagePlan:
    runtime: str
    name: str  # such as cpu-podman-1a2b3c4d5e6f; it changes with all that goes into the image
    folder: Path
    source: str  # the base, or the ready image: an absolute path or a registry reference
    flavour: str | None  # the lock in envs/; None for a ready image, which is used as it is
    requirements: str = ""  # the text of the user's file, and of what no lock holds
    lock: str = ""  # its text
    cpu_builds: bool = False  # of PyTorch, on the host, if the index has them

    @property
    def description(self) -> Path:
        """`<cache>/images/<name>.json`, written once the image is whole."""
        return self.folder / f"{self.name}.json"

    @property
    def source_is_path(self) -> bool:
        return self.source.startswith("/")


def images_folder(config: Config) -> Path:
    return Path(config.cache).expanduser().absolute() / "images"


def stack_of(spec: RunSpec) -> Stack:
    framework = spec.cell.framework
    return "pytorch" if framework == "torch" and spec.workload != "keras" else framework


def in_the_users_environment(spec: RunSpec, device: Device, config: Config) -> bool:
    """A script needs packages that no image of ours has, so it gets one only if that is asked."""
    is_asked = config.runtime != "auto" or device.image or config.images.requirements
    return bool(device.python or (spec.network.command and not is_asked))


def flavour_of(kind: Kind, framework: Stack) -> str:
    if framework == "tensorflow":
        return {"cpu": "cpu", "gpu": "cuda", "tpu": "tpu"}[kind]
    if framework == "jax":
        return {"cpu": "jax", "gpu": "jax-cuda", "tpu": "jax-tpu"}[kind]
    return framework


def image_for(runtime: str, spec: RunSpec, device: Device, config: Config) -> ImagePlan | None:
    """None for a run that takes an environment as it is."""
    if in_the_users_environment(spec, device, config):
        return None
    if runtime == "host" and (spec.network.command or is_installed(stack_of(spec), device.kind)):
        return None
    return plan_image(runtime, device, stack_of(spec), config)


def plan_image(runtime: str, device: Device, framework: Stack, config: Config) -> ImagePlan:
    """Reads a few small files and runs nothing. On the host, an image is a virtualenv."""
    on_host, uses_torch = runtime == "host", framework in ("torch", "pytorch")
    pinned = TORCH_BASE if uses_torch else DEFAULT_BASE
    source = interpreter() if on_host else _located(device.image or config.images.base or pinned)
    flavour = None if device.image and not on_host else flavour_of(device.kind, framework)
    requirements = _requirements(config) if flavour else ""
    if flavour == "jax-tpu":
        requirements = f"{_LIBTPU}\n{requirements}"
    lock = _lock(flavour, on_host, config) if flavour else ""
    cpu_builds = on_host and uses_torch and device.kind == "cpu"
    recipes = sorted(RECIPES.glob("[!.]*")) if flavour and not on_host else []
    contents = [*filter(None, [lock]), *map(file_digest, recipes), *requirements.splitlines()]
    identity = [source, _stamp(source), platform.machine(), contents, *["cpu"] * cpu_builds]
    digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:12]
    name, folder = f"{flavour or READY}-{runtime}-{digest}", images_folder(config)
    return ImagePlan(runtime, name, folder, source, flavour, requirements, lock, cpu_builds)


def _lock(flavour: str, on_host: bool, config: Config) -> str:
    """From `images.locks` if it has one that serves. A container takes only a hashed lock."""
    shipped = (LOCKS / f"{flavour}.txt").read_text()
    if not config.images.locks:
        return shipped
    if not (folder := Path(config.images.locks).expanduser()).is_dir():
        raise UserError(f"images.locks: there is no folder {folder}. Correct the path.")
    if (own := folder / f"{flavour}.txt").is_file():
        text = _text("images.locks", own)
        return text if on_host or is_hashed(text) else shipped
    if on_host and (listing := folder / "host.txt").is_file():
        return at_versions(shipped, _text("images.locks", listing))
    return shipped


def _located(source: str) -> str:
    path = Path(source).expanduser()
    looks_local = source.startswith(("/", ".", "~")) or path.suffix in (".sif", ".simg")
    is_sandbox = (path / ".singularity.d").is_dir()
    if is_sandbox or (looks_local and "://" not in source):
        if not path.exists():
            raise UserError(f"The image {path} does not exist. Correct its path in the config.")
        return str(path.resolve())
    return source.removeprefix("docker://")


def _stamp(source: str) -> list[int]:
    """Tells a .sif file from the one that it replaced, without reading gigabytes."""
    path = Path(source)
    is_file = path.is_absolute() and path.is_file()
    return [path.stat().st_size, path.stat().st_mtime_ns] if is_file else []


def _requirements(config: Config) -> str:
    if not config.images.requirements:
        return ""
    path = Path(config.images.requirements).expanduser().absolute()
    if not path.is_file():
        raise UserError(f"images.requirements: there is no file {path}. Correct the path.")
    return _text("images.requirements", path)


def _text(key: str, path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except UserError as error:
        raise UserError(f"{key}: {path}: {error}") from error
