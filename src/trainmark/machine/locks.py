"""File locks, which the kernel releases however their holder ends."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainmark.events import Notice, emit
from trainmark.spec.errors import UserError


def host_lock_path() -> Path:
    if chosen := os.environ.get("TRAINMARK_LOCK"):
        return Path(chosen)
    # Not TMPDIR, which differs between users. An allocation shares its CPUs with no other one.
    job = os.environ.get("SLURM_JOB_ID")
    return Path(f"/tmp/trainmark-{job}.lock" if job else "/tmp/trainmark.lock")


@contextmanager
def host_lock(*, exclusive: bool) -> Iterator[None]:
    """A timed run holds it alone; other heavy jobs share it."""
    mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
    path = host_lock_path()
    descriptor = _open_for_everyone(path)
    try:
        if not try_lock(descriptor, mode):
            emit(Notice(f"Waiting for another trainmark job on this host ({path})."))
            fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        # Some cluster file systems are mounted without locks, which must not stop a study.
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    return True


def _open_for_everyone(path: Path) -> int:
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        try:
            descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL)
        except FileExistsError:
            # Linux refuses O_CREAT on another user's file in /tmp.
            return os.open(path, flags)
    except OSError as error:
        raise UserError(
            f"The lock {path} cannot be opened: {error.strerror}. "
            "Set TRAINMARK_LOCK to a file that all users of this host can read."
        ) from error
    os.fchmod(descriptor, 0o644)
    return descriptor
