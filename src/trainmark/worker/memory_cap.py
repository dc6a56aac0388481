"""`memory_mb`: running as if the device had only so much."""

import threading
import time
from collections.abc import Callable

from trainmark.machine.gpu_sensors import Gpus
from trainmark.spec.errors import UserError
from trainmark.spec.run import Shape

# A process fills a few gigabytes a second, so it overshoots by some tens of megabytes at most.
_LOOK_EVERY_S = 0.02


def watch(cap_mb: float, used_mb: Callable[[], float], on_excess: Callable[[str], None]) -> None:
    """A limit on the address space would count what libraries only reserve, and abort in them."""

    def look() -> None:
        while used_mb() <= cap_mb:
            time.sleep(_LOOK_EVERY_S)
        on_excess(f"Out of host memory: it needs more than memory_mb, which allows {cap_mb:g} MB.")

    threading.Thread(target=look, daemon=True).start()


def share_of_gpu(shape: Shape) -> float | None:
    """Of the card's memory, for a framework's allocator."""
    if shape.kind != "gpu" or not shape.memory_mb:
        return None
    if not (total := Gpus(shape.replicas or 1).memory_bytes()):
        raise UserError("memory_mb needs the card's size, and the NVIDIA driver does not give it.")
    if shape.memory_mb * 2**20 > total:
        raise UserError(f"memory_mb is more than the card's {total // 2**20} MB. Lower it.")
    return shape.memory_mb * 2**20 / total
