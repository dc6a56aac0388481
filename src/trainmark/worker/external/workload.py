"""A user's script as the measuring loop sees it."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from trainmark.job import Job
from trainmark.machine import family
from trainmark.machine.git import state_of
from trainmark.machine.gpus import Gpus
from trainmark.records.first_steps import FirstSteps
from trainmark.records.record import Cost, Evidence, Watched
from trainmark.records.split import Split
from trainmark.spec.cell import COUNTED
from trainmark.spec.errors import UserError, counted
from trainmark.spec.files import joint_digest, stamp_of
from trainmark.spec.world import World
from trainmark.watcher.channel import Report
from trainmark.worker.external.first_steps import NUDGES, STEPS, first_steps_of
from trainmark.worker.external.nodes import Nodes
from trainmark.worker.external.script import Script
from trainmark.worker.external.split import answers_of, split_of, steps_for
from trainmark.worker.observe.kineto import read_kineto
from trainmark.worker.observe.profile import Profile
from trainmark.worker.observe.sensors import FAMILY, family_memory_mb
from trainmark.worker.workload import Clock, Observer, OnWindow, State, Stateless, Workload

_MOST_IN_FLIGHT = 4  # reads that go on while a script is frozen
_WAITS_FOR_INPUT = 0.05  # of its time
_MOST_RECOMPILATIONS = 8  # that are left out. Any more are a part of how the script trains
_MOST_FILES = 400


def start(job: Job, threads: int) -> Workload:
    os.environ[FAMILY] = str(os.getpid())
    return ExternalWorkload(job, threads)


class ExternalWorkload(Stateless):
    needs_lead = False  # its loader gains nothing in a pause, and a lead could hide a regular stall
    fewest_steps = 5

    def __init__(self, job: Job, threads: int) -> None:
        self.job, self.spec, self._threads = job, job.spec, threads
        if (shape := job.spec.shape).kind == "gpu":
            self.accelerator = Gpus(shape.replicas or 1).model()
        self._nodes = Nodes(World.here(), job.launch.invocation or job.spec.key)
        self._reports: list[Report] = []
        self._steps = self._recompilations = self._noted = 0
        self._is_timing, self._trace, self._host_mb = False, "", 0.0
        self._samples: list[float] | None = None  # of each rank, in all timed steps
        self._stamps: dict[Path, str] = {}  # of the user's files, as they were first seen
        self._code_digest = ""  # of what it had imported by its first step
        self._first_steps: list[FirstSteps] = []
        self._unaudited = "It was not audited."
        self._began = time.time()
        self._script = self._start() if job.starts_early else None

    @property
    def script(self) -> Script:
        assert self._script
        return self._script

    def load(self) -> None:
        self._script = self._script or self._start()
        self._reports = reports = self._of_all_nodes(self.script.meet())
        if reports[0].size < self.spec.shape.nodes:
            raise UserError(
                "The script trained on each node by itself. Start it with torchrun, without "
                "--standalone, or give it {nodes}, {node_rank}, {master_addr} and {master_port}."
            )
        self.script.read_notes()
        self._note_files()
        self._code_digest = self._files_digest(sorted(p for p in self._stamps if p.suffix == ".py"))
        self.software = reports[0].software
        self.first_step_s = 0.0 if self.job.starts_early else reports[0].first_s or 0.0
        self.period = max(1, *(report.workers for report in reports))
        ahead = max(report.batches_ahead for report in reports)
        self.warmup_steps = 2 * ahead + 2  # to use up what was read during the slow first step
        if reports[0].source != "updates" and "tensorflow" in self.software:
            self.needs_lead, self.steps_ahead = True, min(ahead, _MOST_IN_FLIGHT)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """tf.data reads ahead in threads that the watcher cannot hold back."""
        frozen = family.descendants() if self.needs_lead else []
        family.send(frozen, signal.SIGSTOP)
        yield
        family.send(frozen, signal.SIGCONT)

    def largest_on_any_rank(self, values: list[float]) -> list[float]:
        return [max(each) for each in zip(*self._nodes.gathered(values), strict=True)]

    def snapshot(self) -> State:
        """The script starts afresh, so its earlier steps count only if its files are the same."""
        return [np.array([self._code_digest])]

    def can_resume(self, state: State) -> bool:
        return bool(state[0][0] == self.snapshot()[0][0])

    def restore(self, state: State) -> None:
        self._steps, self._samples, self._is_timing = 0, None, True

    def train(self, windows: list[np.ndarray], on_window: OnWindow, clock: Clock) -> None:
        self.waited_s = 0.0
        for window in windows:
            timed = self._take(len(window))
            loss = 0.0 if all(report.is_finite for report in self._reports) else np.nan
            goes_on = timed.steps and on_window(np.full((timed.steps, 2), loss), timed.seconds)
            if self.has_ended or not goes_on:
                return

    def _take(self, steps: int) -> Report:
        """Of the rank that was timed for the fewest steps, as the others waited for it."""
        while True:
            graphs = [report.graphs for report in self._reports]
            reports = self._of_all_nodes(self.script.order(steps, self._trace or None))
            self._host_mb = max(self._host_mb, family_memory_mb())
            self._note_files()
            timed = min(reports, key=lambda report: (report.steps, -report.seconds))
            if all(report.is_idle for report in reports):
                raise UserError(
                    "The script never updates its weights: its optimizer gets no gradients."
                )
            self.has_ended = any(report.ended for report in reports)
            if self.has_ended:
                self._check_the_end(reports, timed)
                if not timed.steps:
                    return timed
            self._reports = reports
            has_compiled = self._is_timing and graphs != [report.graphs for report in reports]
            self._recompilations += has_compiled
            is_left_out = has_compiled and self._recompilations <= _MOST_RECOMPILATIONS
            if self.has_ended or (timed.steps and not is_left_out):
                self._count(reports, timed.steps)
                return timed

    def _count(self, reports: list[Report], steps: int) -> None:
        def of_each(name: str) -> list[float] | None:
            values = [getattr(each, name) for each in reports]
            return (
                None
                if None in values
                else [v * steps / r.steps for v, r in zip(values, reports, strict=True)]
            )

        samples, tokens, waits = of_each("samples"), of_each("tokens"), of_each("waited_s")
        self.fed = samples and sum(samples), tokens and sum(tokens)  # type: ignore[assignment]
        self.sees_input = waits is not None
        self.waited_s += max(waits or [0.0])
        if max(waits or [0.0]) > _WAITS_FOR_INPUT * reports[0].seconds:
            self.fewest_steps = max(
                self.fewest_steps, 4 * self.period
            )  # its batches come in bursts
        self._steps += steps
        if samples:
            before = self._samples or [0.0] * len(samples)
            self._samples = [a + b for a, b in zip(before, samples, strict=False)]

    def _check_the_end(self, reports: list[Report], timed: Report) -> None:
        if place := next(filter(None, (report.gave_up for report in reports)), None):
            raise UserError(f"The script gave up in the middle of its training, at {place}.")
        if not all(report.is_finite for report in reports):
            raise UserError("The script ended with weights that are not finite.")
        if not (self._is_timing and self._steps + timed.steps):
            raise UserError(
                "The script ended before it was warmed up and timed. Let it train for longer."
            )

    def peak_memory_mb(self) -> float | None:
        return max(filter(None, (report.device_mb for report in self._reports)), default=None)

    def size(self) -> Cost:
        return Cost(host_memory_mb=self._host_mb or None)

    def evidence(self, observed: Observer) -> Evidence:
        reports, batch = self._reports, self.spec.cell.batch
        seen = [round(each / self._steps) for each in self._samples or ()]
        warnings = []
        if seen and batch != COUNTED and not 0.9 * batch <= sum(seen) <= batch:
            warnings.append(
                f"The script took {sum(seen)} samples a step, where the cell's batch is {batch}."
            )
        if self.has_ended:
            warnings.append(
                f"The script ended by itself, after {counted(self._steps, 'timed step')}."
            )
        self.warnings = warnings
        native = reports[0].source != "fit"
        return Evidence(
            replicas=len(reports), feed="own", replica_batches=seen or None, native=native
        )

    def profile(self, work: Callable[[], object]) -> Profile | None:
        """Only PyTorch's profiler can be started from outside a script's own code."""
        if self.has_ended or "torch" not in self.software:
            return None
        self._trace = f"{self.script.folder}/trace-"
        work()
        self._trace = ""
        files = sorted(self.script.folder.glob("trace-*"))
        if self.has_ended or not files:
            return None
        traces = list(map(read_kineto, files))
        devices = {
            device.replace("CPU:0", f"CPU:{rank}")
            for rank, trace in enumerate(traces)
            for device in trace.devices
        }
        # With a GPU in use and no kernel in the trace, the profiler saw nothing.
        is_blind = bool(self._reports[0].accelerator) and not traces[0].on_accelerator
        if self.spec.network.as_called and self._reports[0].source == "updates":
            self.accelerator = self._reports[0].accelerator
        return replace(traces[0], devices=[] if is_blind else sorted(devices))

    def split(self, step_s: float, traced: int) -> Split | None:
        if not self.spec.network.split or "torch" not in self.software:
            return None
        script = self.script
        if self.has_ended:  # a short script has no steps left, so it starts again
            script.stop()
            script = self._start()
        try:
            if self.has_ended:
                script.meet()
                script.order(self.warmup_steps)
            own = answers_of(script.folder, lambda: script.order(steps_for(step_s)), traced)
            every = [answer for node in self._nodes.gathered(own) for answer in node]
        finally:
            script.stop()
        return split_of(every, len(self._reports))

    def audit(self) -> None:
        """Twice more from the start. The second time shows what rounding alone does to it."""
        self.script.stop()
        if self._reports[0].source == "batches":
            self._unaudited = "No update of its weights can be seen, so it cannot be audited."
        elif self.job.is_audited and self.spec.repeat == 0 and not self.spec.probe:
            try:
                plain = self._first_steps_with(0.0)
                self._first_steps = [plain, self._first_steps_with(NUDGES[plain.precision])]
                self._unaudited = ""
            except (UserError, RuntimeError) as error:
                self._unaudited = f"It could not be audited. {str(error)[:300]}"

    def _first_steps_with(self, nudge: float) -> FirstSteps:
        print("--- audit", flush=True)
        script = self._start(seed=self.spec.seed, nudge=nudge)
        try:
            script.meet()
            reports = self._of_all_nodes(script.order(STEPS - 1))
        finally:
            script.stop()
        if any(report.ended or not report.first_steps for report in reports):
            raise UserError(f"It ended within {STEPS} steps.")
        return first_steps_of([report.first_steps or {} for report in reports])

    def watched(self) -> Watched | None:
        if not self._script:
            return None
        self.script.stop()
        self._note_files()
        written = {self.script.start.in_the_checkout(Path(p)) for p in self.script.notes["wrote"]}
        files = [
            path
            for path in self._stamps
            if path.suffix == ".py" or (path not in written and _is_older(path, self._began))
        ]
        here = Path.cwd()
        return Watched(
            step=self._reports[0].source if self._reports else "",
            commit=self.spec.network.commit or state_of(here),
            files=[str(p.relative_to(here) if p.is_relative_to(here) else p) for p in files],
            digest=self._files_digest(files),
            first_steps=self._first_steps,
            unaudited=self._unaudited,
        )

    def close(self) -> None:
        if self._script:
            self.script.stop()

    def _start(self, **settings: object) -> Script:
        own_ports = self.job.takes_turns
        return Script(
            self.job, self._threads, self._nodes.rendezvous(), own_ports=own_ports, **settings
        )

    def _of_all_nodes(self, own: list[Report]) -> list[Report]:
        every = self._nodes.gathered([vars(report) for report in own])
        return sorted((Report(**raw) for node in every for raw in node), key=lambda r: r.rank)

    def _note_files(self) -> None:
        """Those that the command names count too, since a shell or C code may read them."""
        start, notes = self.script.start, self.script.notes
        words = () if self._stamps else (word.rpartition("=")[2] for word in start.arguments[1:])
        named = [start.directory / word for word in (*words, start.arguments[0]) if len(word) < 256]
        named = [path for path in named if path.is_relative_to(start.tree or start.directory)]
        seen = map(start.in_the_checkout, [*named, *map(Path, notes["read"][self._noted :])])
        self._noted = len(notes["read"])
        for path in filter(None, seen):
            has_room = len(self._stamps) < _MOST_FILES or path.suffix == ".py"
            if has_room and path not in self._stamps and path.is_file():
                self._stamps[path] = stamp_of(path)

    def _files_digest(self, files: list[Path]) -> str:
        return joint_digest(self._stamps[path] for path in files)


def _is_older(path: Path, moment: float) -> bool:
    return path.is_file() and path.stat().st_mtime < moment
