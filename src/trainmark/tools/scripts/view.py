"""The pieces of a tool's answer about commands."""

import re
from collections.abc import Iterator

from trainmark.analysis.cautions import cautions_for
from trainmark.analysis.grouping import grouped
from trainmark.analysis.summary import Row
from trainmark.paths import StudyFolder
from trainmark.report.tables.display import Table, escaped
from trainmark.stats.intervals import Estimate

_MOST_WARNINGS = 3


def bounded(name: str, estimate: Estimate | None) -> dict[str, float | None]:
    values = (estimate.value, estimate.low, estimate.high) if estimate else (None, None, None)
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


def plain_table(table: Table) -> str:
    def padded(texts: list[str], is_number: bool) -> list[str]:
        width = max(map(len, texts))
        return [text.rjust(width) if is_number else text.ljust(width) for text in texts]

    columns = [padded([c.heading, *(f.text for f in c.fields)], c.numeric) for c in table.columns]
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def in_markdown(text: str) -> str:
    """What stands between backticks stays code."""
    parts = re.split(r"(`[^`]+`)", text)
    return "".join(part if n % 2 else escaped(part) for n, part in enumerate(parts))


def warnings_of(rows: list[tuple[str, Row]]) -> Iterator[str]:
    """One for each cause. The table's intervals already show how noisy the steps were."""
    found = grouped(
        (re.sub(r"[\d.,]+", "", caution.finding), (name, caution.finding))
        for name, row in rows
        for caution in cautions_for(row.of, repeats=0, about_the_steps=False)
    )
    for said in list(found.values())[:_MOST_WARNINGS]:
        which = "" if len(said) == len(rows) else f"`{said[0][0]}`: "
        yield f"Warning: {which}{said[0][1]}"


def report_line(folder: StudyFolder) -> list[str]:
    return [f"Report: {folder.report}"] if folder.report.exists() else []
