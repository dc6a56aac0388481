"""How a run's steps are cut into windows, each of which is timed as one."""

import math
from dataclasses import dataclass

import numpy as np

from trainmark.spec.cell import Kind

# A window is long enough to dwarf its syncs, and short enough for SIGTERM to be heard in time.
SHORTEST_WINDOW_S, LONGEST_WINDOW_S = 0.25, 5.0
WINDOWS_A_RUN = 400
# The shorter the turns, the more of the machine's drift falls on all runs alike.
SHORTEST_TURN_S, FEWEST_STEPS_A_TURN = 0.05, 3
# An accelerator drifts little. Its turns are as long as windows, and outlast its sensors' lag.
SHORTEST_ACCELERATOR_TURN_S = 1.0
LEAD_SHARE = 0.2  # of a turn's steps, which warm the caches again and are not timed
_TURNS_AHEAD = 8  # are cut at once, so that none is more than an eighth longer than it should be


def in_windows(order: np.ndarray, most_steps: int) -> list[np.ndarray]:
    """Windows of about equal length, so that none is a short and noisy remainder."""
    return np.array_split(order, math.ceil(len(order) / most_steps))


def lead_and_rest(turn: np.ndarray) -> list[np.ndarray]:
    return np.split(turn, [math.ceil(LEAD_SHARE * len(turn))]) if len(turn) > 1 else [turn]


@dataclass(frozen=True)
class Windows:
    steps: int

    @classmethod
    def of(cls, length_s: float, step_s: float) -> "Windows":
        return cls(math.ceil(_seconds(length_s, SHORTEST_WINDOW_S) / step_s))

    def epochs_at_once(self, epoch_steps: int) -> int:
        return max(1, self.steps // epoch_steps)

    def cut(self, order: np.ndarray) -> list[np.ndarray]:
        return in_windows(order, self.steps)


class Turns(Windows):
    @classmethod
    def of(
        cls, length_s: float, step_s: float, kind: Kind = "cpu", steps_ahead: int = 0
    ) -> "Turns":
        """The untimed lead uses up the input that was read ahead while the run waited."""
        shortest_s = SHORTEST_TURN_S if kind == "cpu" else SHORTEST_ACCELERATOR_TURN_S
        steps = round(_seconds(length_s, shortest_s) / step_s)
        return cls(max(FEWEST_STEPS_A_TURN, steps, math.ceil(steps_ahead / LEAD_SHARE)))

    def epochs_at_once(self, epoch_steps: int) -> int:
        return math.ceil(_TURNS_AHEAD * self.steps / epoch_steps)

    def cut(self, order: np.ndarray) -> list[np.ndarray]:
        return np.array_split(order, max(1, len(order) // self.steps))


def _seconds(length_s: float, shortest_s: float) -> float:
    return min(max(length_s / WINDOWS_A_RUN, shortest_s), LONGEST_WINDOW_S)
