"""Which network NCCL chose between nodes. Only its own log tells."""

import os
import re
from pathlib import Path


def log_into(path: Path) -> None:
    """Before NCCL starts. A user who is debugging NCCL keeps its output in the run's log."""
    if not any(name.startswith("NCCL_DEBUG") for name in os.environ):
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT", NCCL_DEBUG_FILE=str(path))


def logged() -> str:
    path = Path(os.environ.get("NCCL_DEBUG_FILE", ""))
    return path.read_text(errors="replace") if path.is_file() else ""


def network(log: str) -> str | None:
    """Such as IB or Socket."""
    found = re.search(r"NCCL INFO Using network (.+)", log)
    return found[1].strip() if found else None
