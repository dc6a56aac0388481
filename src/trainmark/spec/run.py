"""The spec of one run: all that defines it, and nothing that depends on where it runs.

Fields at their default stay out of the hash, so a new field does not orphan stored records.
A default therefore never changes. The worker reads this module: standard library only.
"""

import hashlib
import json
from dataclasses import MISSING, dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, Literal

from trainmark.spec.cell import Cell, Kind


@dataclass(frozen=True)
class Shape:
    """The part of a hardware profile that changes what is measured."""

    kind: Kind
    replicas: int | None = 1  # on each node; None is every core of a TPU
    nodes: int = 1
    threads: int | None = None  # None is every core that the job is given
    gpu_model: str | None = None
    onednn: bool | None = None  # None leaves it to TensorFlow, which decides by the CPU's model
    stands_in_for: Kind | None = None  # the profile's own kind, in a rehearsal on the CPU

    @property
    def meant_kind(self) -> Kind:
        return self.stands_in_for or self.kind

    @property
    def total_replicas(self) -> int | None:
        return self.replicas and self.replicas * self.nodes


@dataclass(frozen=True)
class NetworkSpec:
    """Empty for a built-in network without arguments, which the cell names.

    Files are identified by `digest` and found through the job, so they can move.
    """

    builtin: str | None = None
    function: str | None = None  # `name` in the job's source file, or `module:name`
    application: str | None = None  # in keras.applications
    saved: bool = False  # the job's source file is a .keras archive
    args: dict[str, Any] = field(default_factory=dict)
    loss: str | None = None  # a function of the source, or a Keras name
    metric: str | None = None
    digest: str | None = None
    pixels: Literal["raw", "scaled"] | None = None  # None is what the model turns out to need

    @property
    def is_the_users(self) -> bool:
        return bool(self.function or self.application or self.saved)


@dataclass(frozen=True)
class DataSpec:
    """A dataset's identity and outline. A run uses the first so many samples of each split."""

    name: str
    digest: str
    input_shape: tuple[int, ...]
    classes: int  # 0 if the targets are not class labels
    train_samples: int
    test_samples: int
    left_out: tuple[str, ...] = field(default=(), compare=False)  # what its files hold besides


def left_out_of(data: DataSpec) -> list[str]:
    """A sentence, if its files hold more than the network gets."""
    listed = ", ".join(data.left_out)
    return [f"Left out of dataset '{data.name}': {listed}."] if listed else []


@dataclass(frozen=True)
class Optimizer:
    name: Literal["sgd", "adam", "none", "model"] = "sgd"
    learning_rate: float = 0.01
    momentum: float = 0.0
    reference_batch: int | None = None
    drop_after: tuple[int, ...] = ()
    drop_factor: float = 0.1

    def rate(self, batch: int, epoch: int) -> float:
        """The learning rate during `epoch`, counted from 1."""
        scale = batch / self.reference_batch if self.reference_batch else 1.0
        drops = sum(epoch > after for after in self.drop_after)
        return self.learning_rate * scale * self.drop_factor**drops


@dataclass(frozen=True)
class Training:
    """Exactly one of `epochs`, `steps` and `seconds` is set."""

    optimizer: Optimizer = Optimizer()
    epochs: int | None = None
    steps: int | None = None
    seconds: float | None = None
    warmup_steps: int | None = None
    device_data_mb: float | None = None  # decides whether the data is streamed


@dataclass(frozen=True)
class RunSpec:
    cell: Cell
    shape: Shape
    data: DataSpec
    training: Training
    network: NetworkSpec = field(default_factory=NetworkSpec)
    seed: int = 0
    rehearsal: bool = False
    repeat: int = 0

    @property
    def run_seed(self) -> int:
        return self.seed + self.repeat

    @property
    def steps_per_epoch(self) -> int:
        """The last partial batch is dropped, to keep shapes static."""
        return self.data.train_samples // self.cell.batch

    @cached_property
    def key(self) -> str:
        """`<cell>-<hash>`: the folder under runs/ that all repeats of this spec share."""
        # Data is what its digest says, whatever the config calls it.
        data = replace(self.data, name="", left_out=())
        defining = _without_defaults(replace(self, repeat=0, data=data))
        text = json.dumps(defining, sort_keys=True, separators=(",", ":"))
        return f"{self.cell.name}-{hashlib.sha256(text.encode()).hexdigest()[:12]}"

    @classmethod
    def from_dict(cls, raw: dict[str, Any]) -> "RunSpec":
        data, training = raw["data"], raw["training"]
        optimizer = training["optimizer"] | {
            "drop_after": tuple(training["optimizer"]["drop_after"])
        }
        tuples = {name: tuple(data.get(name, ())) for name in ("input_shape", "left_out")}
        parts: dict[str, Any] = {
            "cell": Cell(**raw["cell"]),
            "shape": Shape(**raw["shape"]),
            "data": DataSpec(**data | tuples),
            "training": Training(**training | {"optimizer": Optimizer(**optimizer)}),
            "network": NetworkSpec(**raw["network"]),
        }
        return cls(**raw | parts)


def _without_defaults(value: Any) -> Any:
    if not is_dataclass(value):
        return value
    kept = {}
    for item in fields(value):
        default = item.default if item.default_factory is MISSING else item.default_factory()
        if (current := getattr(value, item.name)) != default:
            kept[item.name] = _without_defaults(current)
    return kept
