"""What one micro-batch and one update do on fake tensors. It holds no time and names no card."""

from dataclasses import dataclass, field
from typing import Literal

Phase = Literal["forward", "backward", "update"]
# Whose ops are taken: the CPU's, a GPU's, or those of a GPU that is too old for flash attention.
Kernels = Literal["cpu", "gpu", "old-gpu"]
Work = Literal["matmul", "convolution", "attention", "masked attention", "other", "view"]
ROOT = 0  # the unit that holds whatever lies outside the blocks


@dataclass(frozen=True)
class Unit:
    """The parameters that FSDP would gather together."""

    weight_bytes: int
    gradient_bytes: int


@dataclass(frozen=True)
class Segment:
    """A stretch of the step. It ends with a gradient, or where a block starts or ends."""

    phase: Phase
    unit: int
    peak_bytes: int  # without the weights, the optimizer's state and the finished gradients
    gradient_bytes: int = 0
    gradient_unit: int = ROOT
    peak_holds_gradient: bool = False


@dataclass(frozen=True)
class Op:
    phase: Phase
    work: Work
    calls: int
    flops: int  # of one call
    moved_bytes: int
    is_half: bool  # it multiplies in a type of 16 bits


@dataclass(frozen=True)
class StepTrace:
    units: list[Unit]
    segments: list[Segment]
    ops: list[Op]
    buffer_bytes: int
    optimizer_bytes: int
    parameters: int
    trainable_parameters: int
    tokens: float | None  # of a sample, without padding
    sample_bytes: int  # as the dataset stores it
    assumptions: list[str] = field(default_factory=list)
    untimed: str = ""  # why its ops say nothing of its time
