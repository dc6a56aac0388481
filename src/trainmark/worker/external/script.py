"""A user's script as a child of the worker, and the line to the stopwatch in each of its ranks."""

import json
import os
import select
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainmark.spec.commands import filled_in
from trainmark.spec.errors import UserError
from trainmark.spec.job import STOPWATCH
from trainmark.spec.run import RunSpec
from trainmark.worker.outcomes import tells_of_no_memory

_LOOK_EVERY_S = 0.5
_TIME_TO_EXIT_S = 20.0


@dataclass(frozen=True)
class Report:
    rank: int
    size: int
    ended: bool
    error: str  # that ended it
    steps: int
    seconds: float
    waited_s: float
    leading_sizes: list[int] | None
    accelerator: str | None
    device_mb: float | None
    software: dict[str, str]


class Script:
    def __init__(self, spec: RunSpec, threads: int) -> None:
        self.scratch = tempfile.TemporaryDirectory()  # a socket's path must be short
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address := f"{self.scratch.name}/stopwatch")
        self._listener.listen()
        self._ranks: list[socket.socket] = []
        # So that `python` and `torchrun` are those of the environment that runs the worker.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        own = {
            "PATH": path,
            STOPWATCH: address,
            "OMP_NUM_THREADS": str(max(1, threads // (spec.shape.replicas or 1))),
        }
        arguments = filled_in(spec)
        try:
            self.process = subprocess.Popen(arguments, env=os.environ | own | spec.cell.environment)
        except OSError as error:
            raise UserError(f"'{arguments[0]}' cannot be started: {error.strerror}.") from error

    def meet(self) -> list[Report]:
        """Wait until every rank has asked for its first batch."""
        reports: list[Report] = []
        while not reports or len(reports) < reports[0].size:
            if not self._is_readable(self._listener):
                if self.process.returncode:
                    raise self._crashed()
                raise UserError(
                    "The script ended and never took a batch from `timed`. Wrap its training "
                    "loader: `for batch in timed(loader)`."
                )
            self._ranks.append(self._listener.accept()[0])
            reports.append(self._report_of(self._ranks[-1]))
        self._ranks = [
            self._ranks[n] for n in sorted(range(len(reports)), key=lambda n: reports[n].rank)
        ]
        return reports

    def order(self, steps: int, trace: str | None = None) -> list[Report]:
        """By rank. Each writes its own trace, under the given name and its number."""
        for number, rank in enumerate(self._ranks):
            with suppress(OSError):  # its end shows below
                order = {"steps": steps, "trace": trace and f"{trace}{number}"}
                rank.sendall(f"{json.dumps(order)}\n".encode())
        reports = [self._report_of(rank) for rank in self._ranks]
        if any(report.ended for report in reports) and self._exit_status():
            errors = " ".join(report.error for report in reports)
            raise RuntimeError(errors) if tells_of_no_memory(errors) else self._crashed()
        return reports

    def _report_of(self, rank: socket.socket) -> Report:
        line = b""
        while not line.endswith(b"\n"):
            with suppress(OSError):
                if self._is_readable(rank) and (more := rank.recv(1 << 16)):
                    line += more
                    continue
            raise self._crashed()
        return Report(**json.loads(line))

    def _is_readable(self, source: Any) -> bool:
        """A loader's processes may keep the line open after the script has died."""
        while not select.select([source], [], [], _LOOK_EVERY_S)[0]:
            if self.process.poll() is not None:
                return bool(select.select([source], [], [], 0)[0])
        return True

    def _exit_status(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_TIME_TO_EXIT_S)
        return self.process.returncode

    def _crashed(self) -> UserError:
        status = self._exit_status()
        if status is None:
            return UserError("One of the script's processes died while it was timed.")
        if status < 0:
            return UserError(f"The script was killed by signal {-status}.")
        return UserError(f"The script exited with status {status}.")

    def stop(self) -> None:
        """A closed line makes the stopwatch exit. The launcher kills whatever is still left."""
        for line in (*self._ranks, self._listener):
            line.close()
        if self._exit_status() is None:
            self.process.terminate()
            self._exit_status()
        self.scratch.cleanup()
