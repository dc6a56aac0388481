"""A command line's config, read as `trainmark plan` reads it and got past Snakemake intact.

Snakemake refuses a dot in a key, turns nested numbers into text, keeps only the last --config, and
reads only plain UTF-8.
"""

import json
from collections.abc import Sequence
from itertools import takewhile

AS_TYPED = "as_typed"
FILES_AS_TYPED = "files_as_typed"
PAIR_OPTIONS = ("--config", "-C")
FILE_OPTIONS = ("--configfile", "--configfiles")


def split_config(arguments: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """The config files, the KEY=VALUE pairs, and all other words."""
    files: list[str] = []
    pairs: list[str] = []
    others: list[str] = []
    words = list(arguments)
    while words and words[0] != "--":
        option, equals, first = words[0].partition("=")
        if option not in (*PAIR_OPTIONS, *FILE_OPTIONS):
            others.append(words.pop(0))
            continue
        values = list(takewhile(lambda word: not word.startswith("-"), words[1:]))
        del words[: 1 + len(values)]
        (files if option in FILE_OPTIONS else pairs).extend([first, *values] if equals else values)
    return files, pairs, [*others, *words]


def for_snakemake(arguments: Sequence[str]) -> list[str]:
    """Each list becomes one value. Plain pairs and files go as they are too, for users' rules."""
    files, pairs, others = split_config(arguments)
    plain_files = list(filter(_snakemake_reads, files))
    words = ["--configfile", *plain_files] if plain_files else []
    listed = {AS_TYPED: pairs, FILES_AS_TYPED: [] if files == plain_files else files}
    if packed := [f"{key}={json.dumps(v, ensure_ascii=False)}" for key, v in listed.items() if v]:
        plain = [pair for pair in pairs if "=" in pair and pair.partition("=")[0].isidentifier()]
        words += ["--config", *plain, *packed]
    end = others.index("--") if "--" in others else len(others)
    return [*others[:end], *words, *others[end:]]


def _snakemake_reads(file: str) -> bool:
    from snakemake.common.configfile import load_configfile

    try:
        load_configfile(file)
    except Exception:  # of its own, of YAML's and of its templating's
        return False
    return True
