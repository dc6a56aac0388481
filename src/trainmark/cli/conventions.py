"""What all commands do alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from trainmark.spec.errors import UserError

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@contextmanager
def plain_errors() -> Iterator[None]:
    """Exit with 2, as the commands that give a verdict have their own meanings for 1 and 3."""
    try:
        yield
    except UserError as error:
        typer.echo(f"trainmark: {error}", err=True)
        raise typer.Exit(2) from None
