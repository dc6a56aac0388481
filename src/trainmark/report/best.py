"""best.json: a search's outcome, for scripts."""

import json
from pathlib import Path
from typing import Any

from trainmark.analysis.search import Search
from trainmark.analysis.search_answer import figure_of, grid_yaml, outcome_of, quantity_of
from trainmark.analysis.summary import Summary
from trainmark.spec.files import write_atomically
from trainmark.spec.paths import StudyFolder
from trainmark.stats.intervals import Estimate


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
