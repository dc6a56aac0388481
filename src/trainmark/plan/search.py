"""`search:` race the cells, and then time the winner and its baseline afresh."""

from collections.abc import Mapping, Sequence

from trainmark.analysis.load import rows_of
from trainmark.analysis.search import search_of
from trainmark.analysis.spending import Pace
from trainmark.records.record import Record
from trainmark.spec.run import RunSpec
from trainmark.study.config import StudyConfig
from trainmark.study.study import Study


def suits(settings: StudyConfig) -> bool:
    return settings.search is not None


def next_wave(study: Study, records: Mapping[str, Sequence[Record]]) -> list[RunSpec]:
    manifest = study.manifest(lambda spec: None)
    search = search_of(rows_of(manifest, records), manifest)
    race, fresh = study.runs(search.race_runs), study.runs(search.fresh_runs)
    if race and race[0].repeat == 0:  # every cell gets its chance before anything is set aside
        return race
    # The race leaves enough of the budget for the figure that will be quoted.
    pace = Pace(record for own in records.values() for record in own)
    return pace.affordable(race, study.seconds_left - pace.seconds(fresh)) or fresh or race
