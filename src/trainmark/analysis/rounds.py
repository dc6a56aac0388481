"""Choosing rounds so that the cells which are compared run in the same ones."""

from collections.abc import Collection, Mapping

Wanted = list[tuple[str, int]]  # keys and repeats


def paired_runs(taken: Mapping[str, Collection[int]], count: int, first: int = 0) -> Wanted:
    """The runs for `count` more rounds that hold all these cells, given the repeats each has.

    A last round that was cut off is finished. A cell that is new is not paired with old runs,
    as the machine has drifted since.
    """
    last = max((n for own in taken.values() for n in own), default=first)
    in_step = last == first or all(last - 1 in own for own in taken.values())
    start = last + (not in_step or all(last in own for own in taken.values()))
    rounds = range(start, start + count)
    return [(key, n) for n in rounds for key, own in taken.items() if n not in own]
