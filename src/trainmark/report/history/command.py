"""`trainmark history`: study folders in; a verdict, a figure and its exit status out."""

from collections.abc import Sequence
from pathlib import Path

from trainmark.analysis.history import as_folder, trace
from trainmark.analysis.load import load_results
from trainmark.report.history.figure import history_figure
from trainmark.report.history.view import history_json, history_text
from trainmark.report.verdict_folder import write_folder
from trainmark.spec.paths import StudyFolder


def run_history(
    paths: Sequence[Path],
    into: Path,
    threshold_percent: float,
    as_json: bool,
    alike_hosts: bool = False,
) -> int:
    folders = [as_folder(str(path), load_results(StudyFolder(path))) for path in paths]
    history = trace(folders, threshold_percent, alike_hosts)
    content = history_json(history)
    files = {"history.json": content.encode(), "history.png": history_figure(history)}
    write_folder(into, "history", files)
    if as_json:
        print(content, end="")
    else:
        print(history_text(history), f"Figure: {into / 'history.png'}", sep="\n")
    return history.exit_status
