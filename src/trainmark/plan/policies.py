"""A policy says what to run next. It is a pure function of a study and its records so far.

Those that need NumPy or SciPy import them themselves, so that a fixed grid is planned at once.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from trainmark.analysis.grouping import grouped
from trainmark.analysis.load import CellRuns, rows_of
from trainmark.analysis.run import known, measure
from trainmark.analysis.speedup import (
    NO_COMMON_ROUND,
    Wanted,
    baseline_rows,
    paired_runs,
    step_rate,
    throughput,
)
from trainmark.analysis.spending import Pace
from trainmark.records.manifest import Manifest
from trainmark.records.record import Record
from trainmark.spec.run import RunSpec
from trainmark.stats import sequential
from trainmark.study.config import StudyConfig
from trainmark.study.study import Study

Settled = Mapping[str, Sequence[Record]]
THRESHOLD_PERCENT = 5.0  # as `trainmark fleet` has by default
MOST_EXTRA_RUNS = 5


# It gives runs of `study.specs`, each with its repeat, or none once it is done. It sees only the
# cells that can run here, and by a spec's key the records that settle a run. The planner has found
# each `batch: max`, and cuts the wave down to the budget. A policy keeps no state, so an invocation
# that was killed goes on by asking again.
Policy = Callable[[Study, Settled], list[RunSpec]]


def fixed_grid(study: Study, records: Settled) -> list[RunSpec]:
    """The policy with one wave: each cell, as often as `repeats` says."""
    wave = []
    for spec in study.specs:
        missing = set(range(study.settings.least_repeats))
        missing -= {record.spec.repeat for record in records.get(spec.key, ())}
        wave += [replace(spec, repeat=repeat) for repeat in sorted(missing)]
    return wave


def auto_repeats(study: Study, records: Settled) -> list[RunSpec]:
    """`repeats: auto`: more rounds for the comparisons that are not settled, and for no others."""
    manifest = study.manifest(lambda spec: None)
    taken = {key: {record.spec.repeat for record in own} for key, own in records.items()}
    return study.runs(wanted_runs(rows_of(manifest, records), manifest, taken))


def wanted_runs(
    rows: list[CellRuns], manifest: Manifest, taken: Mapping[str, Collection[int]]
) -> Wanted:
    """By the verdicts that the report would give. `taken` has each key's repeats."""
    from trainmark.analysis.verdicts import Verdicts

    verdicts = Verdicts(rows, manifest)
    gains, resolution = verdicts.speedups, verdicts.resolution
    baselines = baseline_rows(rows, manifest.baseline)
    wanted: Wanted = []
    for row in filter(_mostly_trains, rows):
        gain = gains[row]
        over = gain.over if gain else next(iter(baselines[row]), row)
        if over is row or not _mostly_trains(over):
            over, count = row, _more_of_its_own(row, None if manifest.baseline else resolution)
        elif gain and NO_COMMON_ROUND not in gain.notes:
            count = sequential.more_rounds_for(gain.ratio, resolution)
            if manifest.threshold and not gain.ratio.excludes(1 / (1 + manifest.threshold)):
                count = sequential.more_rounds(gain.ratio.n, is_settled=False)
        else:
            count = sequential.FIRST_LOOK
        wanted += paired_runs({of.key: taken.get(of.key, ()) for of in (row, over)}, count)
    return [run for run in wanted if run[1] < sequential.LAST_LOOK]


def _rates(row: CellRuns) -> list[float]:
    return known(throughput(run) or step_rate(run) for run in row.runs if run.record.status == "ok")


def _mostly_trains(row: CellRuns) -> bool:
    """More rounds would not help a cell that is out of memory, or invalid."""
    return not row.runs or 2 * len(_rates(row)) > len(row.runs)


def _more_of_its_own(row: CellRuns, resolution: float | None) -> int:
    """With no baseline in the study, it is the cell's own speed that has to be resolved."""
    rates = _rates(row)
    if resolution is None or not rates:
        return max(0, sequential.FIRST_LOOK - len(rates))
    return sequential.more_rounds(len(rates), _is_within(rates, resolution))


def _is_within(rates: list[float], resolution: float) -> bool:
    margin = sequential.estimate(rates).margin
    return margin is not None and margin <= resolution


def search(study: Study, records: Settled) -> list[RunSpec]:
    """`search:` race the cells, and then time the winner and its baseline afresh."""
    from trainmark.analysis.search import search_of

    manifest = study.manifest(lambda spec: None)
    found = search_of(rows_of(manifest, records), manifest)
    race, fresh = study.runs(found.race_runs), study.runs(found.fresh_runs)
    if race and race[0].repeat == 0:  # every cell gets its chance before anything is set aside
        return race
    # The race leaves enough of the budget for the figure that will be quoted.
    pace = Pace(record for own in records.values() for record in own)
    return pace.affordable(race, study.seconds_left - pace.seconds(fresh)) or fresh or race


def fleet(study: Study, records: Settled) -> list[RunSpec]:
    """The policy of a fleet: every unit, and then again those that look slow, before any is named.

    A run that failed or found its node busy is asked for again, and holds up no suspect.
    """
    from trainmark.stats.fleet import suspects

    wave, alike = fixed_grid(study, records), []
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


# A study follows the first that suits its settings, unless its devices make it a fleet.
POLICIES: list[tuple[Callable[[StudyConfig], bool], Policy]] = [
    (lambda settings: settings.search is not None, search),
    (lambda settings: settings.repeats == "auto", auto_repeats),
    (lambda settings: True, fixed_grid),
]


def policy_for(settings: StudyConfig) -> Policy:
    return next(policy for suits, policy in POLICIES if suits(settings))
