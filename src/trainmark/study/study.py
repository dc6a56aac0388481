"""A study with its grid expanded and checked: what planning and the workflow start from."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainmark.paths import StudyFolder
from trainmark.records.manifest import Entry, Layout, Manifest
from trainmark.sections import Dataset
from trainmark.spec.cell import LARGEST, Level
from trainmark.spec.metrics import Target
from trainmark.spec.run import RunSpec
from trainmark.spec.support import unsupported_reason
from trainmark.study.config import Device, StudyConfig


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
    directories: dict[str, Path] = field(default_factory=dict)  # in which a command starts
    # The planner fills these in for the policy.
    largest: frozenset[str] = frozenset()  # the keys of the specs whose batch was `max`
    unsupported: dict[str, str] = field(default_factory=dict)  # by key, as a probe found it
    seconds_left: float = math.inf  # of the budget

    @property
    def is_sequential(self) -> bool:
        return self.settings.repeats == "auto" or self.settings.search is not None

    @property
    def seeks_batch(self) -> bool:
        return bool(self.largest) or any(spec.cell.batch == LARGEST for spec in self.specs)

    def runs(self, wanted: Iterable[tuple[str, int]]) -> list[RunSpec]:
        """From keys and repeats, each once."""
        specs = {spec.key: spec for spec in self.specs}
        return [replace(specs[key], repeat=repeat) for key, repeat in dict.fromkeys(wanted)]

    def refusal(self, spec: RunSpec) -> str | None:
        """A profile whose `each` found nothing has no shape yet, and is merely absent."""
        is_placeholder = self.devices[spec.cell.device].each and not spec.shape.unit
        return None if is_placeholder else unsupported_reason(spec)

    def manifest(self, skip_reason: Callable[[RunSpec], str | None]) -> Manifest:
        def entry(spec: RunSpec) -> Entry:
            plain = Entry(spec.cell, spec.key, spec.shape, largest=spec.key in self.largest)
            if reason := self.refusal(spec) or self.unsupported.get(spec.key):
                return replace(plain, status="unsupported", reason=reason)
            if reason := skip_reason(spec):
                return replace(plain, status="skipped", reason=reason)
            return plain

        target = self.settings.target
        resolves = self.is_sequential or "resolution" in self.settings.model_fields_set
        # A reader of format 1 would give the intervals of a fixed grid, and miss baselines.
        least_format = 2 if self.is_sequential or self.seeks_batch else 1
        return Manifest(
            format=max(least_format, *(spec.least_format for spec in self.specs)),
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
                name: device.stated_peaks
                for name, device in self.devices.items()
                if device.stated_peaks
            },
            interleave=self.settings.interleave,
            auto_repeats=self.settings.repeats == "auto",
            resolution=self.settings.resolution if resolves else None,
            budget_minutes=self.settings.budget_minutes,
            search=self.settings.search,
            threshold=self.settings.threshold,
        )
