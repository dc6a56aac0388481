"""The config's keys and types. config/README.md explains each key."""

# ruff: noqa: RUF012 (pydantic copies the defaults)

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    WrapValidator,
    model_validator,
)

from trainmark.machine.cards import Card, card_named
from trainmark.parsing.hosts import host_names
from trainmark.sections import (
    Count,
    Dataset,
    Fraction,
    Positive,
    Section,
    Seed,
    Several,
    Word,
    tidy_key,
)
from trainmark.spec.cell import Kind, Precision
from trainmark.spec.errors import UserError
from trainmark.spec.metrics import Direction
from trainmark.spec.run import Shape, Task
from trainmark.study.axes import Axis, OptimizerConfig, Selector, number_or

LENGTHS = ("epochs", "steps", "seconds")
TARGETS = ("target", "target_accuracy")
ORIGINS = ("source", "transformers", "timm", "torchvision", "command")
_OF_A_COMMAND = {"fixes", "split", "directory", "environment", "commit", "python"}
FIRST_ROUNDS = 3  # under `repeats: auto`
_MOST_TFLOPS_BEFORE_HOPPER = 500


def _safe_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        raise ValueError(
            f"'{name}' is not safe as a folder name. Use up to 64 letters, digits, '.', '_' "
            "and '-', starting with a letter or digit."
        )
    return name


def _hyphenated(word: object) -> str:
    return tidy_key(word).replace("_", "-")


def _label_keys(labels: Any) -> Any:
    if not isinstance(labels, dict):
        return labels
    return {str(key).lower() if isinstance(key, bool) else key: labels[key] for key in labels}


Name = Annotated[str, AfterValidator(_safe_name)]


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
    wait_minutes: Positive = 10.0


class OwnCard(Section):
    name: Annotated[str, Field(min_length=1)]
    memory_gb: Positive
    memory_gb_per_s: Positive
    link_gb_per_s: Positive = 32.0
    tflops: Annotated[dict[Word[Precision], Positive], Field(min_length=1)]

    @property
    def as_card(self) -> Card:
        stated = self.tflops
        half = next((stated[name] for name in stated if name not in ("float32", "tf32")), None)
        sizes = self.memory_gb, self.memory_gb_per_s, self.link_gb_per_s
        generation = "hopper" if (half or 0) > _MOST_TFLOPS_BEFORE_HOPPER else "ampere"
        rates = stated.get("float32"), stated.get("tf32"), half
        return Card(self.name, generation, *sizes, *rates, "the config")


def _listed_or_own(value: Any, _: Any) -> str | OwnCard:
    if isinstance(value, dict | OwnCard):
        return OwnCard.model_validate(value)
    try:
        card_named(str(value))
    except UserError as error:
        raise ValueError(str(error)) from None
    return str(value)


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
    python: str | None = None
    memory_mb: Count | None = None
    each: Word[Literal["gpu", "node", "pair"]] | None = None
    peak_tflops: dict[Word[Precision], Positive] = {}
    card: Annotated[str | OwnCard, WrapValidator(_listed_or_own)] | None = None
    network_gbit_per_s: Positive | None = None

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if self.card and self.kind != "gpu":
            raise ValueError("only a GPU is a card. Remove it, or set kind: gpu.")
        if self.address and self.kind != "tpu":
            raise ValueError("only a TPU has an address. Remove it, or set kind: tpu.")
        if self.address and "@" in self.address:  # it would be stored, and no TPU asks for one
            raise ValueError("a TPU's address takes no login. Remove all up to the @.")
        if self.slurm.gpu_model and self.kind != "gpu":
            raise ValueError("only a GPU has a slurm.gpu_model. Remove it, or set kind: gpu.")
        if self.nodes > 1 and self.kind == "tpu":
            raise ValueError("a TPU is reached by its address, not by nodes. Remove nodes.")
        if self.python and self.image:
            raise ValueError("it has both python and image. Keep the one that should run.")
        if self.each == "gpu" and (self.kind != "gpu" or (self.replicas or 1) > 1):
            raise ValueError("`each: gpu` runs on one GPU. Set kind: gpu, and remove replicas.")
        if self.each and (self.nodes > 1 or self.kind == "tpu"):
            raise ValueError("`each` chooses among CPU and GPU nodes itself. Remove nodes.")
        return self

    @property
    def shape(self) -> Shape:
        replicas = self.replicas or (None if self.kind == "tpu" else 1)
        settings = self.nodes, self.threads, self.slurm.gpu_model, self.onednn
        return Shape(self.kind, replicas, *settings, memory_mb=self.memory_mb)

    @property
    def known_card(self) -> Card | None:
        if isinstance(self.card, str):
            return card_named(self.card)
        return self.card.as_card if self.card else None

    @property
    def stated_peaks(self) -> dict[str, float]:
        own = self.card.tflops if isinstance(self.card, OwnCard) else {}
        return {str(precision): peak for precision, peak in (own | self.peak_tflops).items()}


class Network(Section):
    source: str | None = None
    args: dict[str, JsonValue] = {}
    loss: str | None = None
    metric: str | None = None
    files: Several[str] = []
    pixels: Word[Literal["raw", "scaled"]] | None = None
    transformers: str | None = None
    timm: str | None = None
    torchvision: str | None = None
    command: str | None = None
    task: Annotated[Task, BeforeValidator(_hyphenated)] = "classification"
    pretrained: bool = False
    lora: dict[str, JsonValue] | None = None
    directory: str | None = None
    environment: Word[Literal["profile", "caller"]] = "profile"
    commit: str | None = None
    python: str | None = None
    fixes: Several[str] = []
    split: bool = False

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        self.exactly_one(ORIGINS)
        given = self.model_dump(exclude_defaults=True).keys()
        if self.command and (
            unused := sorted(given - {"command", "args", "files", *_OF_A_COMMAND})
        ):
            raise ValueError(f"a command decides its own {unused[0]}. Remove that key.")
        if not self.command and (unused := sorted(given & _OF_A_COMMAND)):
            raise ValueError(f"only a command has a {unused[0]}. Remove that key.")
        if self.pretrained and self.source:
            raise ValueError("a source loads its own weights. Remove pretrained.")
        if self.lora is not None and not self.transformers:
            raise ValueError("lora needs a `transformers` network. A source can call peft itself.")
        if self.task == "seq2seq" and not self.transformers:
            raise ValueError("seq2seq needs a `transformers` network, such as google-t5/t5-small.")
        if self.task != "classification" and (self.timm or self.torchvision):
            raise ValueError("timm's and torchvision's networks classify images. Remove task.")
        return self


class Images(Section):
    base: str | None = None
    requirements: str | None = None
    locks: str | None = None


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
    dataset: str | dict[str, str] = {}
    grid: Selector
    exclude: Several[Selector] = []
    baseline: Selector | None = None
    optimizer: Annotated[OptimizerConfig, BeforeValidator(_named_optimizer)] = Field(
        default_factory=OptimizerConfig
    )
    epochs: Count | None = None
    steps: Count | None = None
    seconds: Positive | None = None
    timed_seconds: Positive | None = None
    warmup_steps: Count | None = None
    target_accuracy: Fraction | None = None
    target: TargetConfig | None = None
    repeats: Annotated[Count | Literal["auto"], WrapValidator(number_or("auto"))] = 3
    seed: Seed = 0
    trace: bool = False
    checkpoint_seconds: Positive = 300.0
    stall_seconds: Positive = 1800.0
    device_data_mb: Annotated[float, Field(ge=0)] | None = None
    labels: Annotated[dict[str, str], BeforeValidator(_label_keys)] = {}
    figures: FigureConfig = Field(default_factory=FigureConfig)
    interleave: bool = False
    resolution: Annotated[Positive, Field(lt=1)] = 0.02
    budget_minutes: Positive | None = None
    search: Word[Literal["throughput", "time_to_target", "cost"]] | None = None
    threshold: Positive | None = None
    keep_going: bool = False
    audit: bool = True
    patience_seconds: Positive | None = None

    @property
    def least_repeats(self) -> int:
        return FIRST_ROUNDS if self.repeats == "auto" else self.repeats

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
    only_nodes: Annotated[list[str], BeforeValidator(host_names)] = []
    images: Images = Field(default_factory=Images)
    devices: dict[Name, Device] = {}
    datasets: dict[Name, Dataset] = {}
    networks: dict[Name, Network] = {}
    studies: dict[Name, StudyConfig] = {}
