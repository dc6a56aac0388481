"""The training itself: epochs, their evaluation, and checkpoints."""

import math
from contextlib import suppress
from datetime import timedelta
from itertools import takewhile

import numpy as np

from trainmark.spec.run import NO_DATA, RunSpec
from trainmark.spec.world import World
from trainmark.worker.outcomes import Interrupted
from trainmark.worker.pacer import in_windows
from trainmark.worker.progress import Progress, save_checkpoint
from trainmark.worker.timer import Timer

STEPS_WITHOUT_DATA = 100_000  # stand for an epoch
CURVE_POINTS = 100
LOG_EVERY_S = 10.0


def sample_order(spec: RunSpec, epoch: int) -> np.ndarray:
    """An epoch's batches, a row each. The order depends on the seed and the epoch alone."""
    if spec.data == NO_DATA:
        return np.zeros((STEPS_WITHOUT_DATA, 0), int)
    shuffled = np.random.RandomState([spec.run_seed, epoch]).permutation(spec.data.train_samples)
    return shuffled[: spec.steps_per_epoch * spec.cell.batch].reshape(-1, spec.cell.batch)


def some_batches(spec: RunSpec, steps: int) -> np.ndarray:
    """For steps that are no part of the training."""
    order = sample_order(spec, epoch=0)
    return order[np.arange(steps) % len(order)]


class Training:
    def __init__(self, timer: Timer, progress: Progress, world: World) -> None:
        self.timer, self.progress, self.world = timer, progress, world
        self.job, self.workload, self.clock = timer.job, timer.workload, timer.clock
        self.spec = spec = timer.job.spec
        self.diverged = self._interrupted = self._out_of_time = False
        self._last_step = spec.total_steps
        self._epoch_steps = STEPS_WITHOUT_DATA if spec.data == NO_DATA else spec.steps_per_epoch
        self._evaluates = spec.data.test_samples > 0
        self._saved_at = self._logged_at = self.clock()

    def run(self) -> None:
        spec, progress, workload, timer = self.spec, self.progress, self.workload, self.timer
        self._out_of_time = timer.agreed(self._time_is_up())[0]
        # A checkpoint may have been saved after an epoch's last step but before its evaluation.
        while progress.epoch_losses or not self._finished():
            rate = spec.training.optimizer.rate(spec.cell.batch, progress.epoch)
            workload.set_learning_rate(rate)
            [step_s] = workload.largest_on_any_rank([timer.step_s])
            timer.pacer.resize(self._length_s(step_s), step_s)
            if len(batches := self._coming_batches(rate)) and not self._finished():
                timer.take(batches, self._after_steps)
                progress.waited_s += workload.waited_s
            if self._interrupted:
                raise Interrupted
            test = self._evaluate() if self._evaluates and not self.diverged else None
            while progress.epoch_losses:
                progress.end_epoch(rate or None, test, workload.has_metric, self._epoch_steps)
            timer.note_suspension()
            if spec.data != NO_DATA:
                self._log_epoch()
        # The last step's update is seen by no training loss.
        self.diverged |= self._evaluates and progress.history.val_loss[-1] is None

    def _coming_batches(self, rate: float) -> np.ndarray:
        """Of as many epochs as share a window, up to an evaluation or a new rate."""
        spec, progress = self.spec, self.progress
        count = 1 if self._evaluates else self.timer.pacer.epochs_at_once(self._epoch_steps)
        begun = math.ceil(len(progress.epoch_losses) / self._epoch_steps)  # by a checkpoint
        epochs = range(progress.epoch, progress.epoch + max(count, begun))
        alike = takewhile(
            lambda e: spec.training.optimizer.rate(spec.cell.batch, e) == rate, epochs
        )
        batches = np.concatenate([sample_order(spec, epoch) for epoch in alike])
        batches = batches[len(progress.epoch_losses) :]
        return batches[: self._last_step - progress.step] if self._last_step else batches

    def _after_steps(self, scores: np.ndarray, seconds: float) -> bool:
        progress = self.progress
        losses, metrics = scores.T.tolist()
        progress.add_steps(losses, metrics, seconds)
        self.diverged = not np.isfinite(losses).all()
        self._out_of_time, must_stop, checkpoint_due = self.timer.agreed(
            self._time_is_up(),
            self.timer.pacer.must_stop,
            self.clock() - self._saved_at >= self.job.checkpoint_s,
        )
        if steps := self.spec.training.steps:
            progress.extend_curve(losses, math.ceil(steps / CURVE_POINTS), self._finished())
        if self._finished():
            return False
        if must_stop or checkpoint_due:
            self._save_checkpoint()
        if self.clock() - self._logged_at >= LOG_EVERY_S:
            loss = "" if self.spec.data == NO_DATA else f": loss {losses[-1]:.4g}"
            self._log(f"step {progress.step}{loss}")
        self._interrupted = must_stop
        return not must_stop

    def _length_s(self, step_s: float) -> float:
        return self.spec.training.seconds or (self._last_step or 0) * step_s

    def _finished(self) -> bool:
        is_over = self.diverged or self._out_of_time or self.workload.has_ended
        return is_over or self.progress.step >= (self._last_step or math.inf)

    def _time_is_up(self) -> bool:
        has_enough = self.progress.step >= self.workload.fewest_steps
        return has_enough and self.progress.training_s >= (self.spec.training.seconds or math.inf)

    def _save_checkpoint(self) -> None:
        save_checkpoint(self.job.run, self.progress, self.workload, self.world.rank)
        self._saved_at = self.clock()
        self.timer.sensors.energy.begin_stretch()

    def _evaluate(self) -> tuple[float, float]:
        samples, batch = self.spec.data.test_samples, self.spec.cell.batch
        order = np.concatenate([np.arange(samples), np.full(-samples % batch, -1)])
        totals, steps = np.zeros(2), self.timer.pacer.steps
        windows = in_windows(order.reshape(-1, batch), 4 * steps)
        for number, of_batch in enumerate(self.workload.evaluate(windows)):
            totals += of_batch  # in order, whatever the windows were
            if number % steps == 0:
                self.job.run.heartbeat.touch()
        return float(totals[0] / samples), float(totals[1] / samples)

    def _log_epoch(self) -> None:
        history = self.progress.history
        scores = {name: getattr(history, name)[-1] for name in ("loss", "val_loss", "val_accuracy")}
        shown = ", ".join(f"{name} {v:.4g}" for name, v in scores.items() if v is not None)
        self._log(f"epoch {len(history.steps)}: {shown}")

    def _log(self, what: str) -> None:
        step_s = self.timer.step_s
        left_s = round(max(0.0, self._length_s(step_s) - self.progress.training_s))
        left = timedelta(seconds=left_s)
        print(f"{what}; {1000 * step_s:.4g} ms a step, about {left} left", flush=True)
        with suppress(OSError):  # a full disk
            self.job.run.heartbeat.write_text(str(left_s))
        self._logged_at = self.clock()
