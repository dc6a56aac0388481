"""No container: the Python that runs trainmark, with whatever is installed in it."""

import sys

from trainmark.launch.runtimes.environment import inherited, task_environment
from trainmark.launch.runtimes.task import Command, Image, Task
from trainmark.machine.programs import signal_group

# How this Python finds its packages, libraries and compilers, as environment modules set it up.
_SYSTEM = (
    *("PATH", "HOME", "USER", "LOGNAME", "TMPDIR", "LANG", "LC_*", "TZ"),
    *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE"),
    *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "CC", "CXX"),
    "OPENBLAS_CORETYPE",
)


class Host:
    name = "host"

    def command(self, task: Task, image: Image | None) -> Command:
        environment = inherited(("*",) if task.inherits_all else _SYSTEM) | task_environment(task)
        return Command([task.python or sys.executable, *task.python_arguments], environment)

    def signal(self, task: Task, pid: int, number: int) -> None:
        signal_group(pid, number)

    def clean_up(self, task: Task) -> None:
        """The host keeps nothing of a task."""
