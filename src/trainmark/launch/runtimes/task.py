"""A task: what every runtime is given, and which of the caller's variables reach it."""

import json
import os
import tempfile
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Protocol

from trainmark.machine.family import TASK
from trainmark.machine.limits import GRANTED, host_memory_bytes
from trainmark.spec.cell import Kind

READY = "ready"  # in the name of a user's own image, where a built one has the name of its lock
TPU_LIBRARIES = ("TPU_LIBRARY_PATH", "TF_PLUGGABLE_DEVICE_LIBRARY_PATH")
# Those that name a file, which a container has to be given too.
NAMING_FILES = (*TPU_LIBRARIES, "NCCL_CONF_FILE", "NCCL_TOPO_FILE", "NCCL_GRAPH_FILE")
_ALWAYS = (
    *("OMP_NUM_THREADS", "SLURMD_NODENAME", "GLOO_SOCKET_IFNAME"),
    # A user who has told the hub's libraries to stay off the network means the worker's too.
    *("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_DISABLE_*"),
    *("DISABLE_TELEMETRY", "DO_NOT_TRACK", "USE_HUB_KERNELS"),
)
# A site sets these so that its devices and interconnect work at all.
_BY_KIND = {
    "cpu": (),
    "gpu": ("CUDA_DEVICE_ORDER", "NCCL_*", "FI_*", "UCX_*"),
    "tpu": ("TPU_*", "LIBTPU_*", "NEXT_PLUGGABLE_DEVICE_USE_C_API", *TPU_LIBRARIES),
}


@dataclass(frozen=True)
class Task:
    """One Python process with `trainmark` importable.

    In a container it sees trainmark's package, its script and the listed files and folders, at
    the same paths as on the host. They must exist and be absolute. It has the host's network
    and the CPUs of the caller's affinity mask. Rely on no working directory.
    """

    program: Path | str  # a script, or the name of a module for `python -m`
    arguments: tuple[str, ...] = ()
    readable: tuple[Path, ...] = ()
    writable: tuple[Path, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)  # such as its World
    kind: Kind = "cpu"
    # Entries of CUDA_VISIBLE_DEVICES; UUIDs mean the same to every engine, indices may not.
    # If empty, a GPU task gets what the caller's CUDA_VISIBLE_DEVICES grants, or else all.
    gpus: tuple[str, ...] = ()
    name: str = field(default_factory=lambda: f"trainmark-{uuid.uuid4().hex[:12]}")
    python: str | None = None  # on the host, in place of the one that runs trainmark
    inherits_all: bool = False  # on the host: of the caller's variables, as a user's script does

    @property
    def python_arguments(self) -> list[str]:
        # -P keeps a stray keras.py in the working or the script's folder from being imported.
        start = [str(self.program)] if isinstance(self.program, Path) else ["-m", self.program]
        return ["-P", *start, *self.arguments]

    @property
    def scratch(self) -> Path:
        """For a runtime that gives the task a temporary folder of its own."""
        return Path(tempfile.gettempdir(), self.name)

    @property
    def visible_gpus(self) -> str | None:
        """The task's CUDA_VISIBLE_DEVICES: empty for no GPU, None for all."""
        if self.kind != "gpu":
            return ""
        return ",".join(self.gpus) or os.environ.get("CUDA_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Image:
    """A built image. Its description is a file that is written once the image is whole."""

    runtime: str  # for the record, and for `runtime_named`
    reference: str  # a .sif file, a sandbox folder, an id in the engine's store, or a virtualenv
    digest: str  # for the record
    packages: str | None = None  # a folder to mount, if `reference` is only the base

    @classmethod
    def read(cls, description: Path) -> "Image":
        return cls(**json.loads(description.read_text()))


@dataclass(frozen=True)
class Command:
    argv: list[str]
    environment: dict[str, str]  # all of it: pass it as `env`, with nothing inherited


class Runtime(Protocol):
    @property
    def name(self) -> str: ...

    def command(self, task: Task, image: Image | None) -> Command:
        """Call it on the node that will run it, and `clean_up` afterwards.

        Raises UserError if the engine is not installed there.
        """

    def signal(self, task: Task, pid: int, number: int) -> None:
        """Signal the task, which was started as `pid` in a new session. It may have ended."""

    def clean_up(self, task: Task) -> None:
        """Remove the task's container and scratch files. Safe to call at any time, and twice."""


def inherited(patterns: Iterable[str]) -> dict[str, str]:
    return {
        name: value
        for pattern in patterns
        for name, value in os.environ.items()
        if fnmatchcase(name, pattern)
    }


def task_environment(task: Task) -> dict[str, str]:
    """Under every runtime. Any other variable could change a timing unseen."""
    fixed = {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1", GRANTED: str(host_memory_bytes())}
    if task.inherits_all:
        fixed[TASK] = str(task.scratch)
    if task.visible_gpus is not None:
        fixed["CUDA_VISIBLE_DEVICES"] = task.visible_gpus
    return inherited((*_ALWAYS, *_BY_KIND[task.kind])) | fixed | dict(task.environment)
