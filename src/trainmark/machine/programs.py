"""The one way to ask another program a question."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import IO, Any

GRACE_S = 10

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Reply:
    ok: bool
    output: str = ""
    errors: str = ""  # or why it gave no answer


def ask(
    argv: Sequence[str],
    *,
    seconds: float = 60,
    environment: Mapping[str, str] | None = None,
    enough: Callable[[], bool] = lambda: False,
) -> Reply:
    """It is cut short, as a success, by `enough`."""
    deadline = time.monotonic() + seconds
    # Not pipes, which a daemon that the program leaves behind would hold open.
    with TemporaryFile() as output, TemporaryFile() as errors:
        try:
            with started(argv, env=environment, stdout=output, stderr=errors) as process:
                while process.poll() is None and not enough() and time.monotonic() < deadline:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(0.02)
                if (status := process.poll()) is None:
                    signal_group(process.pid, signal.SIGKILL)
        except OSError as error:
            return Reply(False, errors=f"cannot start {argv[0]}: {error.strerror}")
        if status is None and not enough():
            return Reply(False, errors=f"no answer within {seconds:g} s")
        return Reply(status == 0 or enough(), contents(output), contents(errors))


@contextmanager
def started(argv: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """A process that ends with the block, together with all that it started."""
    process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, process_group=0, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            signal_group(process.pid, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_S)
            signal_group(process.pid, signal.SIGKILL)
            process.wait()


def die_with_parent(number: int) -> None:
    """Have Linux send this signal once the parent has ended."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


def signal_group(pid: int, number: int) -> None:
    # macOS answers PermissionError for a group whose last process is a zombie.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def contents(stream: IO[bytes], start: int = 0) -> str:
    stream.seek(start)
    return stream.read().decode(errors="replace").strip()
