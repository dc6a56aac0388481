"""`trainmark reproduce`."""

from pathlib import Path
from typing import Annotated

import typer

from trainmark.paths import StudyFolder
from trainmark.tools.conventions import plain_errors

Pairs = list[str] | None
commands = typer.Typer()


@commands.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def reproduce(
    context: typer.Context,
    study: Annotated[Path, typer.Argument(metavar="RESULTS/STUDY")],
    into: Annotated[Path, typer.Option(metavar="DIR", help="A new folder to run it in.")],
    yes: Annotated[bool, typer.Option("--yes", help="Run its code without asking.")] = False,
    data: Annotated[
        Pairs, typer.Option(metavar="NAME=PATH", help="Where a private dataset is.")
    ] = None,
    device: Annotated[
        Pairs, typer.Option(metavar="NAME=PROFILE", help="Run a device's cells on your profile.")
    ] = None,
    source: Annotated[
        Pairs, typer.Option(metavar="NETWORK=FILE", help="The source that an old folder lacks.")
    ] = None,
) -> None:
    """Run someone's results again here. Exit 0: they hold; 1: they do not; 3: it cannot tell.

    Other arguments go to `trainmark run`.
    """
    from trainmark.tools.reproduce import reproduction

    request = reproduction.Request(
        StudyFolder(study), into, data or [], device or [], source or [], context.args
    )
    with plain_errors():
        raise typer.Exit(reproduction.reproduce(request, lambda: yes or _confirmed()))


def _confirmed() -> bool:
    try:
        return typer.confirm("Code from this folder can do all that you can. Run it?")
    except typer.Abort:  # whose exit status of 1 would read as a verdict
        return False
