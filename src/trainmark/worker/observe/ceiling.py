"""The rate of one large matrix product: what no training step can beat."""

import time
from collections.abc import Callable

from trainmark.spec.cell import Kind


def matmul_rate(
    kind: Kind, precision: str, matmul: Callable[[int, str], Callable[[], object]]
) -> float:
    """In FLOPs a second. `matmul` makes a function that multiplies square matrices, and waits."""
    size = 1536 if kind == "cpu" else 8192
    multiply = matmul(size, precision.removeprefix("mixed_") if "16" in precision else "float32")
    seconds = []
    for _ in range(6):
        started = time.perf_counter()
        multiply()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
