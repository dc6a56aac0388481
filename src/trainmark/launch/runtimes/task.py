"""What every runtime is given and gives back."""

import json
import os
import tempfile
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from trainmark.spec.cell import Kind

READY = "ready"  # in the name of a user's own image, where a built one has the name of its lock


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
    """A built image, as its receipt describes it."""

    runtime: str  # for the record, and for `runtime_named`
    reference: str  # a .sif file, a sandbox folder, or an id in the engine's store
    digest: str  # for the record
    packages: str | None = None  # a folder to mount, if `reference` is only the base

    @classmethod
    def read(cls, receipt: Path) -> "Image":
        return cls(**json.loads(receipt.read_text()))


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
