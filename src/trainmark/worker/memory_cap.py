"""`memory_mb`: running as if the device had only so much."""

import threading
import time
from collections.abc import Callable

from trainmark.machine.gpus import Gpus
from trainmark.spec.errors import UserError
from trainmark.spec.run import SAFE_HOST_SHARE, Shape

# A process fills a few gigabytes a second, so it overshoots by some tens of megabytes at most.
_LOOK_EVERY_S = 0.02


def watch(
    cap_mb: float, used_mb: Callable[[], float], on_excess: Callable[[str], None]
) -> Callable[[], None]:
    """A limit on the address space would count what libraries only reserve, and abort in them.

    It returns what lifts the cap once the training is over. The profiler and the audit are not the
    user's work, so they may go beyond it while the host has room.
    """
    is_lifted, one_at_a_time = threading.Event(), threading.Lock()
    allowed = f"more than memory_mb, which allows {cap_mb:g} MB"

    def check() -> None:
        with one_at_a_time:
            if used_mb() <= cap_mb:
                return
            if not is_lifted.is_set():
                on_excess(f"Out of host memory: it needs {allowed}.")
            elif _host_is_nearly_full():
                on_excess(f"Out of host memory after the training: examining it needs {allowed}.")

    def look() -> None:
        while True:
            check()
            time.sleep(_LOOK_EVERY_S)

    def lift() -> None:
        check()  # the training's last moments still count
        is_lifted.set()

    threading.Thread(target=look, daemon=True).start()
    return lift


def _host_is_nearly_full() -> bool:
    try:
        import psutil
    except ImportError:  # a user's image may lack it, and then only the cap protects the host
        return True
    memory = psutil.virtual_memory()
    return memory.available < (1 - SAFE_HOST_SHARE) * memory.total


def share_of_gpu(shape: Shape) -> float | None:
    """Of the card's memory, for a framework's allocator."""
    if shape.kind != "gpu" or not shape.memory_mb:
        return None
    if not (total := Gpus(shape.replicas or 1).memory_bytes()):
        raise UserError("memory_mb needs the card's size, and the NVIDIA driver does not give it.")
    if shape.memory_mb * 2**20 > total:
        raise UserError(f"memory_mb is more than the card's {total // 2**20} MB. Lower it.")
    return shape.memory_mb * 2**20 / total
