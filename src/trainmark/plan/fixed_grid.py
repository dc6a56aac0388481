"""The policy with one wave: each cell, as often as `repeats` says."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from trainmark.records.record import Record
from trainmark.spec.run import RunSpec
from trainmark.study.config import StudyConfig
from trainmark.study.study import Study


def suits(settings: StudyConfig) -> bool:
    return True


def next_wave(study: Study, records: Mapping[str, Sequence[Record]]) -> list[RunSpec]:
    wave = []
    for spec in study.specs:
        missing = set(range(study.settings.least_repeats))
        missing -= {record.spec.repeat for record in records.get(spec.key, ())}
        wave += [replace(spec, repeat=repeat) for repeat in sorted(missing)]
    return wave
