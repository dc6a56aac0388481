"""forecast/forecast.json. It lies apart from the records, and no table of theirs reads it."""

from dataclasses import dataclass, field, replace
from typing import Literal

import msgspec

from trainmark.paths import StudyFolder
from trainmark.spec.cell import Cell
from trainmark.spec.run import RunSpec, Shape, Training

Fits = Literal["yes", "tight", "no"]


@dataclass(frozen=True)
class Memory:
    """Of one card, at the peak of a step."""

    weights: int
    gradients: int
    optimizer: int  # with the temporaries of an update
    activations: int
    phase: str

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations


@dataclass(frozen=True)
class Remedy:
    changes: list[str]  # each a setting, as a config has it
    peak_allocated_bytes: int
    changes_the_training: bool


@dataclass(frozen=True, kw_only=True)
class CellForecast:
    cell: Cell  # with the number that was found for `batch: max`
    shape: Shape
    key: str  # as forecast_key gives it
    written_key: str  # of the cell as the grid has it
    card: str | None = None
    reason: str = ""  # why it lacks a number
    fits: Fits | None = None
    memory: Memory | None = None
    usable_bytes: int | None = None  # of a card, after the driver and any data that it holds
    data_bytes: int = 0  # that a run keeps on the card
    remedies: list[Remedy] = field(default_factory=list)
    step_ms: float | None = None
    range_factor: float = 1.0  # the range is the time divided and multiplied by it
    scaled_by: float = 1.0  # which measured cells gave, and step_ms includes
    scaled_from: list[str] = field(default_factory=list)
    limited_by: str = ""
    tokens: float | None = None  # of a sample
    hours: float | None = None
    price_per_hour: float | None = None
    parameters: int | None = None
    trainable_parameters: int | None = None
    assumptions: list[str] = field(default_factory=list)

    @property
    def step_ms_range(self) -> tuple[float, float] | None:
        factor = self.range_factor
        return None if self.step_ms is None else (self.step_ms / factor, self.step_ms * factor)

    @property
    def samples_per_s(self) -> float | None:
        return self.step_ms and 1000 * self.cell.batch / self.step_ms

    @property
    def tokens_per_s(self) -> float | None:
        return self.tokens and self.samples_per_s and self.tokens * self.samples_per_s

    @property
    def cost(self) -> float | None:
        return self.hours and self.price_per_hour and self.hours * self.price_per_hour


@dataclass(frozen=True)
class Forecast:
    study: str
    forecasts: list[CellForecast]


def forecast_key(spec: RunSpec) -> str:
    """The same with and without a model's saved weights, and however long it trains."""
    network = replace(spec.network, digest=None) if spec.network.pretrained else spec.network
    return replace(spec, network=network, training=Training(spec.training.optimizer), seed=0).key


def read_forecasts(folder: StudyFolder) -> list[CellForecast]:
    """Empty if the file is missing or unreadable: it holds nothing that cannot be made again."""
    try:
        text = (folder.forecast / "forecast.json").read_bytes()
        return msgspec.json.decode(text, type=Forecast).forecasts
    except (OSError, msgspec.DecodeError):
        return []
