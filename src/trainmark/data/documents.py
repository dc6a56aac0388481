"""Tokenized samples on disk, and the padded or packed rows that they make."""

import os
from array import array
from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from trainmark.data.store import Array

IGNORED = -100  # the label that PyTorch's and transformers' losses skip
_TOKEN = np.dtype(np.int32)


class Documents:
    """Sequences of any length in one file. Memory holds only where each ends."""

    def __init__(self, path: Path) -> None:
        self.path, self._ends = path, array("q", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    @property
    def lengths(self) -> Array:
        return np.diff(self._ends)

    def extend(self, sequences: Sequence[Sequence[int]]) -> None:
        with self.path.open("ab") as stream:
            for sequence in sequences:
                stream.write(np.array(sequence, _TOKEN).tobytes())
                self._ends.append(self._ends[-1] + len(sequence))

    def read(self, descriptor: int, number: int) -> Array:
        start, end = (_TOKEN.itemsize * self._ends[number + side] for side in (0, 1))
        return np.frombuffer(os.pread(descriptor, end - start, start), _TOKEN)


@dataclass(frozen=True)
class Layout:
    """Row r holds the documents `order[starts[r] : starts[r + 1]]`."""

    order: Array
    starts: Array

    @classmethod
    def one_to_a_row(cls, count: int) -> "Layout":
        return cls(np.arange(count), np.arange(count + 1))

    @classmethod
    def packed(cls, lengths: Array, width: int) -> "Layout":
        """By best fit, from the longest down, as TRL does. No document is split."""
        row_of, rows = np.empty(len(lengths), np.int64), 0
        rooms: list[int] = []  # sorted, each once
        rows_with: dict[int, list[int]] = {}
        for number in np.argsort(-lengths, kind="stable"):
            length = int(lengths[number])
            if (place := bisect_left(rooms, length)) == len(rooms):
                row, room, rows = rows, width, rows + 1
            else:
                row = rows_with[room := rooms[place]].pop()
                if not rows_with[room]:
                    del rooms[place], rows_with[room]
            row_of[number] = row
            if room - length not in rows_with:
                insort(rooms, room - length)
            rows_with.setdefault(room - length, []).append(row)
        return cls(np.argsort(row_of, kind="stable"), np.r_[0, np.bincount(row_of).cumsum()])


@dataclass(frozen=True)
class Rows:
    """It stands for an array of whole numbers, whose rows are made as they are asked for."""

    documents: Documents
    layout: Layout
    width: int
    filling: int | Array  # what follows the last document
    view: Callable[[Array], Any] = lambda tokens: tokens  # what a row shows of a document

    ndim: ClassVar = 2
    dtype: ClassVar = _TOKEN

    def __len__(self) -> int:
        return len(self.layout.starts) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    def __getitem__(self, wanted: slice | Array) -> Array:
        numbers = range(len(self))[wanted] if isinstance(wanted, slice) else wanted.tolist()
        rows, starts = np.empty((len(numbers), self.width), _TOKEN), self.layout.starts
        filling = np.broadcast_to(self.filling, self.width)
        with self.documents.path.open("rb") as stream:
            for row, number in zip(rows, numbers, strict=True):
                end = 0
                for document in self.layout.order[starts[number] : starts[number + 1]].tolist():
                    tokens = self.documents.read(stream.fileno(), document)
                    start, end = end, end + len(tokens)
                    row[start:end] = self.view(tokens)
                row[end:] = filling[: self.width - end]
        return rows
