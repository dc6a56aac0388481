"""The pieces of a tool's answer about commands."""

import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from trainmark.analysis.cautions import cautions_for
from trainmark.analysis.findings import Doubted, doubt_in_words, doubts
from trainmark.analysis.load import CellRuns
from trainmark.analysis.settling import MOST_ROUNDS, lead_in
from trainmark.analysis.summary import Row
from trainmark.paths import StudyFolder
from trainmark.report.tables.display import Table, escaped
from trainmark.spec.secrets import may_be_printed
from trainmark.stats.intervals import Estimate

_MOST_WARNINGS = 3
_OF_THE_EFFORT = ("--into", "--repeats", "--budget-minutes")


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
    return "".join(
        part if n % 2 else re.sub(r"(?s)\S(.*\S)?", lambda words: escaped(words[0]), part)
        for n, part in enumerate(parts)
    )


def warnings_of(rows: list[tuple[str, Row]], slacks: Mapping[CellRuns, float]) -> Iterator[str]:
    """One for each cause. The table's intervals already show how noisy the steps were."""
    found = doubts(
        Doubted(
            f"`{name}`",
            cautions_for(row.of, repeats=0, about_the_steps=False),
            slacks.get(row.of, math.inf),
        )
        for name, row in rows
    )
    for doubt in found[:_MOST_WARNINGS]:
        said = doubt_in_words(doubt, len(rows), "command")
        # These commands have no config, and a new invocation measures afresh.
        yield f"Warning: {said.replace(' with --config remeasure=true', '')}"


def settling_line(rounds: int, typed: Sequence[str], folder: Path | None) -> str:
    """With the `folder`, the rounds that were made count."""
    words, kept = iter(typed), list[str]()
    for word in words:
        if word in _OF_THE_EFFORT:
            next(words, None)
        elif word.partition("=")[0] not in _OF_THE_EFFORT:
            kept.append(word)
    more = [
        *(["--into", str(folder)] if folder else []),
        "--repeats",
        str(min(rounds, MOST_ROUNDS)),
    ]
    if not kept or not may_be_printed(kept):
        return f"{lead_in(rounds)} the same command, with {shlex.join(more)}"
    end = kept.index("--") if "--" in kept else len(kept)
    return f"{lead_in(rounds)} {shlex.join(['trainmark', *kept[:end], *more, *kept[end:]])}"


def command_in_markdown(line: str) -> str:
    """A command stands in an indented block, where none of its characters is markup."""
    words, _, command = line.partition(": ")
    return f"{escaped(words)}:\n\n" + "\n".join(f"    {part}" for part in command.splitlines())


def report_line(folder: StudyFolder) -> list[str]:
    return [f"Report: {folder.report}"] if folder.report.exists() else []
