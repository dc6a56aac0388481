"""The options of `trainmark compare`. It imports the rest only when it is called."""

from pathlib import Path
from typing import Annotated

import typer

from trainmark.machine.locks import host_lock
from trainmark.paths import StudyFolder
from trainmark.tools.conventions import AsJson, plain_errors

commands = typer.Typer()


@commands.command()
def compare(
    old: Path,
    new: Path,
    threshold: Annotated[float, typer.Option(help="The slowdown that counts, in percent.")] = 5.0,
    as_json: AsJson = False,
) -> None:
    """Compare two study folders. Exit 0: no regression; 1: a regression; 3: too noisy to tell."""
    with plain_errors(), host_lock(exclusive=False):
        from trainmark.analysis.load import load_results
        from trainmark.tools.compare import comparison, view

        before, after = (load_results(StudyFolder(folder)) for folder in (old, new))
        found = comparison.compare(before, after, threshold)
        if as_json:
            view.print_json(found)
        else:
            view.print_text(found, new, after.manifest)
        raise typer.Exit(found.exit_status)
