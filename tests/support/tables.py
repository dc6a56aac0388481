"""Reading what analysis wrote, as a user's script would."""

import csv

from trainmark.analysis.load import load_results
from trainmark.analysis.summary import Row, summarise
from trainmark.paths import StudyFolder


def read_table(folder: StudyFolder, name: str = "summary") -> list[dict[str, str]]:
    with (folder.tables / f"{name}.csv").open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def summary_rows(folder: StudyFolder) -> dict[str, Row]:
    """By the cell's name."""
    return {row.of.name: row for row in summarise(load_results(folder)).rows}
