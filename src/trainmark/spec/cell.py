"""A cell: one point of a study's grid."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

Framework = Literal["tensorflow", "jax", "torch"]
Precision = Literal["float32", "tf32", "mixed_bfloat16", "mixed_float16"]
Strategy = Literal["auto", "mirrored"]
RnnKernel = Literal["auto", "cudnn", "generic", "block"]
Loop = Literal["tuned", "fit"]
Kind = Literal["cpu", "gpu", "tpu"]


@dataclass(frozen=True)
class Cell:
    """The defaults never change: the hashes of stored runs depend on them."""

    network: str
    device: str
    batch: int
    framework: Framework = "tensorflow"
    precision: Precision = "float32"
    jit: bool = False
    strategy: Strategy = "auto"
    rnn_kernel: RnnKernel = "auto"
    loop: Loop = "tuned"

    @property
    def name(self) -> str:
        """Such as `mlp-cpu-b32-jit`: the required axes, then those that differ from the default."""
        parts = [self.network, self.device, f"b{self.batch}"]
        for axis in _OPTIONAL_AXES:
            value = getattr(self, axis.name)
            if value != axis.default:
                parts.append(axis.name if value is True else value)
        return "-".join(parts)


AXES = tuple(axis.name for axis in fields(Cell))
_OPTIONAL_AXES = fields(Cell)[3:]


def always_compiles(framework: Framework, kind: Kind) -> bool:
    return framework == "jax" or kind == "tpu"


def baseline_of(
    cell: Cell, baseline: Mapping[str, Any], cells: Container[Cell], *, jit_forced: bool
) -> Cell | None:
    """The cell that `cell` is compared with: itself, moved to the baseline's values.

    A cell that had no choice but to compile (`jit_forced`) is compared with the uncompiled
    baseline if the study has no compiled one.
    """
    if not baseline:
        return None
    candidates = [replace(cell, **baseline)]
    if jit_forced and "jit" not in baseline:
        candidates.append(replace(candidates[0], jit=False))
    elif "jit" not in baseline and baseline.get("framework") == "jax":
        candidates.append(replace(candidates[0], jit=True))
    return next((candidate for candidate in candidates if candidate in cells), None)
