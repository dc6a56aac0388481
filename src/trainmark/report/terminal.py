"""The summary that ends a run."""

import io
import os
import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import replace

from rich import box
from rich.console import Console
from rich.measure import Measurement
from rich.table import Table as RichTable
from rich.text import Text

from trainmark import events
from trainmark.analysis.answer import answers, not_measured
from trainmark.analysis.findings import Finding, doubt_in_words, doubts_about, some_of, unmeasured
from trainmark.analysis.labels import one_line
from trainmark.analysis.settling import settling
from trainmark.analysis.summary import Summary
from trainmark.paths import StudyFolder
from trainmark.report.chart import charts, in_characters
from trainmark.report.tables.display import Table, summary_table
from trainmark.spec.errors import counted

_MOST_ROWS = 60
_MOST_FINDINGS = 3
_FEW_ROWS = 16
_MOST_CHARTS = 3
_NEXT = "\n  "  # before each further sentence of an answer


def closing_words(summary: Summary, folder: StudyFolder) -> str:
    """The answer under `trainmark run`, and the whole summary under plain Snakemake."""
    # rich takes the characters of its lines from the encoding.
    words = io.TextIOWrapper(io.BytesIO(), sys.stdout.encoding, errors="replace")
    with redirect_stdout(words):
        if events.are_followed():
            show_answer(summary, folder, int(os.environ.get(events.WIDTH_VARIABLE, 0)))
        else:
            show(summary, folder)
    words.seek(0)
    return words.read()


def show(summary: Summary, folder: StudyFolder) -> None:
    """With every cell and every warning."""
    console = Console(soft_wrap=True)
    _print_opening(summary, folder, console)
    table = summary_table(summary).narrow()
    print_table(table)
    lines = [*table.notes]
    if len(summary.rows) > _MOST_ROWS:
        lines.append(f"These are the first {_MOST_ROWS} of {len(summary.rows)} cells.")
    lines += _said(unmeasured(summary), _MOST_ROWS)
    lines += _doubts(summary, _MOST_ROWS)
    lines += [*summary.results.problems, *summary.results.notes]
    made = {"Tables: ": folder.tables, "Figures:": folder.figures, "Report: ": folder.report}
    lines += [f"{name} {path}" for name, path in made.items() if path.exists()]
    console.print(Text("\n".join(lines)))


def show_answer(summary: Summary, folder: StudyFolder, width: int = 0) -> None:
    """What fits on a screen, with the `width` of a terminal if it is for one."""
    console = Console(soft_wrap=True, force_terminal=bool(width), width=width or None)
    _print_opening(summary, folder, console)
    lines = []
    if measured := [row for row in summary.rows if row.of.runs]:
        rows = measured[:_FEW_ROWS]
        results = replace(summary.results, cells=[row.of for row in rows])
        table = summary_table(replace(summary, results=results, rows=rows)).narrow()
        print_table(_fitted(table, width) if width else table, for_terminal=bool(width))
        lines += table.notes
        if len(measured) > len(rows):
            lines.append(f"These are the first {len(rows)} of {len(measured)} measured cells.")
    absent, others = not_measured(summary)
    lines += [*map(one_line, absent), *_said(others, _MOST_FINDINGS)]
    lines += _doubts(summary, _MOST_FINDINGS)
    lines += summary.results.problems
    lines += [f"Report: {folder.report}"] if folder.report.exists() else []
    console.print(Text("\n".join(lines)))


def _print_opening(summary: Summary, folder: StudyFolder, console: Console) -> None:
    """The answer, and the figure that shows it."""
    found = answers(summary)
    said = [f"{each.network}: {_NEXT.join(each.in_short)}" for each in found[:_FEW_ROWS]]
    said += [answer.yaml.rstrip() for answer in found if answer.yaml]
    if any(cell.shape.unit for cell in summary.results.manifest.cells):
        said = [f"To name the slow nodes and GPUs: trainmark fleet {shlex.quote(str(folder.root))}"]
    console.print(Text("\n".join(["", *said, ""])), soft_wrap=not console.is_terminal)
    for chart in charts(summary)[:_MOST_CHARTS]:
        bars = in_characters(chart.bars, console.width, console.encoding)
        rest = [f"  and {chart.left_out} more"] if chart.left_out else []
        console.print(Text("\n".join([chart.title, *bars, *rest, ""])))


def _doubts(summary: Summary, most: int) -> list[str]:
    found, measured = doubts_about(summary), sum(bool(row.of.runs) for row in summary.rows)
    lines = [f"Warning: {doubt_in_words(doubt, measured)}" for doubt in found[:most]]
    if found[most:]:
        lines.append(f"The report has {counted(len(found) - most, 'more warning')}.")
    return [*lines, *map(str, filter(None, [settling(summary)]))]


def _fitted(table: Table, width: int) -> Table:
    """Without its last columns of numbers, if the terminal would otherwise fold each line."""
    while _width(_drawn(table)) > width and sum(c.numeric for c in table.columns) > 2:
        table = replace(table, columns=table.columns[:-1])
    return table


def print_table(table: Table, for_terminal: bool | None = None) -> None:
    """At its full width: a number cut short to fit would be a wrong one."""
    drawn = _drawn(table)
    Console(width=_width(drawn), force_terminal=for_terminal).print(drawn)


def _drawn(table: Table) -> RichTable:
    drawn = RichTable(
        title=Text(table.title, style="bold"),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for column in table.columns:
        drawn.add_column(Text(column.heading), justify="right" if column.numeric else "left")
    for line in table.lines[:_MOST_ROWS]:
        drawn.add_row(*(Text(field.text + field.marks) for field in line))
    return drawn


def _width(drawn: RichTable) -> int:
    wide = Console(width=1000)
    return Measurement.get(wide, wide.options, drawn).maximum


def _said(findings: list[Finding], most: int) -> list[str]:
    lines = [one_line(f"{some_of(found.cells)}: {found.text}") for found in findings[:most]]
    if rest := sum(len(found.cells) for found in findings[most:]):
        lines.append(f"and likewise for {rest} more; see the report.")
    return lines
