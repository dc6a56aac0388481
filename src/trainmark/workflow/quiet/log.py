"""The file that takes Snakemake's output, and the few of its lines that a user should see."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

_FOR_THE_USER = re.compile(
    r"^(trainmark: |Runtime: |Waiting for another |Making the image |SLURM's |SLURM will not )"
    r"|Waiting for SLURM|waiting for SLURM job|may still be queued|; requeueing\.$"
    r"|SLURM job \S+ ended"
)
_STOPS = {
    "Terminating processes on user request": (
        "Stopping. A run that is under way saves a checkpoint first; Ctrl-C again kills it."
    ),
    "Will exit after finishing": "Stopping once the jobs that are under way have ended.",
}
_RULE = re.compile(r"(?:local)?(?:rule|checkpoint) (\w+):$")
_ERROR = re.compile(r"^(Traceback|\w*(Error|Exception)\b)")
_MOST_ERROR_LINES = 20


@contextmanager
def output_into(path: Path) -> Iterator[TextIO]:
    """Send all output of this process and its children there, and yield the real stderr.

    It is a file and not a pipe, so that a run can still write after Snakemake has been killed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as log:
        _flush()
        saved = {number: os.dup(number) for number in (1, 2)}
        try:
            for number in saved:
                os.dup2(log.fileno(), number)
            encoding = sys.stderr.encoding
            yield os.fdopen(saved[2], "w", encoding=encoding, errors="replace", closefd=False)
        finally:
            _flush()
            for number, original in saved.items():
                os.dup2(original, number)
                os.close(original)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.rule: str | None = None  # of the job that started last
        self.stopping = False
        self.names_a_cause = False
        self._read = 0
        self._said: set[str] = set()

    def news(self) -> list[str]:
        """The lines for the user that have come since the last call, each of them once."""
        with self.path.open("rb") as stream:
            stream.seek(self._read)
            whole_lines, newline, _ = stream.read().rpartition(b"\n")
        self._read += len(whole_lines + newline)
        lines = filter(None, map(self._heed, whole_lines.decode(errors="replace").splitlines()))
        news = [line for line in dict.fromkeys(lines) if line not in self._said]
        self._said.update(news)
        return news

    def _heed(self, line: str) -> str | None:
        if started := _RULE.match(line):
            self.rule = started[1]
        for start, meaning in _STOPS.items():
            if line.startswith(start):
                self.stopping = True
                return meaning
        self.names_a_cause |= line.startswith("trainmark: ") and "trainmark: in " not in line
        return line.strip() if _FOR_THE_USER.search(line) else None

    def first_error(self) -> list[str]:
        """Or else its last lines. A traceback is cut from the top, as its cause comes last."""
        lines = list(filter(str.strip, self.path.read_text(errors="replace").splitlines()))
        start = next((n for n, line in enumerate(lines) if _ERROR.match(line)), None)
        if start is None:
            return lines[-_MOST_ERROR_LINES:]
        if not lines[start].startswith("Traceback"):
            return lines[start : start + _MOST_ERROR_LINES]
        unindented = (n for n in range(start + 1, len(lines)) if not lines[n].startswith(" "))
        return lines[start : next(unindented, len(lines)) + 1][-_MOST_ERROR_LINES:]
