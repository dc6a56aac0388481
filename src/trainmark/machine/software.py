"""What the host's Python has installed, told without importing any of it."""

import os
import platform
import sys
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from trainmark.machine.gpus import TURING, Build
from trainmark.machine.programs import ask
from trainmark.paths import ASSETS
from trainmark.spec.cell import Framework, Kind

_DISTRIBUTIONS = {"tensorflow": ("tensorflow", "tensorflow-cpu", "tensorflow-tpu")}
_COMPARED = ("python", "trainmark", "tensorflow", "jax", "torch", "keras", "numpy")


@cache
def installed_version(name: str) -> str | None:
    if name == "python":
        return platform.python_version()
    for distribution in _DISTRIBUTIONS.get(name, (name,)):
        if version := _version(distribution):
            return version
    return None


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


@cache
def is_installed(stack: str, kind: Kind) -> bool:
    """Whether this Python has what an image of that stack holds, in a build for that hardware."""
    modules = ["torch"] if stack == "pytorch" else [stack, "keras"]
    if not all(map(find_spec, modules)):
        return False
    if stack == "tensorflow":
        is_for_cpus = bool(_version("tensorflow-cpu")) and not _version("tensorflow")
    else:
        is_for_cpus = (_version(modules[0]) or "").endswith("+cpu")
    return kind != "gpu" or not is_for_cpus


@cache
def missing_library(name: str) -> str | None:
    command = "make setup EXTRAS=torch" if _made_by_make() else f"pip install {name}"
    return None if find_spec(name) else f"{name} is not installed. Install it with: {command}"


@cache
def python_problem(python: str) -> str | None:
    """Why the user's own interpreter cannot run the worker."""
    if not os.access(python, os.X_OK) or Path(python).is_dir():
        return f"python: {python} cannot be run. Give the path of an environment's bin/python."
    if not ask(
        [python, "-c", "import sys, numpy; sys.exit(sys.version_info < (3, 11))"], seconds=120
    ).ok:
        return f"python: {python} must be Python 3.11 or later, with NumPy installed."
    return None


def missing_tpu_library(framework: Framework) -> str | None:
    """JAX looks in these two places alone, whereas TensorFlow has builds that hold their own."""
    if framework != "jax" or host_libtpu() or "TPU_LIBRARY_PATH" in os.environ:
        return None
    pip = ".venv/bin/pip" if _made_by_make() else "pip"  # no extra holds libtpu
    return f"jax has no TPU library. Install it with: {pip} install 'jax[tpu]'"


@cache
def host_build(framework: Framework) -> Build | None:
    """The installed CUDA build, if its packages show that it leaves out the cards before Turing."""
    if framework == "torch" and _version("torch"):
        on_cuda_13 = any("nvidia-cudnn-cu13" in need for need in metadata.requires("torch") or [])
    else:
        on_cuda_13 = bool(_version(f"{framework}-cuda13-plugin"))
        on_cuda_13 &= not _version(f"{framework}-cuda12-plugin")
    if on_cuda_13:
        older = "a PyTorch built for CUDA 12.6" if framework == "torch" else "jax[cuda12]"
        return Build(f"this {framework}, built for CUDA 13", 13, TURING, f"Install {older}.")
    # A site's own cuDNN, loaded as a module, can take the place of the package.
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    replaced = any(any(Path(folder).glob("libcudnn.so.*")) for folder in folders)
    cudnn = _version("nvidia-cudnn-cu12")
    if replaced or not cudnn or tuple(map(int, cudnn.split(".")[:2])) < (9, 11):
        return None
    remedy = "Install an older one with: pip install 'nvidia-cudnn-cu12<9.11'"
    if framework == "torch":  # which pins its cuDNN
        remedy = "Install a PyTorch built for CUDA 12.6."
    return Build(f"the installed cuDNN {cudnn}", 12, TURING, remedy)


def host_libtpu() -> Path | None:
    package = find_spec("libtpu")
    return Path(package.origin).with_name("libtpu.so") if package and package.origin else None


def _made_by_make() -> bool:
    return Path(sys.prefix).resolve() == (ASSETS / ".venv").resolve()


def changes_since(software: dict[str, str]) -> list[str]:
    """Such as "keras 3.15.0, now 3.16.0"."""
    pairs = ((name, software.get(name), installed_version(name)) for name in _COMPARED)
    return [
        f"{name} {then}, now {now}"
        for name, then, now in pairs
        if then and now and then.partition("+")[0] != now.partition("+")[0]
    ]


def commit() -> str | None:
    """Of trainmark's checkout; an installed package has only its version."""
    if not (ASSETS / ".git").exists():
        return None
    reply = ask(["git", "-C", str(ASSETS), "rev-parse", "HEAD"])
    return reply.output if reply.ok else None
