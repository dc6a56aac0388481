"""Released names that take Keras's parts, where the loop now takes a Workload."""

from trainmark.records.record import Record
from trainmark.spec.job import Job
from trainmark.spec.world import World
from trainmark.worker.feed import Feed
from trainmark.worker.keras.engines.base import Engine
from trainmark.worker.keras.steppers import Stepper
from trainmark.worker.keras.task import Task
from trainmark.worker.keras.workload import KerasWorkload
from trainmark.worker.loop import TrainingLoop
from trainmark.worker.measure import measure_run
from trainmark.worker.progress import Progress


def measure(job: Job, engine: Engine, record: Record) -> Record:
    return measure_run(job, KerasWorkload(job, engine), record, World.here())


class Loop(TrainingLoop):
    def __init__(
        self, job: Job, engine: Engine, task: Task, progress: Progress, step_s: float
    ) -> None:
        self.engine, self.task, self._keras = engine, task, KerasWorkload(job, engine)
        super().__init__(job, self._keras, progress, step_s, World.here())

    def train(self, stepper: Stepper, feed: Feed, test_feed: Feed | None) -> None:
        self._keras.use(self.task, stepper, feed, test_feed)
        self._evaluates = test_feed is not None
        self.run()
