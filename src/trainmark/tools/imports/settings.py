"""What `--set` says about the files, and what a file's own name says."""

import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError

from trainmark.sections import Count, Section, Word
from trainmark.spec.cell import (
    AXES,
    Cell,
    Framework,
    Kind,
    Loop,
    Precision,
    RnnKernel,
    Strategy,
    always_compiles,
)
from trainmark.spec.errors import UserError, suggestion
from trainmark.spec.run import DataSpec, RunSpec, Shape, Training
from trainmark.study.config import Name

# koshian2's files of the GPU and TPU comparison; a browser numbers a second download.
_STUDY_FILE = re.compile(r"(gpu|multigpu|tpu)_([01])_([1-9]\d{0,8})( ?\(\d+\))?", re.IGNORECASE)
_STUDY_NETWORKS = ("cnn10", "wrn-28-10")
_STUDY_REPLICAS = {"gpu": 1, "multigpu": 2, "tpu": 8}
_KINDS: tuple[Kind, ...] = ("cpu", "tpu", "gpu")


def _framework(value: Any) -> Any:
    name = str(value).lower()
    return {"pytorch": "torch", "tf": "tensorflow"}.get(name, name)


class Axes(Section):
    network: Name | None = None
    device: Name | None = None
    batch: Annotated[Count, Field(lt=2**31)] | None = None
    framework: Annotated[Framework, BeforeValidator(_framework)] | None = None
    precision: Word[Precision] | None = None
    jit: bool | None = None
    strategy: Word[Strategy] | None = None
    rnn_kernel: Word[RnnKernel] | None = None
    loop: Word[Loop] | None = None


class Columns(Section):
    """The header of the column that holds each quantity, where it is not a usual one."""

    epoch: str | None = None
    epoch_s: str | None = None
    hours: str | None = None
    learning_rate: str | None = None
    loss: str | None = None
    accuracy: str | None = None
    val_loss: str | None = None
    val_accuracy: str | None = None


class Settings(Axes):
    dataset: str | None = None
    hardware: str | None = None
    kind: Word[Kind] | None = None
    replicas: Count | None = None
    train_samples: Count | None = None
    repeat: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    first_epoch_compiles: bool = True
    includes_evaluation: bool | None = None
    encoding: str | None = None
    decimal: Word[Literal["point", "comma"]] | None = None
    accuracy: Word[Literal["fraction", "percent"]] | None = None
    times: Word[Literal["each", "cumulative", "ignore"]] | None = None
    epochs_from: Annotated[int, Field(ge=0, le=1)] | None = None
    column: Columns = Field(default_factory=Columns)
    baseline: Axes = Field(default_factory=Axes)
    steps_per_epoch: Count | None = None
    resumed: bool | None = None
    one_run: bool = False
    run: str | None = None
    short_rows: Word[Literal["pad"]] | None = None

    def for_file(self, attrs: Mapping[Hashable, Any]) -> "Settings":
        """What a file states comes before --set, and what its format suggests comes after."""
        assumed = attrs.get("assumed", {}).items()
        unset = {key: value for key, value in assumed if key not in self.model_fields_set}
        ignored = {"times": "ignore"} if self.times == "ignore" else {}
        return self.model_copy(update=unset | attrs.get("stated", {}) | ignored)


def parse_settings(pairs: list[str]) -> Settings:
    given: dict[str, Any] = {"column": {}, "baseline": {}}
    for pair in pairs:
        key, _, value = (part.strip() for part in pair.partition("="))
        group, _, name = key.lower().replace("-", "_").rpartition(".")
        if not value:
            raise UserError(f"--set {pair}: write it as KEY=VALUE, such as batch=128.")
        if name in ("column", "baseline") or group not in ("", "column", "baseline"):
            hint = suggestion(key, ["baseline.AXIS", "column.QUANTITY"])
            raise UserError(f"--set {pair}: unknown key '{key}'. {hint}")
        if (given[group] if group else given).setdefault(name, value) != value:
            raise UserError(f"--set {key} is given twice. Import each cell's files on their own.")
    try:
        return Settings.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        place = " ".join(["--set", *filter(None, [".".join(map(str, first["loc"]))])])
        cause = first["msg"].removeprefix("Value error, ").removesuffix(".")
        end = "" if cause.endswith("?") else "."
        raise UserError(f"{place}: {cause}{end}") from error


def from_name(path: Path) -> dict[str, Any]:
    if not (match := _STUDY_FILE.fullmatch(path.stem)):
        return {}
    device = match[1].lower()
    return {"network": _STUDY_NETWORKS[int(match[2])], "device": device, "batch": int(match[3])}


def spec_of(path: Path, settings: Settings) -> RunSpec:
    """Its training settings are placeholders: no history states them."""
    named = from_name(path)
    axes = settings.model_dump(include=set(AXES), exclude_none=True) | named
    if missing := [axis for axis in AXES[:3] if axis not in axes]:
        example = " ".join(f"--set {axis}={axis.upper()}" for axis in missing)
        raise UserError(f"its name does not say its {' or '.join(missing)}. Add {example}.")
    device = axes["device"].lower()
    if device in (*_KINDS, "multigpu"):
        axes["device"] = device
    kind = settings.kind or next((kind for kind in _KINDS if kind in device), "gpu")
    replicas = _STUDY_REPLICAS[device] if named else settings.replicas
    if replicas is None and device in ("cpu", "gpu"):
        replicas = 1
    if always_compiles(axes.get("framework", "tensorflow"), kind):
        axes["jit"] = True
    dataset = settings.dataset or ("cifar-10" if named else "unknown")
    # The digest keeps imported runs out of every measured cell's folder.
    data = DataSpec(dataset, f"imported {dataset}", (), 0, settings.train_samples or 0, 0)
    return RunSpec(Cell(**axes), Shape(kind, replicas), data, Training())
