"""Getting `--config` pairs past Snakemake, which refuses a dot in a key."""

import json
from collections.abc import Sequence
from itertools import takewhile

AS_TYPED = "as_typed"


def for_snakemake(arguments: Sequence[str]) -> list[str]:
    """The pairs become one list of words. In a nested mapping, 2 and null would turn into text."""
    words = list(arguments)
    for at, word in enumerate(words):
        if word.startswith("--config="):
            words[at : at + 1] = word.split("=", 1)
        if words[at] in ("--config", "-C"):
            pairs = list(takewhile(lambda pair: not pair.startswith("-"), words[at + 1 :]))
            if any("." in pair.partition("=")[0] for pair in pairs):
                listed = json.dumps(pairs, ensure_ascii=False)
                words[at + 1 : at + 1 + len(pairs)] = [f"{AS_TYPED}={listed}"]
    return words
