"""How long a command is measured for, and where its results go."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperCommand


class Repeatable(TyperCommand):
    """It keeps its words as typed, so that an answer can offer them again with more rounds."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta.setdefault("typed", [self.name, *args])
        return super().parse_args(ctx, args)


def _above_zero(value: float | None) -> float | None:
    if value is not None and not 0 < value < float("inf"):
        raise typer.BadParameter("give a number above 0.")
    return value


Into = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The results folder. Its finished runs are not repeated."),
]
Repeats = Annotated[
    int | None, typer.Option(min=1, help="So many rounds, in place of as many as are needed.")
]
Budget = Annotated[
    float | None,
    typer.Option(
        callback=_above_zero,
        help="Start no round that would end later. By default 5, or 8 for `why`.",
    ),
]
Seconds = Annotated[float, typer.Option(callback=_above_zero, help="For which each run is timed.")]
StallSeconds = Annotated[
    float | None,
    typer.Option(callback=_above_zero, help="Wait so long for a step, even if the script is idle."),
]
AsMarkdown = Annotated[bool, typer.Option("--markdown", help="Print a pull request's comment.")]


class Effort(NamedTuple):
    repeats: int | None
    budget_minutes: float | None
    seconds: float
    stall_seconds: float | None
