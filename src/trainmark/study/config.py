"""The config's keys and types. config/README.md explains each key."""

# ruff: noqa: RUF012 (pydantic copies the defaults)

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from trainmark.sections import (
    Count,
    Dataset,
    Fraction,
    Positive,
    Section,
    Seed,
    Several,
    Synthetic,
    Word,
    tidy_key,
)
from trainmark.spec.cell import AXES, Framework, Kind, Loop, Precision, RnnKernel, Strategy
from trainmark.spec.errors import suggestion
from trainmark.spec.metrics import Direction
from trainmark.spec.run import Shape

__all__ = ["Count", "Dataset", "Section", "Synthetic", "Word", "tidy_key"]  # released here
LENGTHS = ("epochs", "steps", "seconds")
TARGETS = ("target", "target_accuracy")


def _safe_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        raise ValueError(
            f"'{name}' is not safe as a folder name. Use up to 64 letters, digits, '.', '_' "
            "and '-', starting with a letter or digit."
        )
    return name


def _axis(name: str) -> str:
    if name not in AXES:
        raise ValueError(f"unknown axis '{name}'. {suggestion(name, AXES)}")
    return name


def _label_keys(labels: Any) -> Any:
    if not isinstance(labels, dict):
        return labels
    return {str(key).lower() if isinstance(key, bool) else key: labels[key] for key in labels}


Name = Annotated[str, AfterValidator(_safe_name)]
Axis = Annotated[Word[str], AfterValidator(_axis)]


class SlurmRequest(Section):
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    gpu_model: str | None = None
    cpus: Count | None = None
    mem_mb: Count | None = None
    minutes: Count | None = None
    exclusive: bool = False


class Device(Section):
    kind: Word[Kind]
    replicas: Count | None = None
    nodes: Count = 1
    threads: Count | None = None
    onednn: bool | None = None
    image: str | None = None
    address: str | None = None
    price_per_hour: Positive | None = None
    slurm: SlurmRequest = Field(default_factory=SlurmRequest)

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if self.address and self.kind != "tpu":
            raise ValueError("only a TPU has an address. Remove it, or set kind: tpu.")
        if self.slurm.gpu_model and self.kind != "gpu":
            raise ValueError("only a GPU has a slurm.gpu_model. Remove it, or set kind: gpu.")
        if self.nodes > 1 and self.kind == "tpu":
            raise ValueError("a TPU is reached by its address, not by nodes. Remove nodes.")
        return self

    @property
    def shape(self) -> Shape:
        replicas = self.replicas or (None if self.kind == "tpu" else 1)
        return Shape(
            self.kind, replicas, self.nodes, self.threads, self.slurm.gpu_model, self.onednn
        )


class Network(Section):
    source: str
    args: dict[str, JsonValue] = {}
    loss: str | None = None
    metric: str | None = None
    files: Several[str] = []
    pixels: Word[Literal["raw", "scaled"]] | None = None


class Images(Section):
    base: str | None = None
    requirements: str | None = None


class Selector(Section):
    """Values of some axes. It matches the cells that have one of the values on each."""

    network: Several[str] | None = None
    device: Several[str] | None = None
    batch: Several[Count] | None = None
    framework: Several[Word[Framework]] | None = None
    precision: Several[Word[Precision]] | None = None
    jit: Several[bool] | None = None
    strategy: Several[Word[Strategy]] | None = None
    rnn_kernel: Several[Word[RnnKernel]] | None = None
    loop: Several[Word[Loop]] | None = None


class OptimizerConfig(Section):
    name: Word[Literal["sgd", "adam", "none", "model"]] = "sgd"
    learning_rate: Positive | None = None
    momentum: Annotated[Fraction, Field(lt=1)] = 0.0
    reference_batch: Count | None = None
    drop_after: Several[Count] = []
    drop_factor: Positive = 0.1

    @model_validator(mode="after")
    def _own_takes_no_settings(self) -> Self:
        given = sorted(self.model_dump(exclude={"name"}, exclude_defaults=True))
        if self.name == "model" and given:
            raise ValueError(f"the model's own optimizer keeps its {given[0]}. Remove that key.")
        return self


class TargetConfig(Section):
    metric: Annotated[float, Field(allow_inf_nan=False)]
    direction: Word[Direction] | None = None


class FigureConfig(Section):
    x: Axis | None = None
    colour: Axis | None = None
    panel: Axis | None = None


def _named_optimizer(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


class StudyConfig(Section):
    description: str = ""
    dataset: str | dict[str, str]
    grid: Selector
    exclude: Several[Selector] = []
    baseline: Selector | None = None
    optimizer: Annotated[OptimizerConfig, BeforeValidator(_named_optimizer)] = Field(
        default_factory=OptimizerConfig
    )
    epochs: Count | None = None
    steps: Count | None = None
    seconds: Positive | None = None
    warmup_steps: Count | None = None
    target_accuracy: Fraction | None = None
    target: TargetConfig | None = None
    repeats: Count = 3
    seed: Seed = 0
    trace: bool = False
    checkpoint_seconds: Positive = 300.0
    stall_seconds: Positive = 1800.0
    device_data_mb: Annotated[float, Field(ge=0)] | None = None
    labels: Annotated[dict[str, str], BeforeValidator(_label_keys)] = {}
    figures: FigureConfig = Field(default_factory=FigureConfig)

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.target and self.target_accuracy is not None:
            self.exactly_one(TARGETS)
        return self.exactly_one(LENGTHS)


Runtime = Literal["auto", "apptainer", "singularity", "podman", "docker", "host"]


class Config(Section):
    run: Annotated[Several[str], Field(min_length=1)] = ["quick"]
    results: Annotated[str, Field(min_length=1)] = "results"
    cache: Annotated[str, Field(min_length=1)] = ".cache/trainmark"
    runtime: Word[Runtime] = "auto"
    rehearse: bool = False
    remeasure: bool = False
    trace: bool = False
    images: Images = Field(default_factory=Images)
    devices: dict[Name, Device] = {}
    datasets: dict[Name, Dataset] = {}
    networks: dict[Name, Network] = {}
    studies: dict[Name, StudyConfig] = {}
