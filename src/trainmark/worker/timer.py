"""Taking windows of steps, and keeping their times."""

import math
import signal
import time
from collections.abc import Callable

import numpy as np

from trainmark.job import Job
from trainmark.worker.observe.sensors import Sensors
from trainmark.worker.outcomes import Interrupted
from trainmark.worker.pacer import Pacer
from trainmark.worker.progress import Progress
from trainmark.worker.workload import Clock, OnWindow, Workload

DRAFT_EVERY_S = 10.0
# A window shorter than this, as that of a short epoch is, takes in the next.
SHORTEST_TIMED_S = 0.1
_SHORTEST_SLEEP_S = 1.0  # less may be a correction of the clock


class Timer:
    """It fills `progress.timing`, and knows nothing of epochs, losses or checkpoints."""

    def __init__(
        self,
        job: Job,
        workload: Workload,
        pacer: Pacer,
        progress: Progress,
        warm_step_s: float,
        clock: Clock = time.perf_counter,
        keep_draft: Callable[[], None] = lambda: None,
    ) -> None:
        self.job, self.workload, self.pacer, self.clock = job, workload, pacer, clock
        self.sensors = Sensors(job.spec.shape, progress.sensors, clock)
        # Of all steps so far. Those that are in no window count at the rate of the others.
        self.steps, self.seconds = progress.step, progress.training_s
        self._timing, self._warm_step_s = progress.timing, warm_step_s
        self._keep_draft, self._drafted_at = keep_draft, -math.inf
        self._suspensions = Suspensions()
        self._has_turn = True

    @property
    def step_s(self) -> float:
        """By the pace so far, as a short warm-up misjudges it."""
        return self.seconds / self.steps if self.steps else self._warm_step_s

    def take(self, batches: np.ndarray, on_steps: OnWindow) -> None:
        """Until the batches are used up, or `on_steps` says to stop."""
        windows, lead = self.pacer.cut(batches), list[np.ndarray]()
        coming = iter(windows)

        def on_window(scores: np.ndarray, seconds: float) -> bool:
            window = next(coming)
            if window.is_lead:
                lead.append(scores)
                self.sensors.energy.after(len(scores))
                return True
            step_s = self._note(len(scores), seconds) / len(scores)
            scores = np.concatenate([lead.pop(), scores]) if lead else scores
            self.steps += len(scores)
            self.seconds += len(scores) * step_s
            goes_on = on_steps(scores, len(scores) * step_s)
            self._show_life()
            if goes_on and window is not windows[-1]:
                self._wait()
            return goes_on

        self.workload.reset_peak_memory()  # compiling tries kernels in scratch space
        try:
            self._wait()
            self.sensors.energy.begin_stretch()
            self.workload.train([window.batches for window in windows], on_window, self.clock)
        except Exception as error:
            if self.pacer.must_stop:  # the signal has also reached a script, or a peer
                raise Interrupted from error
            raise

    def note_suspension(self) -> None:
        """Between windows, where it spoils no timing."""
        if self._suspensions.seconds_since_last() is not None and not self.pacer.must_stop:
            self._timing.suspended_at_steps.append(self.steps)

    def agreed(self, *wishes: bool) -> list[bool]:
        """Nodes' clocks and signals differ, and all must stop or save at the same step."""
        return [bool(value) for value in self.workload.largest_on_any_rank(list(wishes))]

    def _note(self, steps: int, seconds: float) -> float:
        """The window's seconds, or else the usual ones if it was disturbed and is left out."""
        timing, usual_s = self._timing, steps * self.step_s
        ago_s = self._suspensions.seconds_since_last()
        # SLURM sends SIGCONT before each SIGTERM.
        suspended = ago_s is not None and not (self.pacer.must_stop and seconds < usual_s + 1)
        suspended, inside = self.agreed(suspended, suspended and (ago_s or 0) <= seconds)
        if suspended:
            timing.suspended_at_steps.append(self.steps)
        if suspended or not self._has_turn:
            self.sensors.energy.begin_stretch()
        self.sensors.energy.after(steps)
        self.sensors.read(self.workload.peak_memory_mb())
        if inside or not self._has_turn:
            return usual_s
        counts = (timing.window_samples, timing.window_tokens) if self.workload.fed else ()
        if not timing.window_s or timing.window_s[-1] >= SHORTEST_TIMED_S:
            timing.window_steps.append(0)
            timing.window_s.append(0.0)
            for column in counts:
                column.append(0.0)
        for column, count in zip(counts, self.workload.fed or (), strict=True):
            column[-1] = None if count is None or column[-1] is None else column[-1] + count
        timing.window_steps[-1] += steps
        timing.window_s[-1] += seconds
        return seconds

    def _show_life(self) -> None:
        self.job.run.heartbeat.touch()
        if self.clock() - self._drafted_at >= DRAFT_EVERY_S:
            self._keep_draft()
            self._drafted_at = self.clock()

    def _wait(self) -> None:
        if not self.job.takes_turns:
            return
        spec, least_s = self.job.spec, self.job.least_timed_s
        length_s = spec.training.seconds
        done = self.seconds / length_s if length_s else self.steps / (spec.total_steps or 1)
        done = min(done, self.steps / self.workload.fewest_steps)
        with self.sensors.paused():
            share = min(done, self.seconds / least_s) if least_s else done
            self._has_turn = self.pacer.wait("train", share)


class Suspensions:
    """SIGCONT follows every SIGSTOP, and a machine's sleep stops one clock but not the other."""

    def __init__(self) -> None:
        self._continued_at: float | None = None
        self._asleep_s = _asleep_s()
        signal.signal(signal.SIGCONT, self._note)

    def _note(self, *_: object) -> None:
        self._continued_at = time.monotonic()

    def seconds_since_last(self) -> float | None:
        """None if there was none since this was last asked."""
        continued_at, self._continued_at = self._continued_at, None
        before, self._asleep_s = self._asleep_s, _asleep_s()
        if self._asleep_s - before > _SHORTEST_SLEEP_S:
            return 0.0
        return None if continued_at is None else time.monotonic() - continued_at


def _asleep_s() -> float:
    """From an arbitrary start."""
    return (
        time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_REALTIME)) - time.monotonic()
    )
