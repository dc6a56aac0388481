"""The options of `trainmark bench`. It imports the rest only when it is called."""

from typing import Annotated, Any

import typer

from trainmark.tools.conventions import AsJson, Threshold, plain_errors
from trainmark.tools.scripts.options import (
    AsMarkdown,
    Budget,
    Effort,
    Into,
    Repeatable,
    Repeats,
    Seconds,
    StallSeconds,
)

commands = typer.Typer()
_LISTS = ("-L", "--parameter-list")


class _WithPairs(Repeatable):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer has no option that takes two words and may be repeated."""
        words = list(args)
        ctx.meta["typed"] = [self.name, *args]
        for place, word in enumerate(words):
            if word in _LISTS and place + 2 < len(words) and "=" not in words[place + 1]:
                words[place + 1 : place + 3] = [f"{words[place + 1]}={words[place + 2]}"]
        return super().parse_args(ctx, words)


@commands.command(cls=_WithPairs)
def bench(
    context: typer.Context,
    command: Annotated[
        list[str], typer.Argument(help="Each in quotes. The first is the baseline.")
    ],
    parameter_list: Annotated[
        list[str] | None,
        typer.Option(*_LISTS, metavar="NAME A,B", help="Run it with each value for {NAME}."),
    ] = None,
    commits: Annotated[
        str | None, typer.Option(metavar="A,B", help="Run it at each. `.` is the working tree.")
    ] = None,
    python: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Run it with each interpreter.")
    ] = None,
    threshold: Threshold = 5.0,
    audit: Annotated[bool, typer.Option(help="Check that all compute the same.")] = True,
    into: Into = None,
    repeats: Repeats = None,
    budget_minutes: Budget = None,
    seconds: Seconds = 3.0,
    stall_seconds: StallSeconds = None,
    as_json: AsJson = False,
    markdown: AsMarkdown = False,
) -> None:
    """Time training commands against each other, unedited, and check that they compute the same.

    Exit 0: no regression; 1: one is slower, fails or computes something else; 3: cannot tell.
    """
    with plain_errors():
        from trainmark.tools.bench import outcome, view
        from trainmark.tools.bench.variants import variants_of
        from trainmark.tools.scripts.study import measure, new_folder

        variants = variants_of(command, parameter_list or [], commits, python or [])
        effort = Effort(repeats, budget_minutes, seconds, stall_seconds)
        folder = new_folder(into, "bench")
        summary = measure(variants, folder, effort, audit=audit, threshold=threshold / 100)
        found = outcome.outcome_of(summary, variants, threshold)
        show = view.as_json if as_json else view.as_markdown if markdown else view.as_text
        typer.echo(show(found, folder, context.meta["typed"]))
        raise typer.Exit(found.exit_status)
