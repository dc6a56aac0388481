"""A comparison as text for people, and as JSON for scripts."""

import json
import math
import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from trainmark.analysis.cautions import cautions_for
from trainmark.analysis.findings import Doubted, doubt_in_words, doubts, slack_of, some_of
from trainmark.analysis.grouping import grouped
from trainmark.analysis.labels import one_line
from trainmark.analysis.load import CellRuns
from trainmark.analysis.settling import MOST_ROUNDS, lead_in, rounds_for_ratio, run_command
from trainmark.analysis.verdicts import DEFAULT_RESOLUTION
from trainmark.records.manifest import OF_COMMANDS, Manifest
from trainmark.stats.intervals import Estimate, geometric_mean
from trainmark.stats.rounding import ratio_in_words, rounded
from trainmark.tools.compare.comparison import PASS, REGRESSION, TOO_NOISY, Compared, Comparison

_OUTCOMES = {PASS: "pass", REGRESSION: "regression", TOO_NOISY: "inconclusive"}
_UNITS = {"step_ms": "ms/step", "epoch_s": "s/epoch"}


def print_json(comparison: Comparison) -> None:
    content = {
        "verdict": _OUTCOMES[comparison.exit_status],
        "exit_status": comparison.exit_status,
        "threshold_percent": comparison.threshold_percent,
        "common_shift": comparison.common_shift,
        "notes": _notes(comparison),
        "cells": [_as_json(cell) for cell in comparison.cells],
    }
    print(json.dumps(content, indent=2, allow_nan=False))


def _as_json(cell: Compared) -> dict[str, object]:
    times, ratio = cell.times, cell.ratio
    return {
        "cell": cell.row.name,
        **cell.row.cell.levels,
        "verdict": cell.verdict,
        "reason": cell.reason,
        "measure": times.measure if times else None,
        "old": _side(cell.old, times.old if times else []),
        "new": _side(cell.new, times.new if times else []),
        "ratio": ratio.value if ratio else None,
        "ratio_low": ratio.low if ratio else None,
        "ratio_high": ratio.high if ratio else None,
        "changes": cell.changes,
        "audit": cell.audit.verdict if cell.audit else None,
        "audit_detail": cell.audit.detail if cell.audit else None,
    }


def _side(row: CellRuns | None, times: list[float]) -> dict[str, object] | None:
    if row is None:
        return None
    return {
        "status": row.status,
        "runs": len(row.counted),
        "time": geometric_mean(times).value if times else None,
        "warnings": _warnings(row),
    }


def _warnings(row: CellRuns | None) -> list[str]:
    return [caution.finding for caution in cautions_for(row, repeats=0)] if row else []


def print_text(comparison: Comparison, new: Path, manifest: Manifest) -> None:
    """The `manifest` is NEW's."""
    cells = comparison.cells
    print(_conclusion(comparison), end="\n\n" if cells else "\n")
    table = [("Cell", "Old", "New", "New / old [95%]", "Verdict"), *map(_line, cells)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table if cells else []:
        print("  ".join(text.ljust(n) for text, n in zip(line, widths, strict=True)).rstrip())
    said = [(cell.reason, cell.row.name) for cell in cells if cell.reason]
    said += [
        (f"Whether it computes the same is unknown. {cell.audit.detail}", cell.row.name)
        for cell in cells
        if cell.audit and cell.audit.verdict == "unknown"
    ]
    said += [(f"changed {text}", cell.row.name) for cell in cells for text in cell.changes]
    remarks = [
        f"{'All cells' if len(names) == len(cells) > 1 else some_of(names)}: {text}"
        for text, names in grouped(said).items()
    ]
    remarks += [*_doubts(comparison), *_notes(comparison)]
    if lines := [*map(one_line, remarks), *_settling(comparison, new, manifest)]:
        print("\n".join(["", *lines]))


def _from_threshold(ratio: Estimate, comparison: Comparison) -> Estimate:
    return ratio.times(1 / (1 + comparison.threshold_percent / 100))


def _doubts(comparison: Comparison) -> Iterator[str]:
    def slack(ratio: Estimate | None) -> float:
        return (
            slack_of(_from_threshold(ratio, comparison), DEFAULT_RESOLUTION) if ratio else math.inf
        )

    sides = [
        Doubted(f"{cell.row.name} in {side}", cautions_for(row, repeats=0), slack(cell.ratio))
        for cell in comparison.cells
        for side, row in (("OLD", cell.old), ("NEW", cell.new))
        if row
    ]
    return (f"Warning: {doubt_in_words(doubt, len(sides))}" for doubt in doubts(sides))


def _settling(comparison: Comparison, new: Path, manifest: Manifest) -> Iterator[str]:
    wanted = [
        rounds_for_ratio(_from_threshold(cell.ratio, comparison), DEFAULT_RESOLUTION)
        for cell in comparison.cells
        if cell.ratio and (cell.verdict == "inconclusive" or cell.ratio.is_too_wide)
        if cell.new and not cell.new.imported
    ]
    if not wanted:
        return
    rounds = min(max(wanted), MOST_ROUNDS)
    command = run_command(manifest.name, {"repeats": rounds}, f"results={new.parent}")
    if manifest.description == OF_COMMANDS:
        command = f"its trainmark bench, with --into {shlex.quote(str(new))} --repeats {rounds}"
    yield f"{lead_in(max(wanted))} {command}"
    if manifest.description != OF_COMMANDS:
        yield "Add any --configfile that the study came from."
    yield "That adds runs to NEW. Give OLD as many, in its own set-up, and compare again."


def _line(cell: Compared) -> tuple[str, ...]:
    old = new = ratio = "-"
    if (times := cell.times) and cell.ratio:
        old, new = (
            f"{rounded(geometric_mean(side).value)} {_UNITS[times.measure]} (n={len(side)})"
            for side in (times.old, times.new)
        )
        ratio = ratio_in_words(cell.ratio)
    return one_line(cell.row.name), old, new, ratio, cell.verdict


def _notes(comparison: Comparison) -> list[str]:
    if (shift := comparison.common_shift) is None:
        return comparison.notes
    together = (
        f"All cells moved together, taking about {abs(shift - 1):.0%} "
        f"{'longer' if shift > 1 else 'less time'}. A machine that drifts between invocations "
        "does that too, and no interval covers it. Measure OLD's set-up again to tell."
    )
    return [together, *comparison.notes]


def _conclusion(comparison: Comparison) -> str:
    counts = Counter(cell.verdict for cell in comparison.cells)
    threshold = f"{comparison.threshold_percent:g}%"
    if comparison.exit_status == PASS:
        return f"No regression: no cell is more than {threshold} slower."
    if comparison.exit_status == REGRESSION:
        return (
            f"Regression. Cells over {threshold} slower: {counts['regression']}; "
            f"lost: {counts['lost']}; computing something else: {counts['differs']}; "
            f"cannot tell: {counts['inconclusive']}."
        )
    if not counts["inconclusive"]:
        return "Too little data to tell: no cell is ok in both folders."
    if untimed := sum(c.verdict == "inconclusive" and not c.times for c in comparison.cells):
        return (
            f"Cannot tell for {untimed} of {len(comparison.cells)} cells, which were not timed "
            "alike. Both sides need the same trainmark, `interleave` and `timed_seconds`."
        )
    return f"Too noisy to tell for {counts['inconclusive']} of {len(comparison.cells)} cells."
