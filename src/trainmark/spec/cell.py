"""A cell: one point of a study's grid."""

import hashlib
import json
import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

Framework = Literal["tensorflow", "jax", "torch"]
Precision = Literal["float32", "tf32", "mixed_bfloat16", "mixed_float16", "bfloat16"]
Strategy = Literal["auto", "mirrored", "fsdp"]
RnnKernel = Literal["auto", "cudnn", "generic", "block"]
Loop = Literal["tuned", "fit"]
CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
Kind = Literal["cpu", "gpu", "tpu"]
Level = bool | int | float | str | None  # a cell's value on an axis

LARGEST = 0  # the batch of a cell that says `batch: max`, until the number is found
COUNTED = -1  # and that of a command whose grid states none
DOTTED = ("args", "optimizer", "env", "lora")
OF_COMMANDS = ("commit", "python")  # axes that are kept among the dotted ones
REPLICA_BATCH = "replica_batch"  # and so is this, from which the cell's batch then follows
_LONGEST_DOTTED_NAME = 60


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
    accumulate: int = 1
    checkpointing: bool = False
    compile_mode: CompileMode = "default"
    # Axes such as args.width, sorted, each with its level as JSON: 1, 1.0 and true stay apart.
    dotted: tuple[tuple[str, str], ...] = ()

    @property
    def name(self) -> str:
        """Such as `mlp-cpu-b32-jit`: the required axes, then those that differ from the default."""
        parts = [self.network, self.device]
        parts += [] if self.batch == COUNTED else [f"b{self.batch or 'max'}"]
        for axis in _OPTIONAL_AXES:
            value = getattr(self, axis.name)
            if value != axis.default:
                word = value if isinstance(value, str) else f"{axis.name}{value}"
                parts.append(axis.name if value is True else word)
        return "-".join([*parts, _dotted_name(self.dotted)] if self.dotted else parts)

    @property
    def levels(self) -> dict[str, Level]:
        """By axis, the dotted ones last."""
        named = {axis: getattr(self, axis) for axis in AXES}
        named |= {"batch": None} if self.batch == COUNTED else {}
        return named | {axis: json.loads(text) for axis, text in self.dotted}

    def value(self, axis: str) -> Any:
        """None on a dotted axis that the cell does not have."""
        return getattr(self, axis) if axis in AXES else self.levels.get(axis)

    def moved(self, levels: Mapping[str, Any]) -> "Cell":
        named = {axis: level for axis, level in levels.items() if axis in AXES}
        dotted = {axis: json.dumps(level) for axis, level in levels.items() if axis not in AXES}
        return replace(self, **named, dotted=tuple(sorted((dict(self.dotted) | dotted).items())))

    @property
    def replica_batch(self) -> int | None:
        """Only if the grid states it."""
        return next((int(text) for axis, text in self.dotted if axis == REPLICA_BATCH), None)

    @property
    def as_stated(self) -> "Cell":
        """Without a batch that follows from its replicas, so that it matches on other devices."""
        return replace(self, batch=COUNTED) if self.replica_batch else self

    @property
    def environment(self) -> dict[str, str]:
        """What its `env.` axes set. A level of null sets nothing."""
        return {
            axis.removeprefix("env."): as_typed(level)
            for axis, level in self.levels.items()
            if axis.startswith("env.") and level is not None
        }


AXES = tuple(axis.name for axis in fields(Cell)[:-1])
_OPTIONAL_AXES = fields(Cell)[3:-1]
# Tables start with these, and end with the rest, so that no released column moves.
FIRST_AXES = AXES[: AXES.index("accumulate")]


def axes_of(cells: Iterable[Cell]) -> list[str]:
    return [*AXES, *sorted({axis for cell in cells for axis, _ in cell.dotted})]


def as_level(value: Any) -> Level:
    """A list or a mapping stands on its axis as text."""
    return json.dumps(value) if isinstance(value, list | dict) else value


def as_typed(value: object) -> str:
    """An axis's value as a config has it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _dotted_name(dotted: tuple[tuple[str, str], ...]) -> str:
    """It names a folder, so what had to be cut or replaced is made up for by a hash."""
    name = "-".join(f"{axis.partition('.')[2] or axis}_{json.loads(text)}" for axis, text in dotted)
    safe = re.sub(r"[^A-Za-z0-9._-]+", "_", name)[:_LONGEST_DOTTED_NAME]
    return name if safe == name else f"{safe}.{hashlib.sha256(name.encode()).hexdigest()[:4]}"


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
    candidates = [cell.moved(baseline)]
    if jit_forced and "jit" not in baseline:
        candidates.append(replace(candidates[0], jit=False))
    elif "jit" not in baseline and baseline.get("framework") == "jax":
        candidates.append(replace(candidates[0], jit=True))
    if not candidates[0].jit:  # what is not compiled has no mode
        candidates.append(replace(candidates[0], compile_mode="default"))
    return next((candidate for candidate in candidates if candidate in cells), None)
