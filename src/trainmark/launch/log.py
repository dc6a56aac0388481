"""A task's output on its way into a log, which must hold no secret at any moment."""

import fcntl
import os
import tempfile
from contextlib import suppress
from typing import IO, Any

from trainmark.spec.credentials import PRIVATE_KEY
from trainmark.spec.secrets import known_secrets

_AT_ONCE = 2**18  # bytes, so that a task which prints without end can still be stopped
_LONGEST_LINE = 2**20


class FilteredLog:
    """The task writes to a file with no name. A pipe could fill, and hold up a timed step."""

    def __init__(self, log: IO[Any]) -> None:
        self.unfiltered = tempfile.TemporaryFile()  # noqa: SIM115
        fcntl.fcntl(self.unfiltered, fcntl.F_SETFL, os.O_APPEND)
        self._log, self._secrets = log, known_secrets()
        self._read, self._held = 0, b""

    def catch_up(self) -> bool:
        """Whether there was anything new. What may be the start of a secret is held back."""
        source = self.unfiltered.fileno()
        if os.fstat(source).st_size < self._read:  # it opened /dev/stdout anew
            self._read = 0
        if not (new := os.pread(source, _AT_ONCE, self._read)):
            return False
        self._read += len(new)
        self._held += new
        self._pass_on(_safe_length(self._held))
        return True

    def close(self) -> None:
        # A process that has left the task's group may go on writing.
        end = os.fstat(self.unfiltered.fileno()).st_size
        while self._read != end and self.catch_up() and self._read < end:
            pass
        self._pass_on(len(self._held))
        self.unfiltered.close()

    def _pass_on(self, length: int) -> None:
        ready, self._held = self._held[:length], self._held[length:]
        text = self._secrets.filtered(ready.decode(errors="surrogateescape"))
        # A full disk costs the log, not the run.
        with suppress(OSError), open(self._log.fileno(), "ab", closefd=False) as log:
            log.write(text.encode(errors="surrogateescape"))


def _safe_length(output: bytes) -> int:
    """Whole lines, but not those of a private key that has yet to end."""
    lines = max(output.rfind(b"\n"), output.rfind(b"\r")) + 1
    for key in PRIVATE_KEY.finditer(output[:lines].decode("latin-1")):
        if not key["whole"] and not output[key.end() : lines].strip():
            lines = key.start()
    if len(output) - lines < _LONGEST_LINE:
        return lines
    return output.rfind(b" ", lines + _LONGEST_LINE // 2) + 1 or len(output)
