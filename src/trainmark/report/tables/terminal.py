"""The summary that ends a run."""

from rich import box
from rich.console import Console
from rich.measure import Measurement
from rich.table import Table as RichTable
from rich.text import Text

from trainmark.analysis.findings import Finding, some_of, unmeasured, warnings_by_advice
from trainmark.analysis.labels import one_line
from trainmark.analysis.summary import Summary
from trainmark.report.tables.display import Table, summary_table
from trainmark.spec.paths import StudyFolder

_MOST_ROWS = 60
_MOST_FINDINGS = 3


def show(summary: Summary, folder: StudyFolder) -> None:
    table = summary_table(summary).narrow()
    print_table(table)
    lines = [*table.notes]
    if len(summary.rows) > _MOST_ROWS:
        lines.append(f"These are the first {_MOST_ROWS} of {len(summary.rows)} cells.")
    lines += _said(unmeasured(summary), _MOST_ROWS)
    for advice, findings in warnings_by_advice(summary).items():
        lines += [f"Warning: {line}" for line in _said(findings, _MOST_FINDINGS)]
        lines += [f"  {advice}"] if advice else []
    lines += [*summary.results.problems, *summary.results.notes]
    made = {"Tables: ": folder.tables, "Figures:": folder.figures, "Report: ": folder.report}
    lines += [f"{name} {path}" for name, path in made.items() if path.exists()]
    Console(soft_wrap=True).print(Text("\n".join(lines)))


def print_table(table: Table) -> None:
    """At its full width: a number cut short to fit would be a wrong one."""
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
    wide = Console(width=1000)
    Console(width=Measurement.get(wide, wide.options, drawn).maximum).print(drawn)


def _said(findings: list[Finding], most: int) -> list[str]:
    lines = [one_line(f"{some_of(found.cells)}: {found.text}") for found in findings[:most]]
    if rest := sum(len(found.cells) for found in findings[most:]):
        lines.append(f"and likewise for {rest} more; see the report.")
    return lines
