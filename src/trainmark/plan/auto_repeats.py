"""`repeats: auto`: more rounds for the comparisons that are not settled, and for no others."""

from collections.abc import Collection, Mapping, Sequence

from trainmark.analysis.load import CellRuns, rows_of
from trainmark.analysis.rounds import Wanted, paired_runs
from trainmark.analysis.run import known
from trainmark.analysis.speedup import NO_COMMON_ROUND, baseline_rows
from trainmark.analysis.verdicts import Verdicts
from trainmark.records.manifest import Manifest
from trainmark.records.record import Record
from trainmark.spec.run import RunSpec
from trainmark.stats import sequential
from trainmark.study.config import StudyConfig
from trainmark.study.study import Study


def suits(settings: StudyConfig) -> bool:
    return settings.repeats == "auto"


def next_wave(study: Study, records: Mapping[str, Sequence[Record]]) -> list[RunSpec]:
    manifest = study.manifest(lambda spec: None)
    taken = {key: {record.spec.repeat for record in own} for key, own in records.items()}
    return study.runs(wanted_runs(rows_of(manifest, records), manifest, taken))


def wanted_runs(
    rows: list[CellRuns], manifest: Manifest, taken: Mapping[str, Collection[int]]
) -> Wanted:
    """By the verdicts that the report would give. `taken` has each key's repeats."""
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
        else:
            count = sequential.FIRST_LOOK
        wanted += paired_runs({of.key: taken.get(of.key, ()) for of in (row, over)}, count)
    return [run for run in wanted if run[1] < sequential.LAST_LOOK]


def _rates(row: CellRuns) -> list[float]:
    return known(run.samples_per_s for run in row.runs if run.record.status == "ok")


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
