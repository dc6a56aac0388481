"""Finding the histories of a cell that another one begins with, or that begin with it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from trainmark.records.record import History, Record

Epoch = tuple[float | None, ...]
Extent = tuple[int, float, bool]


@dataclass
class _Node:
    """Stands for the epochs on the way to it."""

    next: dict[Epoch, "_Node"] = field(default_factory=dict)
    longest: Extent = (0, 0, False)  # of the histories that pass through it
    ends: list[Record] = field(default_factory=list)


class Copies:
    """A tree of epochs, so that a look-up takes as long as one history, however many it holds."""

    def __init__(self) -> None:
        self._root = _Node()
        self._by_file: dict[str, Record] = {}
        self._taken: set[str] = set()

    def add(self, record: Record) -> None:
        history, extent = record.history, _extent(record.history)
        for epochs in _forms(history):
            node = self._root
            for epoch in epochs:
                node = node.next.get(epoch) or node.next.setdefault(epoch, _Node())
                node.longest = max(node.longest, extent)
        [self._root, *self._along(_settled(history))][-1].ends.append(record)
        self._by_file[_source(record)] = record

    def holds(self, record: Record) -> bool:
        """Whether it has this history, or a longer copy."""
        epochs = _settled(record.history)
        nodes = list(self._along(epochs))
        return len(nodes) == len(epochs) and nodes[-1].longest >= _extent(record.history)

    def take_lesser(self, record: Record) -> list[Record]:
        """Remove the shorter copies, and a reading of the same file that left columns out."""
        found = []
        for epochs in _forms(record.history):
            for node in self._along(epochs):
                found += node.ends
                node.ends = []
        same = self._by_file.get(_source(record))
        if same and _lacks_columns(same.history, record.history):
            found.append(same)
        lesser = {other.id: other for other in found if other.id not in self._taken}
        self._taken |= lesser.keys()
        return sorted(lesser.values(), key=lambda other: other.spec.repeat)

    def _along(self, epochs: list[Epoch]) -> Iterator[_Node]:
        node = self._root
        for epoch in epochs:
            if epoch not in node.next:
                return
            yield (node := node.next[epoch])


def _source(record: Record) -> str:
    return record.origin.digest if record.origin else record.id


def _epochs(history: History) -> list[Epoch]:
    return list(zip(*(c for name, c in vars(history).items() if name != "steps"), strict=True))


def _forms(history: History) -> list[list[Epoch]]:
    """Also without its times, as a checkpoint's log has none until the run ends."""
    untimed = replace(history, epoch_s=[None] * len(history.steps))
    return [_epochs(history), *([_epochs(untimed)] if any(history.epoch_s) else [])]


def _settled(history: History) -> list[Epoch]:
    """The epochs that a longer copy would repeat: not one that was still under way."""
    epochs = _epochs(history)
    under_way = any(history.steps[-1:]) and not any(history.epoch_s) and any(history.loss[:-1])
    return epochs[:-1] if under_way else epochs


def _extent(history: History) -> Extent:
    return len(history.steps), (history.steps or [0])[-1] or math.inf, any(history.epoch_s)


def _lacks_columns(history: History, fuller: History) -> bool:
    columns = zip(vars(history).values(), vars(fuller).values(), strict=True)
    return history != fuller and all(own == other or set(own) == {None} for own, other in columns)
