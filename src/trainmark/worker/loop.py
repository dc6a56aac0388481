"""The training loop: one for every workload and every length of run."""

import math
import signal
import time
from collections.abc import Callable
from datetime import timedelta
from itertools import takewhile
from pathlib import Path

import numpy as np

from trainmark.spec.job import Job
from trainmark.spec.paths import RunFolder
from trainmark.spec.run import NO_DATA, RunSpec
from trainmark.spec.world import World
from trainmark.worker import checkpoint
from trainmark.worker.observe.sensors import Sensors
from trainmark.worker.outcomes import Interrupted
from trainmark.worker.progress import Progress
from trainmark.worker.suspensions import Suspensions
from trainmark.worker.turns import await_turn
from trainmark.worker.windows import Turns, Windows, in_windows, lead_and_rest
from trainmark.worker.workload import Clock, OnWindow, Workload

STEPS_WITHOUT_DATA = 100_000  # stand for an epoch
CURVE_POINTS = 100
LOG_EVERY_S = DRAFT_EVERY_S = 10.0


def sample_order(spec: RunSpec, epoch: int) -> np.ndarray:
    """An epoch's batches, a row each. The order depends on the seed and the epoch alone."""
    if spec.data == NO_DATA:
        return np.zeros((STEPS_WITHOUT_DATA, 0), int)
    shuffled = np.random.RandomState([spec.run_seed, epoch]).permutation(spec.data.train_samples)
    return shuffled[: spec.steps_per_epoch * spec.cell.batch].reshape(-1, spec.cell.batch)


class TrainingLoop:
    def __init__(
        self,
        job: Job,
        workload: Workload,
        progress: Progress,
        step_s: float,
        world: World,
        clock: Clock = time.perf_counter,
    ) -> None:
        self.job, self.workload, self.progress = job, workload, progress
        self.world, self.clock = world, clock
        self.spec = spec = job.spec
        self.folder = RunFolder(Path(job.run_dir))
        self.sensors = Sensors(spec.shape, progress.sensors, clock)
        self.diverged = False
        self._last_step = spec.total_steps
        self._epoch_steps = STEPS_WITHOUT_DATA if spec.data == NO_DATA else spec.steps_per_epoch
        self._step_s = step_s
        self._windows = Windows.of(self._length_s(step_s), step_s)
        self._suspensions = Suspensions()
        self.terminated = self._interrupted = self._out_of_time = False
        self._saved_at = self._logged_at = clock()
        self._drafted_at = -math.inf
        self._evaluates = spec.data.test_samples > 0

    def run(self, keep_draft: Callable[[], None] = lambda: None) -> None:
        spec, progress, workload = self.spec, self.progress, self.workload
        self._keep_draft = keep_draft
        signal.signal(signal.SIGTERM, self._note_sigterm)
        self._out_of_time = self._agreed(self._time_is_up())[0]
        # A checkpoint may have been saved after an epoch's last step but before its evaluation.
        while progress.epoch_losses or not self._finished():
            rate = spec.training.optimizer.rate(spec.cell.batch, progress.epoch)
            workload.set_learning_rate(rate)
            if self.job.interleaved:  # by the pace so far, as a short warm-up misjudges it
                [step_s] = workload.largest_on_any_rank([self._usual_step_s()])
                length_s, kind = self._length_s(step_s), spec.shape.kind
                self._windows = Turns.of(length_s, step_s, kind, workload.steps_ahead)
            order = self._coming_epochs(rate)[len(progress.epoch_losses) :]
            if self._last_step:
                order = order[: self._last_step - progress.step]
            if len(order) and not self._finished():
                self._train(self._windows.cut(order))
            if self._interrupted:
                raise Interrupted
            test = self._evaluate() if self._evaluates and not self.diverged else None
            while progress.epoch_losses:
                progress.end_epoch(rate or None, test, workload.has_metric, self._epoch_steps)
            if self._suspensions.seconds_since_last() is not None and not self.terminated:
                progress.timing.suspended_at_steps.append(progress.step)
            if spec.data != NO_DATA:
                self._log_epoch()
        # The last step's update is seen by no training loss.
        self.diverged |= self._evaluates and progress.history.val_loss[-1] is None

    def _train(self, windows: list[np.ndarray]) -> None:
        self.workload.reset_peak_memory()  # compiling tries kernels in scratch space
        on_window: OnWindow = self._after_window
        if self.job.interleaved:
            windows, on_window = self._in_turns(windows)
        try:
            self._await_turn()
            self.sensors.energy.begin_stretch()
            self.workload.train(windows, on_window, self.clock)
        except Exception as error:
            if self.terminated:  # the signal has also reached a script, or a peer
                raise Interrupted from error
            raise
        self.progress.waited_s += self.workload.waited_s

    def _in_turns(self, turns: list[np.ndarray]) -> tuple[list[np.ndarray], OnWindow]:
        """Each turn as two windows. The first trains too, and is charged at the second's rate."""
        parts = [lead_and_rest(turn) for turn in turns]
        is_lead = iter([n < len(windows) for windows in parts for n in range(1, len(windows) + 1)])
        leads, turns_left = [], len(turns)

        def on_window(scores: np.ndarray, seconds: float) -> bool:
            nonlocal turns_left
            if next(is_lead):
                leads.append(scores)
                self.sensors.energy.after(len(scores))
                return True
            goes_on = self._after_window(scores, seconds, leads.pop() if leads else None)
            if goes_on and (turns_left := turns_left - 1):
                self._await_turn()
            return goes_on

        return [window for windows in parts for window in windows], on_window

    def _await_turn(self) -> None:
        if self.job.takes_turns:
            progress, seconds = self.progress, self.spec.training.seconds
            done = (
                progress.training_s / seconds if seconds else progress.step / (self._last_step or 1)
            )
            if self.job.least_timed_s:
                done = min(done, progress.training_s / self.job.least_timed_s)
            with self.sensors.paused():
                await_turn(
                    self.job, self.world, self.workload, "train", done, lambda: self.terminated
                )

    def _coming_epochs(self, rate: float) -> np.ndarray:
        """Short epochs share a window, unless an evaluation or a new rate comes between them."""
        spec, first = self.spec, self.progress.epoch
        count = 1 if self._evaluates else self._windows.epochs_at_once(self._epoch_steps)
        begun = math.ceil(len(self.progress.epoch_losses) / self._epoch_steps)  # by a checkpoint
        epochs = range(first, first + max(count, begun))
        alike = takewhile(
            lambda e: spec.training.optimizer.rate(spec.cell.batch, e) == rate, epochs
        )
        return np.concatenate([sample_order(spec, epoch) for epoch in alike])

    def _usual_step_s(self) -> float:
        progress = self.progress
        return progress.training_s / progress.step if progress.step else self._step_s

    def _length_s(self, step_s: float) -> float:
        return self.spec.training.seconds or (self._last_step or 0) * step_s

    def _finished(self) -> bool:
        is_over = self.diverged or self._out_of_time or self.workload.has_ended
        return is_over or self.progress.step == self._last_step

    def _time_is_up(self) -> bool:
        return self.progress.training_s >= (self.spec.training.seconds or math.inf)

    def _after_window(
        self, scores: np.ndarray, seconds: float, lead: np.ndarray | None = None
    ) -> bool:
        progress = self.progress
        losses, metrics = scores.T.tolist()
        usual_s = len(losses) * self._usual_step_s()
        ago_s = self._suspensions.seconds_since_last()
        # SLURM sends SIGCONT before each SIGTERM.
        suspended = ago_s is not None and not (self.terminated and seconds < usual_s + 1)
        suspended, inside = self._agreed(suspended, suspended and (ago_s or 0) <= seconds)
        if suspended:
            progress.timing.suspended_at_steps.append(progress.step)
            self.sensors.energy.begin_stretch()
        self.sensors.energy.after(len(losses))
        seconds, led = usual_s if inside else seconds, []
        if lead is not None:
            led, led_metrics = lead.T.tolist()
            progress.add_window(led, led_metrics, seconds * len(led) / len(losses), timed=False)
        progress.add_window(losses, metrics, seconds, timed=not inside)
        losses = led + losses
        self.diverged = not np.isfinite(losses).all()
        self.sensors.read(self.workload.peak_memory_mb())
        self.folder.heartbeat.touch()
        self._out_of_time, terminated, checkpoint_due = self._agreed(
            self._time_is_up(),
            self.terminated,
            self.clock() - self._saved_at >= self.job.checkpoint_s,
        )
        if steps := self.spec.training.steps:
            progress.extend_curve(losses, math.ceil(steps / CURVE_POINTS), self._finished())
        if self.clock() - self._drafted_at >= DRAFT_EVERY_S:
            self._keep_draft()
            self._drafted_at = self.clock()
        if self._finished():
            return False
        if terminated or checkpoint_due:
            self._save_checkpoint()
        if self.clock() - self._logged_at >= LOG_EVERY_S:
            loss = "" if self.spec.data == NO_DATA else f": loss {losses[-1]:.4g}"
            self._log(f"step {progress.step}{loss}")
        self._interrupted = terminated
        return not terminated

    def _save_checkpoint(self) -> None:
        state = self.workload.snapshot()  # every rank: reading may take a collective
        if self.world.rank == 0:
            checkpoint.save(self.folder, self.progress, state)
        self._saved_at = self.clock()
        self.sensors.energy.begin_stretch()

    def _agreed(self, *wishes: bool) -> list[bool]:
        """Nodes' clocks and signals differ, and all must stop or save at the same step."""
        return [bool(value) for value in self.workload.largest_on_any_rank(list(wishes))]

    def _note_sigterm(self, *_: object) -> None:
        self.terminated = True

    def _evaluate(self) -> tuple[float, float]:
        samples, batch = self.spec.data.test_samples, self.spec.cell.batch
        order = np.concatenate([np.arange(samples), np.full(-samples % batch, -1)])
        totals = np.zeros(2)
        windows = in_windows(order.reshape(-1, batch), 4 * self._windows.steps)
        for number, of_batch in enumerate(self.workload.evaluate(windows)):
            totals += of_batch  # in order, whatever the windows were
            if number % self._windows.steps == 0:
                self.folder.heartbeat.touch()
        return float(totals[0] / samples), float(totals[1] / samples)

    def _log_epoch(self) -> None:
        history = self.progress.history
        scores = {name: getattr(history, name)[-1] for name in ("loss", "val_loss", "val_accuracy")}
        shown = ", ".join(f"{name} {v:.4g}" for name, v in scores.items() if v is not None)
        self._log(f"epoch {len(history.steps)}: {shown}")

    def _log(self, what: str) -> None:
        step_s = self._usual_step_s()
        left_s = self._length_s(step_s) - self.progress.training_s
        left = timedelta(seconds=round(max(0.0, left_s)))
        print(f"{what}; {1000 * step_s:.4g} ms a step, about {left} left", flush=True)
        self._logged_at = self.clock()
