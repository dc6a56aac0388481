"""Getting samples to the device: all at once if they fit, or else a few batches ahead."""

import math
import mmap
import time
from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from trainmark.job import Job

DATA_SHARE_OF_MEMORY = 0.25
PIECE_BYTES = 32 * 2**20
MOST_STEPS_A_PIECE = 32
PIECES_AHEAD = 2
ALIGNMENT = 64


@dataclass(frozen=True)
class Split:
    x: np.ndarray
    y: np.ndarray
    more: tuple[np.ndarray, ...] = ()  # the other arrays of inputs

    @classmethod
    def open(cls, folder: Path, name: str, samples: int, inputs: int = 1) -> "Split":
        parts = ["x", "y", *(f"x{number}" for number in range(1, inputs))]
        x, y, *more = (np.load(folder / f"{p}_{name}.npy", mmap_mode="r")[:samples] for p in parts)
        return cls(x, y, tuple(more))

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.x, self.y, *self.more

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def take(self, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        """One stretch of the file at a time, as touching a sample can map megabytes around it."""
        x = np.empty((len(indices), *self.x.shape[1:]), self.x.dtype)
        stretches = indices // self._rows_a_piece
        for stretch in np.unique(stretches):
            inside = stretches == stretch
            x[inside] = self.x[indices[inside]]
            self.release()
        return x, *(np.asarray(array[indices]) for array in self.arrays[1:])

    @property
    def _rows_a_piece(self) -> int:
        return max(1, PIECE_BYTES * len(self.x) // self.x.nbytes)

    def in_memory(self) -> list[np.ndarray]:
        """Copies that are aligned as the frameworks want, so that none need copy them again."""
        copies = []
        for array in self.arrays:
            room = np.empty(array.nbytes + ALIGNMENT, np.uint8)
            aligned = room[-room.ctypes.data % ALIGNMENT :][: array.nbytes]
            copies.append(copy := aligned.view(array.dtype).reshape(array.shape))
            rows = max(1, PIECE_BYTES * len(array) // array.nbytes)
            for start in range(0, len(array), rows):
                copy[start : start + rows] = array[start : start + rows]
                self.release()
        return copies

    def release(self) -> None:
        """Unmap the pages read so far. They stay in the file cache, but not in this process."""
        for array in self.arrays:
            if (mapping := getattr(array, "_mmap", None)) is not None:
                mapping.madvise(mmap.MADV_DONTNEED)

    def read_into_cache(self) -> None:
        rows = self._rows_a_piece
        for start in range(0, len(self.x), rows):
            self.x[start : start + rows].reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].sum()
            self.release()


@dataclass(frozen=True)
class Piece:
    data: Any  # as Engine.put gave it
    indices: np.ndarray  # into `data`, a row a step; negative for padding


class Holder(Protocol):
    """The part of an engine that holds data."""

    data_place: str
    compiles_for_data_shape: bool

    def put(self, x: np.ndarray, y: np.ndarray, /) -> Any:
        """It also gets the other inputs of a split that has more."""

    def adopt(self, x: np.ndarray, y: np.ndarray, /) -> Any: ...


class Feed:
    def __init__(self, engine: Holder, split: Split, batch: int, room_bytes: float) -> None:
        self.split = split
        self.waited_s = 0.0
        self._engine = engine
        batch_bytes = batch * split.nbytes // len(split.x)
        self._piece_steps = max(1, min(MOST_STEPS_A_PIECE, PIECE_BYTES // batch_bytes))
        self.resident = None
        if split.nbytes <= room_bytes:
            self.resident = engine.adopt(*split.in_memory())
        else:
            split.read_into_cache()

    @property
    def kind(self) -> str:
        return "streamed" if self.resident is None else self._engine.data_place

    @property
    def steps_ahead(self) -> int:
        return PIECES_AHEAD * self._piece_steps if self.resident is None else 0

    def resident_sizes(self, steps: int, batch: int) -> set[int]:
        """In bytes, as stored and with rows padded to words.

        An array no larger than the indices of so many steps could be mistaken for them.
        """
        arrays = self.split.arrays if self.resident is not None else ()
        sizes = {len(a) * (a[0].nbytes + pad) for a in arrays for pad in (0, -a[0].nbytes % 4)}
        return {size for size in sizes if size > 8 * steps * batch}

    def pieces(self, windows: list[np.ndarray]) -> Generator[Piece, None, None]:
        """The windows' steps in order. No piece reaches across the end of a window."""
        if self.resident is not None:
            yield from (Piece(self.resident, window) for window in windows)
            return
        size = self._piece_steps
        parts = (window[at : at + size] for window in windows for at in range(0, len(window), size))
        with ThreadPoolExecutor(1) as reader:
            ahead = deque(reader.submit(self._load, part) for part in islice(parts, PIECES_AHEAD))
            while ahead:
                asked = time.perf_counter()
                piece = ahead.popleft().result()
                self.waited_s += time.perf_counter() - asked
                if (part := next(parts, None)) is not None:
                    ahead.append(reader.submit(self._load, part))
                yield piece

    def _load(self, part: np.ndarray) -> Piece:
        wanted = part.ravel()
        if self._engine.compiles_for_data_shape:
            wanted = np.resize(wanted, self._piece_steps * part.shape[1])
        positions = np.arange(part.size).reshape(part.shape)
        return Piece(self._engine.put(*self.split.take(wanted)), np.where(part < 0, -1, positions))


def feeds_for(
    job: Job, holder: Holder, splits: list[Split], batch: int, memory_bytes: float
) -> list[Feed]:
    """Each split is held on the device if the ones before it leave room."""
    cap_mb = job.spec.shape.memory_mb or math.inf
    room, feeds = DATA_SHARE_OF_MEMORY * min(memory_bytes, cap_mb * 2**20), []
    for chosen_mb in (job.spec.training.device_data_mb, job.device_data_mb):
        room = room if chosen_mb is None else chosen_mb * 2**20
    for split in splits:
        feeds.append(feed := Feed(holder, split, batch, room))
        room -= 0 if feed.resident is None else split.nbytes
    return feeds
