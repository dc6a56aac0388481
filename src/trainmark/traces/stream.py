"""A trace's JSON, one event at a time, since the whole may not fit in memory."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from trainmark.spec.errors import UserError

EVENTS = "traceEvents"
_CHUNK, _LARGEST_VALUE = 1 << 22, 1 << 26
_SPACE = re.compile(r"\s*")
# The profiler writes the names of ops as they are, so they may hold control characters.
_DECODER = json.JSONDecoder(strict=False)
FOREIGN = "is not a trace of PyTorch's profiler. Write one with `export_chrome_trace`."
_CUT = "is cut off or damaged. Copy it again, or let the profiler finish writing it."


def parts_of(path: Path) -> Iterator[tuple[str, Any]]:
    """Each key of the top object with its value, and `EVENTS` with each of its events."""
    has_events = False
    try:
        with path.open("rb") as raw:
            is_packed = raw.read(2) == b"\x1f\x8b"
        with (gzip.open if is_packed else open)(
            path, "rt", encoding="utf-8-sig", errors="replace"
        ) as file:
            text = _Text(file)
            if text.peek() == "[":  # as it was before PyTorch 1.9
                parts: Iterator[tuple[str, Any]] = ((EVENTS, each) for each in text.items())
            else:
                parts = text.members()
            for key, value in parts:
                has_events = has_events or key == EVENTS
                yield key, value
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} {_CUT}") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} {_CUT if has_events or text.is_a_trace else FOREIGN}") from error
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error


class _Text:
    def __init__(self, file: IO[Any]) -> None:
        self._file, self._text, self._at = file, "", 0
        self.is_a_trace = False

    def members(self) -> Iterator[tuple[str, Any]]:
        self._take("{")
        while self.peek() != "}":
            key = self._value()
            self.is_a_trace |= key in (EVENTS, "schemaVersion")
            self._take(":")
            if key == EVENTS:
                yield from ((key, each) for each in self.items())
            else:
                yield key, self._value()
            self._at = (self.peek() == ",") + self._at

    def items(self) -> Iterator[Any]:
        self._take("[")
        while self.peek() != "]":
            yield self._value()
            self._at = (self.peek() == ",") + self._at
        self._take("]")

    def peek(self) -> str:
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text):
                return self._text[self._at]
            if not self._read():
                raise ValueError("it ends early")

    def _take(self, sign: str) -> None:
        if self.peek() != sign:
            raise ValueError(f"{sign} is missing")
        self._at += 1

    def _value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except ValueError:
                if len(self._text) - self._at > _LARGEST_VALUE or not self._read():
                    raise
                continue
            if end < len(self._text) or not self._read():  # a number may go on in the next chunk
                self._at = end
                return value

    def _read(self) -> bool:
        if more := self._file.read(_CHUNK):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
