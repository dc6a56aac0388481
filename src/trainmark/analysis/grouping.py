"""Sorting values into groups."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


def grouped(pairs: Iterable[tuple[Key, Item]]) -> dict[Key, list[Item]]:
    """Each key's items, in order. A key that did not occur has none."""
    groups = defaultdict(list)
    for key, item in pairs:
        groups[key].append(item)
    return groups


def distinct(facts: Iterable[Mapping[Key, str | None]]) -> dict[Key, list[str]]:
    """The values that each name had, sorted."""
    pairs = dict.fromkeys(pair for each in facts for pair in each.items())
    seen = grouped((name, value) for name, value in pairs if value is not None)
    return {name: sorted(values) for name, values in seen.items()}
