"""The options of `trainmark import`. It imports the rest only when it is called."""

from pathlib import Path
from typing import Annotated

import typer

from trainmark.machine.locks import host_lock
from trainmark.paths import StudyFolder
from trainmark.tools.conventions import plain_errors

commands = typer.Typer()


@commands.command("import")
def import_histories(
    files: Annotated[list[Path], typer.Argument(help="Logs, or folders of TensorBoard events.")],
    into: Annotated[Path, typer.Option(metavar="RESULTS/STUDY", help="The study to add to.")],
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="What a file lacks.")
    ] = None,
    target_accuracy: Annotated[float | None, typer.Option(help="A fraction.")] = None,
    encoding: Annotated[
        str | None, typer.Option(help="If it is not UTF-8, such as cp1252.")
    ] = None,
) -> None:
    """Turn existing training histories into records, and rebuild the folder's tables."""
    with plain_errors(), host_lock(exclusive=False):
        from trainmark.tools.imports.store import import_files

        import_files(files, StudyFolder(into), settings or [], target_accuracy, encoding)
