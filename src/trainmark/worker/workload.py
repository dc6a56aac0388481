"""The one seam between the measuring loop and what it trains."""

import importlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np

from trainmark.job import Job
from trainmark.records.record import Cost, Evidence, Fingerprint, Replay, Watched
from trainmark.records.split import Split
from trainmark.worker.observe.profile import Profile

# By RunSpec.workload, the module whose `start(job, threads)` claims the devices and gives one.
WORKLOADS = {
    "keras": "trainmark.worker.keras.workload",
    "torch": "trainmark.worker.torch.workload",
    "external": "trainmark.worker.external.workload",
    "all-reduce": "trainmark.worker.torch.all_reduce",
}

State = list[np.ndarray]
Clock = Callable[[], float]
# Takes a window's [loss, metric] for each step and its seconds; says whether to go on.
OnWindow = Callable[[np.ndarray, float], bool]
# Calls a function and gives its result. If that fails, it warns under the name and gives None.
Observer = Callable[[str, Callable[[], object]], object]


class Workload(ABC):
    """A model with its data and optimizer. A window has a row of sample indices for each step.

    The defaults are those of one process that can tell nothing about itself.
    """

    accelerator: str | None = None  # its model
    has_metric = False
    metric_name: str | None = None  # if the model chose it, and not the spec
    recurrent = False
    attends = False  # it has layers of attention
    has_ended = False  # it can take no more steps
    software: Mapping[str, str] = {}  # versions that this process has not imported itself
    warnings: Sequence[str] = ()  # of what it did otherwise than the user may think
    steps_ahead = 0  # whose input it may get ready while the clock is stopped
    needs_lead = True  # of untimed steps, at the start of each turn
    period = 1  # steps in which its input comes round once. A window holds whole periods
    warmup_steps = 2  # at least, unless the study says
    fewest_steps = 1  # in a run that is counted in seconds
    first_step_s: float | None = None  # if it took that step as it was loaded; 0 if not timed
    sees_input = True
    waited_s = 0.0  # for input, in the last call of `train`
    fed: tuple[float | None, float | None] | None = None  # samples and tokens of the last window

    @abstractmethod
    def load(self) -> None:
        """Build the model, and bring the data to the devices."""

    @abstractmethod
    def train(self, windows: list[np.ndarray], on_window: OnWindow, clock: Clock) -> None:
        """Take each window's steps, wait for the device, and report the window."""

    @abstractmethod
    def evaluate(self, windows: list[np.ndarray]) -> Iterator[np.ndarray]:
        """The summed [loss, metric] of each batch of test samples. Negative indices are padding."""

    @abstractmethod
    def set_learning_rate(self, rate: float) -> None: ...

    @abstractmethod
    def snapshot(self) -> State:
        """All that training changes."""

    @abstractmethod
    def restore(self, state: State) -> None: ...

    def to_checkpoint(self, shards: Path) -> State:
        """What rank 0 stores. Every rank has put the rest, if any, into this folder."""
        return self.snapshot()

    def from_checkpoint(self, state: State, shards: Path) -> State:
        """The snapshot that those two stand for."""
        return state

    def can_resume(self, state: State) -> bool:
        return True

    def waiting(self) -> AbstractContextManager[object]:
        """Other runs take their turns inside this."""
        return nullcontext()

    def compiling(self) -> AbstractContextManager[object]:
        """The first training step is taken inside this."""
        return nullcontext()

    def largest_on_any_rank(self, values: list[float]) -> list[float]:
        return values

    def reset_peak_memory(self) -> None:  # noqa: B027
        """Forget what compiling took."""

    def peak_memory_mb(self) -> float | None:
        return None

    def size(self) -> Cost:
        """Its parameters and FLOPs."""
        return Cost()

    def evidence(self, observed: Observer) -> Evidence:
        """What it knows of itself without a profiler."""
        return Evidence()

    def profile(self, work: Callable[[], object]) -> Profile | None:
        return None

    def split(self, step_s: float, traced: int) -> Split | None:
        """Where the time goes, in further steps. `traced` steps have just been profiled."""
        return None

    def resident_sizes(self, steps: int, batch: int) -> set[int]:
        """In bytes, of the arrays that no step should copy."""
        return set()

    def fingerprint(self, initial: State) -> Fingerprint | None:
        return None

    def replay(self, initial: State, batches: np.ndarray) -> Replay | None:
        """These steps from the start, against the framework's own way to take them."""
        return None

    def audit(self) -> None:  # noqa: B027
        """Of a command, in place of those two. It takes no more steps afterwards."""

    def watched(self) -> Watched | None:
        return None

    def matmul_rate(self) -> float | None:
        return None

    def close(self) -> None:  # noqa: B027
        """End the processes that it started."""

    def seconds_for(self, window: np.ndarray, clock: Clock = time.perf_counter) -> float:
        taken: list[float] = []

        def keep(_: np.ndarray, seconds: float) -> bool:
            taken.append(seconds)
            return True

        self.train([window], keep, clock)
        return sum(taken)


class Stateless(Workload):
    """One with no dataset, and nothing that a checkpoint could hold. Its scores are zeros."""

    def evaluate(self, windows: list[np.ndarray]) -> Iterator[np.ndarray]:
        return iter(())

    def set_learning_rate(self, rate: float) -> None:
        """It has none, or its own."""

    def snapshot(self) -> State:
        return []

    def restore(self, state: State) -> None:
        """The timing starts from here."""


def start_workload(job: Job, threads: int) -> Workload:
    module = importlib.import_module(WORKLOADS[job.spec.workload])
    workload: Workload = module.start(job, threads)
    return workload
