"""The kernel's count of processes that it killed for want of memory."""

import re
from pathlib import Path

from trainmark.machine.memory import memory_cgroup_files


def oom_kills(root: Path = Path("/")) -> int | None:
    """In this process's memory cgroup, which its children share. None if that cannot be read."""
    for text in memory_cgroup_files("memory.oom_control", "memory.events", root):
        if count := re.search(r"^oom_kill (\d+)$", text, re.MULTILINE):
            return int(count.group(1))
    return None
