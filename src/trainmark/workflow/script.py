"""What the workflow's scripts share: a mistake or a full disk is one line, not a traceback."""

import errno
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from trainmark.events import Failure, emit
from trainmark.spec.errors import UserError

_FIXES = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some of your quota",
    errno.EFBIG: "Raise the limit on the size of files",
    errno.EROFS: "Make it writable or choose another folder",
    errno.EACCES: "Correct its permissions or choose another folder",
    errno.EPERM: "Correct its permissions or choose another folder",
    errno.ENOTDIR: "Choose another folder",
}


@contextmanager
def plain_failure() -> Iterator[None]:
    """SystemExit is also the one exception that Snakemake shows without a traceback."""
    try:
        yield
    except UserError as error:
        raise SystemExit(f"trainmark: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except OSError as error:
        if error.errno not in _FIXES:
            raise
        raise SystemExit(
            f"trainmark: cannot write {error.filename or 'a file'}: {error.strerror}. "
            f"{_FIXES[error.errno]}, then run the same command again; finished runs are kept."
        ) from None


@contextmanager
def as_a_job() -> Iterator[None]:
    """Its message is an event, as a job's own output may go where nobody looks."""
    try:
        with plain_failure():
            yield
    except SystemExit as ending:
        if not isinstance(ending.code, str):
            raise
        emit(Failure(ending.code))
        raise SystemExit(1) from None
