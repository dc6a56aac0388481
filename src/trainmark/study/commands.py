"""A user's own training script: its command line, and the files that it names."""

import shlex
from collections.abc import Collection
from itertools import pairwise
from pathlib import Path

from trainmark.spec.cell import AXES
from trainmark.spec.commands import COUNTS, placeholders
from trainmark.spec.errors import UserError, suggestion
from trainmark.spec.secrets import revealed
from trainmark.study.source_files import with_imports

_SHELL = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"}


def arguments_of(command: str) -> tuple[str, ...]:
    try:
        arguments = tuple(shlex.split(command))
    except ValueError as error:
        raise UserError(f"command: {str(error).lower()}.") from error
    if not arguments:
        raise UserError("command: it is empty.")
    if operator := next((word for word in arguments if word in _SHELL), None):
        raise UserError(f"command: no shell runs it, so '{operator}' cannot work. Use a script.")
    if "=" in arguments[0]:
        raise UserError(f"command: no shell runs it. Start it with `env {arguments[0]}`.")
    return arguments


def scripts_in(arguments: tuple[str, ...]) -> list[Path]:
    """With what they import. Other files may be ones that it writes, so `files` names those."""
    arguments = tuple(map(revealed, arguments))
    modules = [word for flag, word in pairwise(arguments) if flag == "-m"]
    stems = [Path(*module.split(".")).absolute() for module in modules if module.strip(".")]
    found = [path for stem in stems for path in (stem.with_suffix(".py"), stem / "__main__.py")]
    found += [Path(w).expanduser().absolute() for w in arguments if w.endswith((".py", ".sh"))]
    first = next((word for word in arguments if word.endswith(".py")), None)
    if first and not placeholders([first]) and not Path(first).expanduser().is_file():
        raise UserError(f"command: there is no file {first}. Paths start at the working folder.")
    files = (with_imports(p) if p.suffix == ".py" else [p] for p in found if p.is_file())
    return list(dict.fromkeys(file for each in files for file in each))


def check_placeholders(
    arguments: tuple[str, ...], args: Collection[str], varied: Collection[str]
) -> None:
    """An axis that the script is never told of would give cells that differ only in name."""
    used, known = placeholders(map(revealed, arguments)), [*args, *AXES, *COUNTS]
    for name in sorted(used - set(known)):
        raise UserError(f"command: {{{name}}} has no value. {suggestion(name, known)}")
    if "replica_batch" in used:
        used.add("batch")
    for name in sorted({*args, *varied} - used):
        raise UserError(f"command: it never gets '{name}'. Add {{{name}}} to it, or remove that.")
