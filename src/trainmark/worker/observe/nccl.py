"""Which network NCCL chose between nodes. Only its own log tells."""

import os
import re
from pathlib import Path

CARDS = Path("/sys/class/infiniband")


def log_into(path: Path) -> None:
    """Before NCCL starts. A user who is debugging NCCL keeps its output in the run's log."""
    is_debugging = os.environ.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE")
    if not is_debugging:  # many sites set WARN or VERSION for everyone
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT", NCCL_DEBUG_FILE=str(path))


def logged() -> str:
    path = Path(os.environ.get("NCCL_DEBUG_FILE", ""))
    return path.read_text(errors="replace") if path.is_file() else ""


def infiniband() -> str:
    """Of this node: active, down, none, or declined if the user has told NCCL to leave it."""
    if (
        os.environ.get("NCCL_IB_DISABLE") == "1"
        or os.environ.get("NCCL_NET", "").lower() == "socket"
    ):
        return "declined"
    layers = CARDS.glob("*/ports/*/link_layer")  # Ethernet cards of the same makers are here too
    ports = [layer.parent for layer in layers if layer.read_text().strip() == "InfiniBand"]
    if any("ACTIVE" in (port / "state").read_text() for port in ports):
        return "active"
    return "down" if ports else "none"


def network(log: str) -> str | None:
    """Such as IB or Socket."""
    found = re.search(r"NCCL INFO Using network (.+)", log)
    return found[1].strip() if found else None
