"""From the command line to the things to compare."""

import math
import re
from collections import Counter
from itertools import product

from trainmark.spec.errors import UserError
from trainmark.tools.scripts.study import Variant

MOST_VARIANTS = 64


def variants_of(
    commands: list[str], lists: list[str], commits: str | None, pythons: list[str]
) -> list[Variant]:
    """Every combination. The first of each is the baseline."""
    if (
        len(commands) > 1
        and all(len(each.split()) == 1 for each in commands[:2])
        and commands[1].endswith(".py")
        and not commands[0].endswith(".py")
    ):
        raise UserError(
            f'put each command in quotes, as in: trainmark bench "{" ".join(commands)}"'
        )
    values = dict(map(_listed, lists))
    for name in values:
        if not any(f"{{{name}}}" in command for command in commands):
            raise UserError(
                f"-L {name}: no command has {{{name}}} in it. Add that where it belongs."
            )
    trees = _split(commits, "--commits") if commits is not None else [""]
    sizes = (len(commands), len(trees), len(pythons) or 1, *map(len, values.values()))
    if math.prod(sizes) > MOST_VARIANTS:
        raise UserError(
            f"that makes {math.prod(sizes)} commands, over the limit of {MOST_VARIANTS}."
        )
    variants = []
    for command in commands:
        used = {name: listed for name, listed in values.items() if f"{{{name}}}" in command}
        for *chosen, tree, python in product(*used.values(), trees, pythons or [""]):
            filled = _filled(command, dict(zip(used, chosen, strict=True)))
            notes = ["working tree" if tree == "." else tree, python]
            name = f"{filled} ({', '.join(filter(None, notes))})" if any(notes) else filled
            variants.append(Variant(name, filled, tree, python))
    seen: Counter[str] = Counter()
    return [_numbered(variant, seen) for variant in variants]


def _listed(pair: str) -> tuple[str, list[str]]:
    name, equals, values = pair.partition("=")
    if not equals or not re.fullmatch(r"[A-Za-z_][\w.-]*", name):
        raise UserError(f"-L takes a name and its values, such as -L workers 0,2,4, not '{pair}'.")
    return name, [value.strip().replace("\\,", ",") for value in re.split(r"(?<!\\),", values)]


def _split(text: str, option: str) -> list[str]:
    if not all(parts := [part.strip() for part in text.split(",")]):
        raise UserError(f"{option} takes names between commas, such as main,HEAD, not '{text}'.")
    return parts


def _filled(command: str, values: dict[str, str]) -> str:
    """As text, so that a value may be a whole option, or nothing."""
    return re.sub(r"\{([\w.-]+)\}", lambda found: values.get(found[1], found[0]), command).strip()


def _numbered(variant: Variant, seen: Counter[str]) -> Variant:
    seen[variant.name] += 1
    count = seen[variant.name]
    return variant._replace(name=f"{variant.name} #{count}") if count > 1 else variant
