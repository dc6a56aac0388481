"""How a script trains, as far as that decides which fixes are worth trying."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Place:
    """A line of the user's own code."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        inside = "" if self.function == "<module>" else f", in {self.function}"
        return f"{self.file}, line {self.line}{inside}"


@dataclass(frozen=True)
class Setup:
    """Of the first rank. It is stored in records, so a default never changes."""

    loop: str = "plain"  # or "trainer", or "lightning"
    device: str = "cpu"  # PyTorch's name for its type
    ranks: int = 1
    cores: int = 1  # for each rank
    threads: int = 1
    workers: int | None = None  # None without a DataLoader
    is_stream: bool = False  # its dataset is an IterableDataset
    pins_memory: bool = False
    optimizer: str = ""
    is_fused: bool = False
    is_float32: bool = True  # with no autocast
    has_bfloat16: bool = False  # in the hardware
    lacks_tf32: bool = False  # the hardware has it, and it is off
    convolves: bool = False
    is_channels_last: bool = False
    tunes_cudnn: bool = False
    is_compiled: bool = False
    detects_anomalies: bool = False
    uses_ddp: bool = False
    all_reduces: int = 0  # backward passes of each step that end in one
    # Where it makes its "loader", "optimizer" and "trainer", calls its "forward" and "backward",
    # and sets "anomaly" and "threads".
    sites: dict[str, Place] = field(default_factory=dict)
    graph_breaks: list[Place] = field(default_factory=list)
