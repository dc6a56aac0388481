"""Calling an engine: a quick question, or a long step of a build."""

import os
import re
import shlex
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from trainmark.machine import programs

# Sites set these for every container, and a build fails if its base lacks one of the folders.
_SITE_MOUNTS = re.compile(r"(APPTAINER|SINGULARITY)_(BIND|BINDPATH|MOUNT)")


class StepFailed(Exception):
    """The message is the line of the engine's output that best tells why."""


@dataclass(frozen=True)
class Answer:
    ok: bool
    text: str

    @property
    def problem(self) -> str | None:
        return None if self.ok else cause(self.text)


def ask(
    argv: Sequence[str],
    *,
    seconds: float = 60,
    settings: Mapping[str, str] = {},
    enough: Callable[[], bool] = lambda: False,
) -> Answer:
    """The output if it succeeds, or else its errors. It is cut short, as a success, by `enough`."""
    reply = programs.ask(argv, seconds=seconds, environment=_with(settings), enough=enough)
    return Answer(reply.ok, reply.output if reply.ok else reply.errors)


def step(
    argv: Sequence[str], log: Path, *, cwd: Path | None = None, settings: Mapping[str, str] = {}
) -> None:
    with log.open("ab+", buffering=0) as stream:
        stream.write(f"$ {shlex.join(argv)}\n".encode())
        start = stream.tell()
        options = {"env": _with(settings), "cwd": cwd, "stdout": stream, "stderr": stream}
        with programs.started(argv, **options) as process:
            try:
                status = process.wait()
            finally:
                _fail_from_within(process)
        if status:
            raise StepFailed(cause(programs.contents(stream, start)))


def _fail_from_within(process: subprocess.Popen[bytes]) -> None:
    """Kill what an engine runs, so that it gives up by itself.

    Podman tidies up after a step that fails. If it is signalled instead, the step runs on and
    its containers stay.
    """
    deadline = time.monotonic() + programs.GRACE_S
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                if not child.children() and child.name() not in ("podman", "runc", "crun"):
                    child.kill()
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)


def cause(output: str) -> str:
    """pip's own error if there is one: the engine's last line only says that a step failed."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    own = [line for line in lines if re.match(r"(#\d+ [\d.]+ )?ERROR: \S", line)]
    errors = [line for line in lines if re.match(r"(?i)error|fatal|cannot", line)]
    line = (own[:1] or errors[-1:] or lines[-1:] or ["it gave no reason"])[0]
    line = re.sub(r"(?i)^(#\d+ [\d.]+ )?(error|fatal):\s*", "", line).rstrip(".")
    return line if len(line) <= 240 else f"{line[:120]} ... {line[-115:]}"


def _with(settings: Mapping[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not _SITE_MOUNTS.fullmatch(name)}
    return kept | dict(settings)
