"""A user's own loop, as the measuring loop sees it. It has no data, losses or checkpoints here."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from trainmark.machine.gpu_sensors import Gpus
from trainmark.records.record import Cost, Evidence
from trainmark.spec.errors import UserError, counted
from trainmark.spec.job import Job
from trainmark.worker.external.script import Report, Script
from trainmark.worker.observe.kineto import read_kineto
from trainmark.worker.observe.profile import Profile
from trainmark.worker.observe.sensors import FAMILY, family_memory_mb
from trainmark.worker.workload import Clock, Observer, OnWindow, State, Stateless, Workload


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
