"""The CPUs and the host memory that this process was granted. Standard library only."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Set by the launcher, since a container sees neither SLURM's variables nor the job's cgroup.
GRANTED = "TRAINMARK_HOST_MEMORY_BYTES"


def usable_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def host_memory_bytes(root: Path = Path("/")) -> int:
    """The tightest of the machine's size, SLURM's grant and the limits of the cgroups."""
    limits = [
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        _variable(GRANTED),
        _slurm_grant_mb() * 2**20,
        *map(_number, memory_cgroup_files("memory.limit_in_bytes", "memory.max", root)),
        *map(_number, memory_cgroup_files("memory.limit_in_bytes", "memory.high", root)),
    ]
    return min(filter(None, limits))


def _slurm_grant_mb() -> int:
    """Not every cluster enforces it with a cgroup. `--mem=0` grants the whole node."""
    return (
        _variable("SLURM_MEM_PER_NODE")
        or _variable("SLURM_MEM_PER_GPU") * _variable("SLURM_GPUS_ON_NODE")
        or _variable("SLURM_MEM_PER_CPU") * _variable("SLURM_CPUS_ON_NODE")
    )


def memory_cgroup_files(in_v1: str, in_v2: str, root: Path) -> Iterator[str]:
    """The text of a file in this process's memory cgroup, and then in each of its ancestors."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", in_v1
        elif not controllers:
            mount, name = root / "sys/fs/cgroup", in_v2
        else:
            continue
        # The controller may stop at an ancestor, and a container sees its own group as the root.
        group = Path(path.lstrip("/"))
        yield from (_text(mount / folder / name) for folder in (group, *group.parents))


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text()
    return ""


def _variable(name: str) -> int:
    return _number(os.environ.get(name, ""))


def _number(text: str) -> int:
    """0 where there is no limit, which a cgroup writes as `max`."""
    return int(text) if text.strip().isdecimal() else 0


def oom_kills(root: Path = Path("/")) -> int | None:
    """In this process's memory cgroup, which its children share. None if that cannot be read."""
    for text in memory_cgroup_files("memory.oom_control", "memory.events", root):
        if count := re.search(r"^oom_kill (\d+)$", text, re.MULTILINE):
            return int(count.group(1))
    return None
