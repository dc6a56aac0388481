"""A history as text for people, and as JSON for scripts."""

from collections import Counter

from trainmark.analysis.comparison import PASS, REGRESSION, TOO_NOISY
from trainmark.analysis.findings import some_of
from trainmark.analysis.history import History, Traced
from trainmark.analysis.labels import one_line
from trainmark.report.verdict_folder import as_json, ratio_fields
from trainmark.stats.change_points import FEWEST_POINTS, Step
from trainmark.stats.intervals import Estimate
from trainmark.stats.rounding import rounded

_OUTCOMES = {PASS: "pass", REGRESSION: "regression", TOO_NOISY: "inconclusive"}


def history_json(history: History) -> str:
    content = {
        "verdict": _OUTCOMES[history.exit_status],
        "exit_status": history.exit_status,
        "threshold_percent": history.threshold_percent,
        "folders": [folder.name for folder in history.folders],
        "notes": _notes(history),
        "cells": [_cell(cell) for cell in history.cells],
    }
    return as_json("history", content)


def _cell(cell: Traced) -> dict[str, object]:
    course, folders = cell.course, [point.folder for point in cell.points]
    drift = course.drift if course else None
    return {
        "cell": cell.name,
        **cell.points[-1].row.cell.levels,
        "verdict": cell.verdict,
        "reason": cell.reason,
        **ratio_fields(course.now if course else None),
        "steps": [
            {
                "folder": folders[step.at].name,
                "index": cell.points[step.at].place,
                "date": folders[step.at].started_at,
                "earliest": folders[step.earliest].name,
                "latest": folders[step.latest].name,
                **ratio_fields(step.ratio),
                "changes": changes,
            }
            for step, changes in _steps(cell)
        ],
        "drift": ratio_fields(drift) | {"changes": cell.drift_changes} if drift else None,
        "one_offs": _one_offs(cell),
    }


def history_text(history: History) -> str:
    lines = []
    for cell in history.cells:
        level = f", last at {rounded(cell.course.levels[-1])} ms a step" if cell.course else ""
        lines.append(one_line(f"{cell.name}: {cell.verdict}{level}. {cell.reason}"))
        for event, changes in _events(cell):
            lines.append(f"  {one_line(event)}")
            lines += [f"    {one_line(change)}" for change in changes]
    return "\n".join([*lines, "", *map(one_line, _notes(history)), _conclusion(history)])


def percent(ratio: float) -> str:
    return f"{ratio - 1:+.1%}"


def _change(ratio: Estimate) -> str:
    if ratio.low is None or ratio.high is None:
        return percent(ratio.value)
    return f"{percent(ratio.value)} [{percent(ratio.low)}, {percent(ratio.high)}]"


def _steps(cell: Traced) -> list[tuple[Step, list[str]]]:
    return list(zip(cell.course.steps, cell.step_changes, strict=True)) if cell.course else []


def _one_offs(cell: Traced) -> list[str]:
    return [cell.points[n].folder.name for n in cell.course.one_offs] if cell.course else []


def _events(cell: Traced) -> list[tuple[str, list[str]]]:
    names = [point.folder.name for point in cell.points]
    nothing = ["Nothing that the records hold changed with it."]
    events = []
    for step, changes in _steps(cell):
        said = f"Step time changed by {_change(step.ratio)} at {names[step.at]}."
        if step.earliest < step.latest:
            said += f" It may lie from {names[step.earliest]} to {names[step.latest]}."
        events.append((said, changes or nothing))
    if cell.course and cell.course.drift:
        said = f"Step time drifted by {_change(cell.course.drift)} over {len(names)} folders."
        events.append((said, cell.drift_changes or nothing))
    if one_offs := _one_offs(cell):
        events.append((f"Far from their neighbours, and left out: {some_of(one_offs)}.", []))
    return events


def _notes(history: History) -> list[str]:
    if len(history.folders) >= FEWEST_POINTS:
        return history.notes
    few = (
        f"With fewer than {FEWEST_POINTS} folders, the noise is judged from the runs within each. "
        "A machine that varies from day to day can then look like a change."
    )
    return [*history.notes, few]


def _conclusion(history: History) -> str:
    counts = Counter(cell.verdict for cell in history.cells)
    over = f"over {history.threshold_percent:g}% slower than before"
    if history.exit_status == PASS:
        return f"No regression in {len(history.folders)} folders: no cell is clearly {over}."
    if history.exit_status == REGRESSION:
        return (
            f"Regression. Cells {over}: {counts['regression']}; lost: {counts['lost']}; "
            f"too noisy to tell: {counts['inconclusive']}."
        )
    if not counts["inconclusive"]:
        return "Too little data to tell: no current cell is ok in two folders."
    if unmatched := sum(c.verdict == "inconclusive" and not c.course for c in history.cells):
        return (
            f"Cannot tell: {unmatched} of {len(history.cells)} cells have nothing to compare with."
        )
    return (
        f"Too noisy to tell for {counts['inconclusive']} of {len(history.cells)} cells. "
        "Add folders, raise repeats, or raise --threshold."
    )
