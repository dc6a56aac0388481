"""What the jobs of an invocation tell the user.

Each event is printed. Under `trainmark run` it is also appended to one file, which the display
follows.
"""

import fcntl
import os
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

# Jobs inherit both: the file, and the width of the terminal if the answer will go to one.
FILE_VARIABLE, WIDTH_VARIABLE = "TRAINMARK_EVENTS", "TRAINMARK_COLUMNS"


class _Event(msgspec.Struct, tag=True, frozen=True):
    def line(self) -> str:
        return ""


class Planned(_Event, frozen=True):
    runs: int  # in a new wave


class Working(_Event, frozen=True):
    activity: str  # for as long as no run is under way


class Started(_Event, frozen=True):
    run: str  # its folder
    title: str
    log: str
    resumes: bool = False

    def line(self) -> str:
        return f"{self.title}: {'resuming' if self.resumes else 'training'}. Log: {self.log}"


class Progressed(_Event, frozen=True):
    run: str
    seconds_left: int


class Paused(_Event, frozen=True):
    """Its worker has ended without a record, and another will go on."""

    run: str
    text: str

    def line(self) -> str:
        return self.text


class Ended(_Event, frozen=True):
    run: str
    title: str
    log: str
    status: str
    reason: str = ""

    def line(self) -> str:
        detail = "" if self.status == "ok" else f" {self.reason} Log: {self.log}"
        return f"{self.title}: {self.status}.{detail}"


class Notice(_Event, frozen=True):
    text: str

    def line(self) -> str:
        return self.text


class Failure(Notice, frozen=True):
    """Why a job cannot go on."""


class Stopping(Notice, frozen=True):
    """The invocation has had a signal."""


class Concluded(_Event, frozen=True):
    text: str  # a study's answer


Event = (
    Planned | Working | Started | Progressed | Paused | Ended | Notice | Failure | Stopping
    | Concluded
)  # fmt: skip


def are_followed() -> bool:
    return FILE_VARIABLE in os.environ


def emit(event: Event) -> None:
    """The terminal may be gone and the disk full, and neither is a reason to lose a run."""
    if line := event.line():
        with suppress(OSError):
            print(line, file=sys.stderr, flush=True)
    append(event)


def append(event: Event) -> None:
    """Safe in a signal handler."""
    if not are_followed():
        return
    # A name that is not Unicode must not stop a run either.
    with suppress(OSError, UnicodeError), Path(os.environ[FILE_VARIABLE]).open("ab") as stream:
        with suppress(OSError):  # without the lock, two nodes' appends can collide on NFS
            fcntl.lockf(stream, fcntl.LOCK_EX)
        stream.write(msgspec.json.encode(event) + b"\n")


class Reader:
    def __init__(self, path: Path) -> None:
        self._path, self._read = path, 0
        self._decoder = msgspec.json.Decoder(Event)

    def news(self) -> list[Event]:
        """Those that have been written whole since the last call."""
        with self._path.open("rb") as stream:
            stream.seek(self._read)
            lines, newline, _ = stream.read().rpartition(b"\n")
        self._read += len(lines + newline)
        events = []
        for line in lines.splitlines():
            with suppress(msgspec.DecodeError):  # cut short by a full disk
                events.append(self._decoder.decode(line))
        return events
