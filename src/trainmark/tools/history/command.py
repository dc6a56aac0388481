"""The options of `trainmark history`. It imports the rest only when it is called."""

from pathlib import Path
from typing import Annotated

import typer

from trainmark.machine.locks import host_lock
from trainmark.paths import StudyFolder
from trainmark.tools.conventions import AsJson, Threshold, plain_errors

commands = typer.Typer()


@commands.command()
def history(
    folders: Annotated[list[Path], typer.Argument(metavar="RESULTS/STUDY...")],
    threshold: Threshold = 3.0,
    as_json: AsJson = False,
    into: Annotated[Path, typer.Option(help="Where to write the figure.")] = Path(
        "trainmark-history"
    ),
    alike_hosts: Annotated[
        bool, typer.Option("--alike-hosts", help="Take hosts of one model for one machine.")
    ] = False,
) -> None:
    """Find when each cell's speed changed. Exit 0: no regression; 1: a regression; 3: too noisy."""
    with plain_errors(), host_lock(exclusive=False):
        from trainmark.analysis.load import load_results
        from trainmark.tools.history.series import as_folder, trace
        from trainmark.tools.history.view import show_history

        read = [as_folder(str(path), load_results(StudyFolder(path))) for path in folders]
        series = trace(read, threshold, alike_hosts)
        show_history(series, into, as_json)
        raise typer.Exit(series.exit_status)
