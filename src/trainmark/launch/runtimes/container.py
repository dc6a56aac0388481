"""What a task finds inside a container, whichever engine starts it."""

import csv
import io
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from trainmark.launch.runtimes.task import NAMING_FILES, Task, task_environment
from trainmark.paths import PACKAGE
from trainmark.spec.errors import UserError
from trainmark.spec.secrets import ALIAS, each_secret

VENV = Path("/opt/trainmark/venv")
# Holds the package alone: on the host, its parent may be all of site-packages.
CODE = Path("/opt/trainmark/code")
RDMA = Path("/dev/infiniband")
_SECRETS = Path("/opt/trainmark/secrets.json")
_WITH_SECRETS = (
    "import json, os, sys; "
    f"os.execvpe(sys.argv[1], sys.argv[1:], os.environ | json.load(open('{_SECRETS}')))"
)


@dataclass(frozen=True)
class Mount:
    source: Path
    target: Path
    writable: bool = False

    @property
    def option(self) -> str:
        """Every engine reads --mount as a CSV row, so a path may hold commas, colons and quotes."""
        fields = ["type=bind", f"source={self.source}", f"destination={self.target}"]
        row = io.StringIO()
        csv.writer(row).writerow(fields if self.writable else [*fields, "ro"])
        return "--mount=" + row.getvalue().removesuffix("\r\n")


def task_mounts(task: Task) -> list[Mount]:
    script = [task.program] if isinstance(task.program, Path) else []
    environment = task_environment(task)
    named = [Path(environment.get(name, "")) for name in NAMING_FILES]
    files = [path for path in named if path.is_absolute() and path.is_file()]
    # Sorted, so that a folder is mounted before what is in it and does not hide it.
    paths = sorted({*script, *files, *task.readable, *task.writable})
    same_place = [Mount(path, path, path in task.writable) for path in paths]
    return [Mount(PACKAGE, CODE / PACKAGE.name), *same_place]


def rdma_devices(task: Task) -> list[Path]:
    """Without them, NCCL falls back to sockets between nodes, and gives no warning."""
    return [RDMA] if task.kind == "gpu" and RDMA.is_dir() and any(RDMA.iterdir()) else []


@dataclass(frozen=True)
class Start:
    mounts: list[Mount]
    environment: dict[str, str]
    argv: list[str]


def start_of(task: Task, python: str = "python3") -> Start:
    """Every user of a node can read an engine's command line, so secrets go through a file."""
    mounts, environment = task_mounts(task), _inner_environment(task)
    argv = [python, *task.python_arguments]
    aliased = [value for name, value in environment.items() if ALIAS.fullmatch(name)]
    secrets = [*aliased, *each_secret(environment)]
    private = {k: v for k, v in environment.items() if any(each in v for each in secrets)}
    if not private:
        return Start(mounts, environment, argv)
    task.scratch.mkdir(mode=0o700, exist_ok=True)
    (file := task.scratch / _SECRETS.name).write_text(json.dumps(private))
    return Start(
        [*mounts, Mount(file, _SECRETS)],
        {name: value for name, value in environment.items() if name not in private},
        [python, "-I", "-c", _WITH_SECRETS, *argv],
    )


def _inner_environment(task: Task) -> dict[str, str]:
    # PyTorch needs a user name, and the image may know none for the caller's id.
    own = {"HOME": "/tmp", "USER": "trainmark", "PYTHONPATH": str(CODE), "PYTHONNOUSERSITE": "1"}
    return task_environment(task) | own


def engine_program(name: str) -> str:
    if program := shutil.which(name):
        return program
    raise UserError(
        f"runtime: {name} is not installed, or not on PATH. Install it or load its module, "
        "or set runtime: auto or runtime: host."
    )
