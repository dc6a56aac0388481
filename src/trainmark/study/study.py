"""A study with its grid expanded and checked: what planning and the workflow start from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from trainmark.records.manifest import Entry, Layout, Manifest
from trainmark.spec.cell import Level
from trainmark.spec.metrics import Target
from trainmark.spec.paths import StudyFolder
from trainmark.spec.run import RunSpec
from trainmark.spec.support import unsupported_reason
from trainmark.study.config import Dataset, Device, StudyConfig


@dataclass(frozen=True)
class Study:
    name: str  # ends in -rehearsal for one
    folder: StudyFolder
    settings: StudyConfig
    specs: tuple[RunSpec, ...]  # one a cell, as its repeat 0
    baseline: dict[str, Level]
    devices: dict[str, Device]  # in a rehearsal, their stand-ins
    datasets: dict[str, Dataset | None]  # by DataSpec.name; None for a built-in one
    sources: dict[str, Path]  # by network: the user's file, or the top of their module
    files: dict[str, list[Path]] = field(default_factory=dict)  # and all that its hash covers

    def manifest(self, skip_reason: Callable[[RunSpec], str | None]) -> Manifest:
        def entry(spec: RunSpec) -> Entry:
            if reason := unsupported_reason(spec):
                return Entry(spec.cell, spec.key, spec.shape, "unsupported", reason)
            if reason := skip_reason(spec):
                return Entry(spec.cell, spec.key, spec.shape, "skipped", reason)
            return Entry(spec.cell, spec.key, spec.shape)

        target = self.settings.target
        return Manifest(
            format=max(spec.least_format for spec in self.specs),
            name=self.name,
            description=self.settings.description,
            rehearsal=self.specs[0].rehearsal,
            repeats=self.settings.least_repeats,
            baseline=self.baseline,
            target_accuracy=self.settings.target_accuracy,
            target=Target(target.metric, target.direction) if target else None,
            labels=self.settings.labels,
            layout=Layout(**self.settings.figures.model_dump()),
            price_per_hour={
                name: device.price_per_hour
                for name, device in self.devices.items()
                if device.price_per_hour
            },
            cells=[entry(spec) for spec in self.specs],
            peak_tflops={
                name: {str(precision): peak for precision, peak in device.peak_tflops.items()}
                for name, device in self.devices.items()
                if device.peak_tflops
            },
            interleave=self.settings.interleave,
        )
