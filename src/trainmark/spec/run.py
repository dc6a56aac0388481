"""The spec of one run: all that defines it, and nothing that depends on where it runs.

Fields at their default stay out of the hash, so a new field does not orphan stored records.
A default therefore never changes. The worker reads this module: standard library only.
"""

import hashlib
import json
import math
from dataclasses import MISSING, dataclass, field, fields, is_dataclass, replace
from functools import cache, cached_property
from typing import Any, Literal, get_args

from trainmark.spec.cell import COUNTED, Cell, Kind
from trainmark.spec.home import each_text, with_home

Task = Literal["classification", "causal-lm", "masked-lm", "seq2seq"]
Library = Literal["transformers", "timm", "torchvision"]
OptimizerName = Literal["sgd", "adam", "adamw", "none", "model"]
Implementation = Literal["fused", "foreach", "loop"]
Schedule = Literal["constant", "cosine", "linear"]
ALL_REDUCE = "all-reduce"  # the built-in network that trains nothing
SAFE_HOST_SHARE = 0.9  # of the host's memory, for a run with memory_mb to fill


@dataclass(frozen=True)
class Unit:
    """The one GPU, node or pair of nodes to which a profile with `each` is pinned."""

    of: str  # the profile
    nodes: tuple[str, ...]
    gpu: int | None = None
    among: int | None = None  # the GPUs of its node, all of which its job must ask for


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
    memory_mb: int | None = None  # that each replica may use
    unit: Unit | None = None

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
    library: Library | None = None
    model: str | None = None  # its name in timm or torchvision; transformers reads the job's source
    pretrained: bool = False
    task: Task = "classification"
    command: tuple[str, ...] = ()  # the user's own script, with its placeholders
    commit: str | None = None  # at which the command runs, in full
    python: str | None = None  # the path that the command's `python` stands for
    as_called: bool = False  # the command has its caller's PATH, threads and GPUs
    fixes: tuple[str, ...] = ()  # that the watcher makes to the command, such as "workers=4"
    split: bool = False  # the command is watched for where its time goes
    lora: dict[str, Any] | None = None  # the arguments of peft's LoraConfig
    # Whether PyTorch can train it without Keras. It is no part of what the network is.
    native: bool = field(default=False, compare=False, repr=False)

    @property
    def is_the_users(self) -> bool:
        return bool(self.function or self.application or self.saved or self.library)


@dataclass(frozen=True)
class Tokens:
    """What a worker needs to know of the tokenizer that made a dataset."""

    vocabulary: int
    mask: int | None = None
    special: tuple[int, ...] = ()  # which are never masked
    pad: int | None = None
    # If it comes with labels: on its answers, on documents that share rows, or for a decoder.
    layout: Literal["answers", "packed", "pairs"] | None = None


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
    inputs: tuple[str, ...] = ()  # the names of its input arrays, if it has several or is text
    tokens: Tokens | None = None

    @property
    def layout(self) -> str | None:
        return self.tokens.layout if self.tokens else None

    @property
    def has_one_input(self) -> bool:
        """Apart from the mask that comes with a text, or that was found beside `x`."""
        return len(self.inputs) <= 1 or bool(self.tokens) or self.inputs == ("x", "attention_mask")


NO_DATA = DataSpec("", "", (), 0, 0, 0)  # of a workload that brings its own, or needs none


def left_out_of(data: DataSpec) -> list[str]:
    """A sentence, if its files hold more than the network gets."""
    listed = ", ".join(data.left_out)
    return [f"Left out of dataset '{data.name}': {listed}."] if listed else []


@dataclass(frozen=True)
class Optimizer:
    name: OptimizerName = "sgd"
    learning_rate: float = 0.01
    momentum: float = 0.0
    reference_batch: int | None = None
    drop_after: tuple[int, ...] = ()
    drop_factor: float = 0.1
    weight_decay: float = 0.0
    clip_norm: float | None = None
    warmup_steps: int = 0
    schedule: Schedule = "constant"
    implementation: Implementation | None = None  # None is fused wherever that works

    @property
    def changes_by_step(self) -> bool:
        return self.warmup_steps > 0 or self.schedule != "constant"

    def factor(self, step: int, steps: int | None) -> float:
        """On the epoch's rate, at this step of so many, counted from 0."""
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        if self.schedule == "constant" or not steps:
            return 1.0
        done = min(1.0, (step - self.warmup_steps) / max(1, steps - self.warmup_steps))
        return 1 - done if self.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2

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
    probe: bool = False  # it only asks whether its batch fits, and is in no comparison

    @property
    def workload(self) -> Literal["keras", "torch", "external", "all-reduce"]:
        if self.network.command:
            return "external"
        if (self.network.builtin or self.cell.network) == ALL_REDUCE and self.data == NO_DATA:
            return "all-reduce"
        is_native = self.network.native and self.cell.framework == "torch"
        return "torch" if is_native and self.cell.loop == "tuned" else "keras"

    @property
    def processes_a_node(self) -> int:
        """That the worker starts. A command starts its own."""
        return (self.shape.replicas or 1) if self.workload in ("torch", "all-reduce") else 1

    @property
    def can_be_timed_further(self) -> bool:
        """A probe is not compared, and without a history all timed steps count as training."""
        return not self.probe and self.data != NO_DATA

    @property
    def total_steps(self) -> int | None:
        """None for a run that is counted in seconds."""
        epochs = self.training.epochs
        return epochs * self.steps_per_epoch if epochs else self.training.steps

    @property
    def least_format(self) -> int:
        """The first whose readers would not take it for another run."""
        network = self.network
        if network.commit or network.python or network.as_called or self.cell.batch == COUNTED:
            return 3
        if network.fixes or network.split or self._is_tuned_in_a_new_way:
            return 3
        stated = _without_defaults(self)
        parts = stated | {"": stated, "optimizer": stated["training"].get("optimizer", {})}
        is_new = any(set(names.split()) & set(parts.get(p, ())) for p, names in _SINCE_2.items())
        return 1 + (
            is_new or self.cell.strategy == "fsdp" or self.training.optimizer.name == "adamw"
        )

    @property
    def _is_tuned_in_a_new_way(self) -> bool:
        return bool(
            self.network.lora is not None
            or self.cell.precision == "bfloat16"
            or self.training.optimizer.implementation
            or self.data.layout
            or self.cell.replica_batch
            or any(axis.startswith("lora.") for axis, _ in self.cell.dotted)
        )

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
        # What is stored has a mark for the home folder, and what counts is the path itself.
        cell, network = each_text((self.cell, replace(self.network, native=False)), with_home)
        defining = _without_defaults(replace(self, repeat=0, data=data, cell=cell, network=network))
        text = json.dumps(defining, sort_keys=True, separators=(",", ":"))
        return f"{self.cell.name}-{hashlib.sha256(text.encode()).hexdigest()[:12]}"

    @classmethod
    def from_dict(cls, raw: dict[str, Any]) -> "RunSpec":
        spec: RunSpec = _from_json(cls, raw)
        return spec


_SINCE_2 = {
    "": "probe",
    "cell": "accumulate checkpointing compile_mode dotted",
    "shape": "memory_mb unit",
    "data": "inputs",
    "network": "library task command",
    "optimizer": "weight_decay clip_norm warmup_steps schedule",
}


def _from_json(kind: Any, raw: Any) -> Any:
    """JSON has neither dataclasses nor tuples."""
    options = (kind, *get_args(kind))
    if isinstance(raw, dict) and (made := next(filter(is_dataclass, options), None)):
        types = {item.name: item.type for item in fields(made)}
        parts = {name: _from_json(types[name], value) for name, value in raw.items()}
        return made(**parts)  # type: ignore[operator]
    return tuple(_from_json(None, item) for item in raw) if isinstance(raw, list) else raw


def _without_defaults(value: Any) -> Any:
    if (defaults := _defaults_of(type(value))) is None:  # type: ignore[arg-type]
        return value
    parts = ((name, getattr(value, name), default) for name, default in defaults.items())
    return {name: _without_defaults(part) for name, part, default in parts if part != default}


@cache
def _defaults_of(kind: type) -> dict[str, Any] | None:
    if not is_dataclass(kind):
        return None
    return {
        item.name: item.default if item.default_factory is MISSING else item.default_factory()
        for item in fields(kind)
    }
