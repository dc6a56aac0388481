"""Further steps after a training that was too short to time well. They add only to its windows."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from trainmark.worker.loop import TrainingLoop
from trainmark.worker.outcomes import Interrupted
from trainmark.worker.progress import Progress


def work_overtime(trained: TrainingLoop, keep_draft: Callable[[], None]) -> None:
    workload, wanted_s = trained.workload, trained.job.least_timed_s
    if not wanted_s:
        return
    trained_s = workload.largest_on_any_rank([trained.progress.training_s])[0]
    if trained_s >= wanted_s:
        return
    state = workload.snapshot()
    with suppress(Interrupted):  # the training is whole, so the run is still examined and filed
        _Overtime(trained, trained_s / trained.progress.step).run(keep_draft)
    workload.restore(state)


class _Overtime(TrainingLoop):
    """It shares the training's windows and sensors, and its own history is thrown away."""

    def __init__(self, trained: TrainingLoop, step_s: float) -> None:
        job, done = trained.job, trained.progress
        spec = replace(
            job.spec,
            training=replace(job.spec.training, epochs=None, steps=None, seconds=job.least_timed_s),
            data=replace(job.spec.data, test_samples=0),
        )
        progress = Progress(None, None, done.timing, step=done.step, training_s=done.training_s)
        super().__init__(
            replace(job, spec=spec),
            trained.workload,
            progress,
            step_s,
            trained.world,
            trained.clock,
        )
        self._trained, self.sensors, self.terminated = trained, trained.sensors, trained.terminated

    def _note_sigterm(self, *_: object) -> None:
        self.terminated = self._trained.terminated = True

    def _save_checkpoint(self) -> None:
        """A run that resumed from here would take these steps for its training."""

    def _log_epoch(self) -> None:
        """These are not the training's epochs."""
