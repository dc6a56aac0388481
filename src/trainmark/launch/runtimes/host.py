"""No container: the Python that runs trainmark, the user's own, or one built from a lock."""

import os
import shutil
import sys
from pathlib import Path

from trainmark.launch.runtimes.task import Command, Image, Task, inherited, task_environment
from trainmark.machine.programs import signal_group
from trainmark.paths import PACKAGE

# How this Python finds its packages, libraries and compilers, as environment modules set it up.
_SYSTEM = (
    *("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_*", "TZ"),
    *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE"),
    *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "CC", "CXX"),
    *("OPENBLAS_CORETYPE", "HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT", "TORCH_HOME"),
)


def empty_caches(folder: Path) -> dict[str, str]:
    """Compilers keep their work in the home and temporary folders, which a container has empty.

    If runs shared them, only the first would pay for compiling. Inductor's follow TMPDIR.
    """
    names = ("TMPDIR", "TRITON_HOME", "CUDA_CACHE_PATH", "PYTORCH_KERNEL_CACHE_PATH")
    return dict.fromkeys(names, str(folder))


class Host:
    name = "host"

    def command(self, task: Task, image: Image | None) -> Command:
        """An `image` is an environment that trainmark has built."""
        task.scratch.mkdir(mode=0o700, exist_ok=True)
        python = task.python or (f"{image.reference}/bin/python" if image else None)
        if task.inherits_all:
            environment = inherited(["*"])
        else:
            environment = inherited(_SYSTEM) | empty_caches(task.scratch)
        if python or task.inherits_all:
            # The package alone: the folder around it may be all of another Python's packages.
            (code := task.scratch / "code").mkdir(exist_ok=True)
            (code / PACKAGE.name).unlink(missing_ok=True)
            (code / PACKAGE.name).symlink_to(PACKAGE)
            folders = filter(None, [str(code), environment.get("PYTHONPATH")])
            environment["PYTHONPATH"] = os.pathsep.join(folders)
        argv = [python or sys.executable, *task.python_arguments]
        return Command(argv, environment | task_environment(task))

    def signal(self, task: Task, pid: int, number: int) -> None:
        signal_group(pid, number)

    def clean_up(self, task: Task) -> None:
        shutil.rmtree(task.scratch, ignore_errors=True)
