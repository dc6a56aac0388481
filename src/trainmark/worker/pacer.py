"""How a run's steps are cut into windows, and when the next window may start."""

import math
import os
import select
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from trainmark.job import Job, Stage
from trainmark.machine.gpus import Gpus
from trainmark.spec.errors import UserError
from trainmark.spec.world import World
from trainmark.worker.workload import Workload

# A window is long enough to dwarf its syncs, and short enough for SIGTERM to be heard in time.
SHORTEST_WINDOW_S, LONGEST_WINDOW_S = 0.25, 5.0
WINDOWS_A_RUN = 400
# The shorter the turns, the more of the machine's drift falls on all runs alike.
SHORTEST_TURN_S, FEWEST_STEPS_A_TURN = 0.05, 3
# Quick steps take longer to regain their pace, and a window's own call would show in them.
QUICK_STEP_S, SHORTEST_QUICK_TURN_S = 0.005, 0.25
# An accelerator drifts little. Its turns are as long as windows, and outlast its sensors' lag.
SHORTEST_ACCELERATOR_TURN_S = 1.0
LEAD_SHARE = 0.2  # of a turn's steps, which warm the caches again and are not timed
_TURNS_AHEAD = 8  # are cut at once, so that none is more than an eighth longer than it should be
_HEARTBEAT_S = 1.0
# Shares of a GPU's memory: what other runs may always hold, and what all may hold together.
_NEGLIGIBLE_SHARE, _CROWDED_SHARE = 0.05, 0.5


class Window(NamedTuple):
    batches: np.ndarray  # a row of sample indices for each step
    is_lead: bool = False  # it trains too, and is charged at the rate of the window after it


def in_windows(batches: np.ndarray, most_steps: int) -> list[np.ndarray]:
    """Of about equal length, so that none is a short and noisy remainder."""
    return np.array_split(batches, math.ceil(len(batches) / most_steps))


class Pacer:
    """A run alone never waits. One that takes turns sleeps until its launcher lets it go on."""

    def __init__(self, job: Job, workload: Workload, world: World) -> None:
        self._job, self._workload, self._world = job, workload, world
        self.steps = 1  # of a window, or of a turn
        self.must_stop = False  # since SIGTERM

    def resize(self, length_s: float, step_s: float) -> None:
        def seconds(shortest_s: float) -> float:
            return min(max(length_s / WINDOWS_A_RUN, shortest_s), LONGEST_WINDOW_S)

        on_cpu, period = self._job.spec.shape.kind == "cpu", self._workload.period
        if not (self._job.interleaved and self._workload.needs_lead):
            is_long = self._job.interleaved and not on_cpu
            window_s = seconds(SHORTEST_ACCELERATOR_TURN_S if is_long else SHORTEST_WINDOW_S)
            self.steps = period * math.ceil(window_s / step_s / period)
            return
        if not on_cpu:
            turn_s = seconds(SHORTEST_ACCELERATOR_TURN_S)
        else:
            turn_s = seconds(SHORTEST_QUICK_TURN_S if step_s < QUICK_STEP_S else SHORTEST_TURN_S)
        # The lead has to use up the input that was read ahead while the run waited.
        to_drain = min(self._workload.steps_ahead / LEAD_SHARE, LONGEST_WINDOW_S / step_s)
        self.steps = max(FEWEST_STEPS_A_TURN, round(turn_s / step_s), math.ceil(to_drain))

    def epochs_at_once(self, epoch_steps: int) -> int:
        """Short epochs share a window."""
        if self._job.interleaved:
            return math.ceil(_TURNS_AHEAD * self.steps / epoch_steps)
        return max(1, self.steps // epoch_steps)

    def cut(self, batches: np.ndarray) -> list[Window]:
        if not self._workload.needs_lead:
            return list(map(Window, np.split(batches, range(self.steps, len(batches), self.steps))))
        if not self._job.interleaved:
            return [Window(each) for each in in_windows(batches, self.steps)]
        windows = []
        for turn in np.array_split(batches, max(1, len(batches) // self.steps)):
            lead = math.ceil(LEAD_SHARE * len(turn)) if len(turn) > 1 else 0
            windows += [Window(turn[:lead], is_lead=True)] if lead else []
            windows.append(Window(turn[lead:]))
        return windows

    def wait(self, stage: Stage, share_done: float = 0.0) -> bool:
        """Whether it now has the hardware to itself. A run that must stop waits no longer."""
        if not self._job.takes_turns:
            return True
        with self._workload.waiting():
            is_early = self._world.rank == 0 and not self._ask(f"{stage} {share_done}\n")
        return not self._workload.largest_on_any_rank([is_early])[0]  # the other ranks wait here

    def _ask(self, wish: str) -> bool:
        run = self._job.run
        granted = os.open(run.turn_granted, os.O_RDWR)
        try:
            run.turn_wanted.write_text(wish)
            while not select.select([granted], [], [], _HEARTBEAT_S)[0]:
                if self.must_stop:
                    return False
                run.heartbeat.touch()
            return bool(os.read(granted, 1))
        finally:
            os.close(granted)


@contextmanager
def leaving_a_crowded_gpu(job: Job) -> Iterator[None]:
    """cuDNN and XLA try only the kernels whose scratch space is free, and keep their choice.

    So a run that chose beside others could be slower than alone. The launcher gives it the GPU
    to itself when it fails.
    """
    shape = job.spec.shape
    gpus = Gpus((shape.replicas or 1) if job.takes_turns and shape.kind == "gpu" else 0)
    is_shared = gpus.used_share() > _NEGLIGIBLE_SHARE

    def check() -> None:
        if is_shared and gpus.used_share() > _CROWDED_SHARE:
            raise UserError("Other runs hold too much of the GPU's memory.")

    check()
    yield
    check()
