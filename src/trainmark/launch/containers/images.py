"""Which image a profile and a framework need, and where it is kept."""

import hashlib
import json
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trainmark.launch.runtimes.task import READY
from trainmark.spec.cell import Framework, Kind
from trainmark.spec.errors import UserError
from trainmark.spec.files import file_digest
from trainmark.spec.paths import ASSETS
from trainmark.spec.run import RunSpec
from trainmark.study.config import Config, Device
from trainmark.text import decode_text

DEFAULT_BASE = "docker.io/library/python:3.11.13-slim-bookworm"
# The same with a C++ compiler, which torch.compile calls and an ordinary user cannot install.
TORCH_BASE = "docker.io/library/python:3.11.13-bookworm"
RECIPES = ASSETS / "containers"
LOCKS = ASSETS / "envs"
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

    @property
    def receipt(self) -> Path:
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


def plan_image(runtime: str, device: Device, framework: Stack, config: Config) -> ImagePlan:
    """For any runtime but the host, which needs none. Reads a few small files and runs nothing."""
    pinned = TORCH_BASE if framework in ("torch", "pytorch") else DEFAULT_BASE
    source = _located(device.image or config.images.base or pinned)
    flavour = None if device.image else flavour_of(device.kind, framework)
    requirements = _requirements(config) if flavour else ""
    if flavour == "jax-tpu":
        requirements = f"{_LIBTPU}\n{requirements}"
    files = [LOCKS / f"{flavour}.txt", *sorted(RECIPES.glob("[!.]*"))] if flavour else []
    contents = [*map(file_digest, files), *requirements.splitlines()]
    identity = json.dumps([source, _stamp(source), platform.machine(), contents])
    digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
    name = f"{flavour or READY}-{runtime}-{digest}"
    return ImagePlan(runtime, name, images_folder(config), source, flavour, requirements)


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
    try:
        return decode_text(path.read_bytes())
    except UserError as error:
        raise UserError(f"images.requirements: {path}: {error}") from error
