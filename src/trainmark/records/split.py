"""Where the time of a run's steps went, in a pass after the timed one."""

from dataclasses import dataclass, field

from trainmark.watcher.setup import Place, Setup


@dataclass(frozen=True)
class Line:
    """What sampling found at one of the user's lines, and in the libraries that it called."""

    phase: str
    place: Place
    seconds: float  # in the whole pass
    steps: int  # in which it was seen
    syncs: bool = False  # it reads a value back from the device


@dataclass(frozen=True)
class Timeline:
    """What a profiler's trace shows of one rank, in shares of its length."""

    seconds: float
    name: str | None = None  # of its GPU
    rank: int | None = None
    # Compute, communication, copies and idle. There are none without a GPU.
    device: dict[str, float] = field(default_factory=dict)
    kernels: dict[str, float] = field(default_factory=dict)  # by kind, of all kernels' time
    lost: dict[str, float] = field(default_factory=dict)  # by cause
    steps: int | None = None  # if it was trainmark that profiled them


@dataclass(frozen=True)
class RankSplit:
    rank: int
    seconds: dict[str, list[float]]  # by phase, of each step
    lines: list[Line] = field(default_factory=list)
    timeline: Timeline | None = None


@dataclass(frozen=True)
class Split:
    ranks: list[RankSplit]
    setup: Setup | None = None  # of a command
