"""Everything that is made from a study folder. The same records give the same bytes.

matplotlib is slow to import, so only the functions that need it import it.
"""

import gc
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainmark.analysis.load import load_results
from trainmark.analysis.search import Search, figure_of, grid_yaml, outcome_of, quantity_of
from trainmark.analysis.summary import Summary, summarise
from trainmark.paths import StudyFolder
from trainmark.records.forecast import read_forecasts
from trainmark.records.read import without_collecting
from trainmark.report.page import Picture, report_html
from trainmark.report.tables.csv_files import write_csv_files
from trainmark.report.tables.display import markdown, paper_table, summary_table
from trainmark.report.tables.latex import latex, numbers
from trainmark.spec.errors import UserError
from trainmark.spec.files import atomic_file, write_atomically
from trainmark.stats.intervals import Estimate

_SUFFIXES = ("png", "pdf")


def render(folder: StudyFolder) -> Summary:
    """Tables, figures and the report, from one reading of the records."""
    from trainmark.report.figures.catalogue import drawing_aside

    with _rendering(folder) as summary, drawing_aside(summary, _SUFFIXES) as pictures:
        _write_tables(summary, folder)
        _write_figures(drawn := list(pictures), folder)
        write_atomically(folder.report, report_html(summary, drawn, read_forecasts(folder)))
    return summary


def write_tables(folder: StudyFolder) -> None:
    with _rendering(folder) as summary:
        _write_tables(summary, folder)


@contextmanager
def _rendering(folder: StudyFolder) -> Iterator[Summary]:
    summary = read_summary(folder)
    for problem in summary.results.problems:
        print(f"trainmark: in {folder.root}, {problem}", file=sys.stderr)
    gc.freeze()
    try:
        yield summary
    except OSError as error:
        raise UserError(
            f"Cannot write in {folder.root}: {error.strerror}. The records are untouched; free "
            "some space or copy the folder to where you may write, then run trainmark report."
        ) from error
    finally:
        gc.unfreeze()


def read_summary(folder: StudyFolder) -> Summary:
    with without_collecting():
        return summarise(load_results(folder))


def _write_tables(summary: Summary, folder: StudyFolder) -> None:
    write_csv_files(summary, folder.tables)
    write_best(summary, folder)
    write_atomically(folder.tables / "summary.md", markdown(summary_table(summary)))
    write_atomically(folder.tables / "summary.tex", latex(paper_table(summary)))
    write_atomically(folder.tables / "numbers.tex", numbers(summary))


def _write_figures(drawn: list[Picture], folder: StudyFolder) -> None:
    from trainmark.report.figures.catalogue import possible_names

    folder.figures.mkdir(exist_ok=True)
    for picture in drawn:
        for suffix, content in picture.files.items():
            with atomic_file(folder.figures / f"{picture.name}.{suffix}") as stream:
                stream.write(content)
    # Only under our own names: a user's figures may lie beside them.
    for stale in set(possible_names()) - {picture.name for picture in drawn}:
        for suffix in _SUFFIXES:
            (folder.figures / f"{stale}.{suffix}").unlink(missing_ok=True)


def best_file(folder: StudyFolder) -> Path:
    return folder.root / "best.json"


def write_best(summary: Summary, folder: StudyFolder) -> None:
    """A study that is no longer a search must not keep its old winner."""
    if search := outcome_of(summary):
        write_atomically(best_file(folder), json.dumps(_outcome(search, summary), indent=2) + "\n")
    elif not summary.results.problems:
        best_file(folder).unlink(missing_ok=True)


def _outcome(search: Search, summary: Summary) -> dict[str, Any]:
    manifest, winner = summary.manifest, search.winner
    is_baseline = winner is not None and search.baseline is winner
    return {
        "best": winner.cell.levels if winner else None,
        "tied": [row.cell.levels for row in search.tied],
        "same": [row.cell.levels for row in search.same],
        "finished": search.finished,
        "search": manifest.search,
        "resolution": manifest.resolution,
        "quantity": quantity_of(manifest),
        "figure": _bounded(figure_of(search, manifest)),
        "baseline": search.baseline.cell.levels if search.baseline else None,
        "gain": _bounded(Estimate(1.0, 1.0, 1.0, 0) if is_baseline else search.gain),
        "cannot_win": [{"cell": row.cell.levels, "why": why} for row, why in search.barred.items()],
        "yaml": grid_yaml(winner.cell, summary) if winner else None,
    }


def _bounded(estimate: Estimate | None) -> dict[str, float | None] | None:
    if estimate is None:
        return None
    return {"value": estimate.value, "low": estimate.low, "high": estimate.high, "runs": estimate.n}
