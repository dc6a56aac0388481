"""Everything that is made from a study folder. The same records give the same bytes.

Plotting and pandas are slow to import, so only the functions that need them import them.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from trainmark.analysis.load import load_results
from trainmark.analysis.summary import Summary, summarise
from trainmark.report.best import write_best
from trainmark.report.figures.picture import Picture
from trainmark.report.tables.display import paper_table, summary_table
from trainmark.report.tables.latex import latex, numbers
from trainmark.report.tables.markdown import markdown
from trainmark.report.tables.terminal import show, show_answer
from trainmark.spec.errors import UserError
from trainmark.spec.files import atomic_file, write_atomically
from trainmark.spec.paths import StudyFolder

_SUFFIXES = ("png", "pdf")


def render(folder: StudyFolder) -> None:
    """Tables, figures and the report, from one reading of the records."""
    with _rendering(folder) as summary:
        _write_tables(summary, folder)
        _write_report(summary, _write_figures(summary, folder), folder)


def write_tables(folder: StudyFolder) -> None:
    with _rendering(folder) as summary:
        _write_tables(summary, folder)


def write_figures(folder: StudyFolder) -> list[Picture]:
    with _rendering(folder) as summary:
        return _write_figures(summary, folder)


def write_report(folder: StudyFolder, drawn: list[Picture] | None = None) -> None:
    """It never takes the figures on the disk, which may be older than the records."""
    with _rendering(folder) as summary:
        if drawn is None:
            from trainmark.report.figures.catalogue import pictures

            drawn = pictures(summary, ["png"])
        _write_report(summary, drawn, folder)


def print_summary(folder: StudyFolder) -> None:
    show(_read(folder), folder)


def print_answer(folder: StudyFolder) -> None:
    show_answer(_read(folder), folder)


@contextmanager
def _rendering(folder: StudyFolder) -> Iterator[Summary]:
    summary = _read(folder)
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


def _read(folder: StudyFolder) -> Summary:
    """Records hold millions of floats and no cycles: the collector would only rescan them."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return summarise(load_results(folder))
    finally:
        if collecting:
            gc.enable()


def _write_tables(summary: Summary, folder: StudyFolder) -> None:
    from trainmark.report.tables.csv_files import write_csv_files

    write_csv_files(summary, folder.tables)
    write_best(summary, folder)
    write_atomically(folder.tables / "summary.md", markdown(summary_table(summary)))
    write_atomically(folder.tables / "summary.tex", latex(paper_table(summary)))
    write_atomically(folder.tables / "numbers.tex", numbers(summary))


def _write_figures(summary: Summary, folder: StudyFolder) -> list[Picture]:
    from trainmark.report.figures.catalogue import pictures, possible_names

    drawn = pictures(summary, _SUFFIXES)
    folder.figures.mkdir(exist_ok=True)
    for picture in drawn:
        for suffix, content in picture.files.items():
            with atomic_file(folder.figures / f"{picture.name}.{suffix}") as stream:
                stream.write(content)
    # Only under our own names: a user's figures may lie beside them.
    for stale in set(possible_names()) - {picture.name for picture in drawn}:
        for suffix in _SUFFIXES:
            (folder.figures / f"{stale}.{suffix}").unlink(missing_ok=True)
    return drawn


def _write_report(summary: Summary, drawn: list[Picture], folder: StudyFolder) -> None:
    from trainmark.report.page import report_html

    write_atomically(folder.report, report_html(summary, drawn))
