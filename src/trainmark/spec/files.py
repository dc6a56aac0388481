"""Files that are whole or absent, even if the process is killed or the disk fills."""

import hashlib
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_MOST_DIGESTED_BYTES = 8 * 2**20


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Open a hidden file that takes the name `path` only once all of it is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex[:12]}.partial")
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    with atomic_file(path) as stream:
        stream.write(text.encode())


def read_at_most(path: Path, most_bytes: int) -> bytes | None:
    """None if there is more. A pipe or a device has no size to ask for beforehand."""
    with path.open("rb") as stream:
        content = stream.read(most_bytes + 1)
    return content if len(content) <= most_bytes else None


def stamp_of(path: Path) -> str:
    """It changes with the file. A hidden one may hold a password, which a digest could reveal."""
    try:
        about = path.stat()
        if about.st_size <= _MOST_DIGESTED_BYTES and not path.name.startswith("."):
            return file_digest(path)
    except OSError:
        return "missing"
    return f"{about.st_size} {about.st_mtime_ns}"


def joint_digest(stamps: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(stamps).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
