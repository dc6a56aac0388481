"""The policy of a fleet: every unit, and then again those that look slow, before any is named."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from trainmark.analysis.grouping import grouped
from trainmark.analysis.run import known, measure
from trainmark.plan import fixed_grid
from trainmark.records.record import Record
from trainmark.spec.run import RunSpec
from trainmark.stats.fleet import suspects
from trainmark.study.study import Study

THRESHOLD_PERCENT = 5.0  # as `trainmark fleet` has by default
MOST_EXTRA_RUNS = 5


def next_wave(study: Study, records: Mapping[str, Sequence[Record]]) -> list[RunSpec]:
    """A run that failed or found its node busy is asked for again, and holds up no suspect."""
    wave, alike = fixed_grid.next_wave(study, records), []
    runs = {
        spec.key: [r for r in records.get(spec.key, ()) if r.status == "ok"] for spec in study.specs
    }
    for spec in study.specs:
        if (unit := spec.shape.unit) and runs[spec.key]:
            work = replace(spec.cell, device=unit.of), spec.shape.total_replicas
            alike.append(((work, runs[spec.key][0].machine.hardware), spec))
    for specs in grouped(alike).values():
        times = {spec.key: known(measure(r).step_ms for r in runs[spec.key]) for spec in specs}
        again = set(suspects(times, THRESHOLD_PERCENT))
        for spec in (spec for spec in specs if spec.key in again):
            repeat = 1 + max(record.spec.repeat for record in records[spec.key])
            if (
                study.settings.least_repeats
                <= repeat
                < study.settings.least_repeats + MOST_EXTRA_RUNS
            ):
                wave.append(replace(spec, repeat=repeat))
    return wave
