"""The options of `trainmark why`. It imports the rest only when it is called."""

import os
from pathlib import Path
from typing import Annotated

import typer

from trainmark.spec.errors import UserError
from trainmark.tools.conventions import AsJson, plain_errors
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


@commands.command(cls=Repeatable)
def why(
    context: typer.Context,
    command_or_trace: Annotated[
        list[str],
        typer.Argument(help="A command in quotes, or PyTorch's traces: files, or a folder."),
    ],
    fixes: Annotated[bool, typer.Option(help="Try the fixes that the cause suggests.")] = True,
    into: Into = None,
    repeats: Repeats = None,
    budget_minutes: Budget = None,
    seconds: Seconds = 3.0,
    stall_seconds: StallSeconds = None,
    as_json: AsJson = False,
    markdown: AsMarkdown = False,
) -> None:
    """Say why training is slow, try fixes with no edit, and report those that are proved."""
    words = command_or_trace
    with plain_errors():
        if all(map(_names_a_trace, words)):
            from trainmark.tools.why import traces

            found = traces.read_traces([Path(word).expanduser() for word in words])
            text = traces.as_json(found) if as_json else traces.as_text(found, markdown)
            if into:
                traces.write(found, into.expanduser())
        else:
            from trainmark.tools.why import view
            from trainmark.tools.why.inquiry import inquire
            from trainmark.tools.why.page import write_page
            from trainmark.tools.why.resuming import finish, folder_for

            command = _one_command(words)
            folder = folder_for(command, into)
            effort = Effort(repeats, budget_minutes, seconds, stall_seconds)
            answer = inquire(command, folder, effort, fixes, view.tell_progress)
            write_page(answer, folder)
            finish(folder, command, view.content(answer))
            show = view.as_json if as_json else view.as_markdown if markdown else view.as_text
            text = show(answer, folder, context.meta["typed"])
        typer.echo(text)


def _names_a_trace(word: str) -> bool:
    path = os.path.expanduser(word)  # noqa: PTH111 (pathlib raises for a word that is too long)
    is_named = word.endswith((".json", ".gz"))
    if os.path.isfile(path):  # noqa: PTH113
        return is_named or not (word.endswith((".py", ".sh")) or os.access(path, os.X_OK))
    return os.path.isdir(path) or (is_named and len(word.split()) == 1)  # noqa: PTH112


def _one_command(words: list[str]) -> str:
    if len(words) > 1:
        raise UserError(f'put the command in quotes, as in: trainmark why "{" ".join(words)}"')
    if words[0].endswith(".py") and len(words[0].split()) == 1 and not os.access(words[0], os.X_OK):
        raise UserError(f'give the whole command, as in: trainmark why "python {words[0]}"')
    return words[0]
