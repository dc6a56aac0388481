"""A user's script as a child of the worker, and as the measuring loop sees it."""

import json
import os
import select
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainmark.job import Job
from trainmark.machine.gpus import Gpus
from trainmark.records.record import Cost, Evidence
from trainmark.spec.commands import filled_in
from trainmark.spec.errors import UserError, counted
from trainmark.spec.run import RunSpec
from trainmark.spec.world import STOPWATCH
from trainmark.worker.observe.kineto import read_kineto
from trainmark.worker.observe.profile import Profile
from trainmark.worker.observe.sensors import FAMILY, family_memory_mb
from trainmark.worker.outcomes import tells_of_no_memory
from trainmark.worker.workload import Clock, Observer, OnWindow, State, Stateless, Workload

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


def start(job: Job, threads: int) -> Workload:
    os.environ[FAMILY] = str(os.getpid())
    return ExternalWorkload(job, Script(job.spec, threads))


class ExternalWorkload(Stateless):
    def __init__(self, job: Job, script: Script) -> None:
        self.spec, self.script, self.warnings = job.spec, script, list[str]()
        self._reports = script.meet()
        self.software = self._reports[0].software
        if (shape := job.spec.shape).kind == "gpu":
            self.accelerator = self._reports[0].accelerator or Gpus(shape.replicas or 1).model()
        self._steps, self._is_timing = 0, False
        self._trace: str | None = None
        self._host_mb = 0.0

    def load(self) -> None:
        """The script has done that by the time it asks for a batch."""

    def restore(self, state: State) -> None:
        self._steps, self._is_timing = 0, True

    def train(self, windows: list[np.ndarray], on_window: OnWindow, clock: Clock) -> None:
        self.waited_s = 0.0
        for window in windows:
            self._reports = reports = self.script.order(len(window), self._trace)
            self._host_mb = max(self._host_mb, family_memory_mb())
            slowest = max(reports, key=lambda report: report.seconds)
            self._steps += slowest.steps
            self.waited_s += max(report.waited_s for report in reports)
            self.has_ended = any(report.ended for report in reports)
            if self.has_ended and not (self._is_timing and self._steps):
                raise UserError(
                    f"The script ended after {counted(self._steps, 'step')}, before it was warmed "
                    "up and timed. Let it train for longer."
                )
            goes_on = slowest.steps and on_window(np.zeros((slowest.steps, 2)), slowest.seconds)
            if self.has_ended or not goes_on:
                return

    def peak_memory_mb(self) -> float | None:
        return max(filter(None, (report.device_mb for report in self._reports)), default=None)

    def size(self) -> Cost:
        return Cost(host_memory_mb=self._host_mb or None)

    def evidence(self, observed: Observer) -> Evidence:
        reports, batch = self._reports, self.spec.cell.batch
        rows = [_rows(report, batch // len(reports)) for report in reports]
        seen = [count for count in rows if count] if all(rows) else None
        warnings = []
        if seen and sum(seen) != batch:
            warnings.append(
                f"The script took {sum(seen)} samples a step, and samples_per_s counts the cell's "
                f"batch of {batch}. Pass {{batch}} to it, or {{replica_batch}} to each process."
            )
        if self.has_ended:
            warnings.append(f"The script ended by itself, after {self._steps} timed steps.")
        self.warnings = warnings
        native = "keras" not in reports[0].software
        return Evidence(replicas=len(reports), feed="own", replica_batches=seen, native=native)

    def profile(self, work: Callable[[], object]) -> Profile | None:
        """Only PyTorch's profiler can be started from outside a script's own code."""
        if self.has_ended or "torch" not in self.software:
            return None
        self._trace = f"{self.script.scratch.name}/trace-"
        work()
        self._trace = None
        if self.has_ended:
            return None
        traces = [
            read_kineto(Path(self.script.scratch.name, f"trace-{n}"))
            for n in range(len(self._reports))
        ]
        devices = {
            device.replace("CPU:0", f"CPU:{rank}")
            for rank, trace in enumerate(traces)
            for device in trace.devices
        }
        # With a GPU in use and no kernel in the trace, the profiler saw nothing.
        is_blind = bool(self._reports[0].accelerator) and not traces[0].on_accelerator
        return replace(traces[0], devices=[] if is_blind else sorted(devices))

    def close(self) -> None:
        self.script.stop()


def _rows(report: Report, expected: int) -> int | None:
    sizes = report.leading_sizes
    return None if not sizes else expected if expected in sizes else sizes[0]
