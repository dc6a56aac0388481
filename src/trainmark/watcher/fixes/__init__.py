"""Changes that are made to a script as it runs, so that they can be timed with no edit.

Each is a file with `apply(torch, feeding, number)`, and `suggest(setup, shares)`, which says
whether it is worth trying and how the user would make it. It is asked for as `name` or `name=4`.
"""

from importlib import import_module
from typing import Any

FIXES = (
    "workers",
    "pin_memory",
    "fused_optimizer",
    "tf32",
    "bfloat16",
    "compile",
    "channels_last",
    "cudnn_benchmark",
    "anomaly_detection",
    "threads",
    "no_sync",
)
# These train wrongly. They show the most that there is to gain.
EXPERIMENTS = ("cached_batches", "no_all_reduce")
NUMBERED = ("workers", "threads", "no_sync")


def module_of(name: str) -> Any:
    return import_module(f"{__name__}.{name}")


def apply_all(asked: list[str], torch: Any, feeding: Any) -> None:
    for name, _, number in (each.partition("=") for each in asked):
        module_of(name).apply(torch, feeding, int(number or 0))
