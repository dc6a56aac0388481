"""Lists of hosts as SLURM writes them, such as `gpu[01-08,12],big1`.

scontrol would expand them, but a site's table is also judged where there is no SLURM.
"""

import math
import re
from itertools import product

MOST_HOSTS = 100_000
_EXAMPLE = "Write it as SLURM does, such as gpu[01-08,12],big1"
_ITEM = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")


def host_names(given: object) -> list[str]:
    """From such a list, or from several. Each name comes once, in the order given."""
    names: dict[str, None] = {}
    for text in given if isinstance(given, list) else [given]:
        if (
            not isinstance(text, str)
            or not text.strip(" ,")
            or _ITEM.sub("", text).strip(", \t\r\n")
        ):
            raise ValueError(f"{str(text)[:60]!r} is no list of nodes. {_EXAMPLE}, in quotes.")
        for item in _ITEM.findall(text):
            names |= dict.fromkeys(_expanded(item, MOST_HOSTS - len(names)))
    return list(names)


def _expanded(item: str, room: int) -> list[str]:
    pieces = re.split(r"\[(.*?)\]", item, flags=re.DOTALL)
    ranges = [[_range(part, item) for part in piece.split(",")] for piece in pieces[1::2]]
    if math.prod(sum(len(numbers) for numbers, _ in own) for own in ranges) > room:
        raise ValueError(f"it names over {MOST_HOSTS:,} nodes, the limit. Check its ranges.")
    choices = [[piece] for piece in pieces]
    choices[1::2] = [[f"{n:0{width}}" for numbers, width in own for n in numbers] for own in ranges]
    return ["".join(parts) for parts in product(*choices)]


def _range(part: str, item: str) -> tuple[range, int]:
    """Its numbers, and their width: that of the first, with its leading zeros."""
    match = _RANGE.fullmatch(part)
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise ValueError(f"{part[:30]!r} in {item[:60]!r} is no rising range. {_EXAMPLE}.")
    return range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])
