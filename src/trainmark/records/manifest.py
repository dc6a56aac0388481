"""study.json: the resolved study, which is all that analysis needs besides the records."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

import msgspec

from trainmark.paths import StudyFolder
from trainmark.records.read import read_versioned
from trainmark.records.record import FORMAT
from trainmark.spec.cell import Cell, Level
from trainmark.spec.files import write_atomically
from trainmark.spec.metrics import Target
from trainmark.spec.run import Shape
from trainmark.spec.secrets import known_secrets

# The description of a study that `bench` or `why` wrote, for which the user has no config.
OF_COMMANDS = "Commands that were timed against each other."


@dataclass(frozen=True)
class Entry:
    """A current cell. `status` says why it is not run here; records, if any, take precedence."""

    cell: Cell
    key: str
    shape: Shape
    status: Literal["skipped", "unsupported"] | None = None
    reason: str = ""
    largest: bool = False  # the grid says `batch: max`, and the cell has the number found


@dataclass(frozen=True)
class Layout:
    """Which axis goes where in the figures; None leaves the choice to the grid."""

    x: str | None = None
    colour: str | None = None
    panel: str | None = None


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format: int = FORMAT
    name: str
    description: str = ""
    rehearsal: bool = False
    repeats: int = 1
    baseline: dict[str, Level] = field(default_factory=dict)
    target_accuracy: float | None = None
    labels: dict[str, str] = field(default_factory=dict)  # for an axis or a value of one
    layout: Layout = Layout()
    price_per_hour: dict[str, float] = field(default_factory=dict)  # by device
    cells: list[Entry] = field(default_factory=list)
    target: Target | None = None
    peak_tflops: dict[str, dict[str, float]] = field(default_factory=dict)  # by device, precision
    interleave: bool = False
    auto_repeats: bool = False
    resolution: float | None = None  # None if the study has no use for one, and states none
    budget_minutes: float | None = None
    search: Literal["throughput", "time_to_target", "cost"] | None = None
    threshold: float | None = None  # the slowdown that automatic repeats must show or rule out

    @property
    def is_sequential(self) -> bool:
        """Whether the number of a cell's runs depends on what they show."""
        return self.auto_repeats or self.search is not None

    @property
    def goal(self) -> Target | None:
        """From whichever key states it."""
        return self.target if self.target_accuracy is None else Target(self.target_accuracy)


def read_manifest(folder: StudyFolder) -> Manifest:
    return read_versioned(folder.manifest, Manifest)


def write_manifest(folder: StudyFolder, manifest: Manifest) -> None:
    """An unchanged study leaves the file's time alone, so nothing is rebuilt for it."""
    filtered = cache(known_secrets().filtered)
    cells = [replace(e, reason=filtered(e.reason)) if e.reason else e for e in manifest.cells]
    manifest = replace(manifest, cells=cells)
    text = msgspec.json.format(msgspec.json.encode(manifest), indent=2).decode() + "\n"
    if not folder.manifest.exists() or folder.manifest.read_bytes() != text.encode():
        write_atomically(folder.manifest, text)


def restyle(folder: StudyFolder, labels: dict[str, str], layout: Layout) -> None:
    """What is not stated stays as it was stored, since it may have come from another config."""
    if folder.manifest.exists():
        stored = read_manifest(folder)
        layout = stored.layout if layout == Layout() else layout
        if (styled := replace(stored, labels=labels or stored.labels, layout=layout)) != stored:
            write_manifest(folder, styled)
