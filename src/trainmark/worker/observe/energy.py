"""The energy of a run's steps, from a counter that lags.

NVML's counter moves only every 20 to 100 ms. Just after a pause it still tells of what came
before: an evaluation, or another run's turn. So energy is metered between readings that both lie
well inside a stretch of the run's own steps, and the other steps are charged at the same rate.
"""

import math
from collections.abc import Callable
from typing import Any

LONGEST_LAG_S = 0.1
# The lags at a stretch's two ends differ, by this standard deviation.
_ERROR_A_STRETCH_S = LONGEST_LAG_S / math.sqrt(6)
_LARGEST_ERROR = 0.05


class EnergyMeter:
    """`totals` is plain JSON, so that a checkpoint carries it into the next attempt."""

    def __init__(
        self,
        counter_j: Callable[[], float | None],
        clock: Callable[[], float],
        totals: dict[str, Any],
    ) -> None:
        self._counter_j, self._clock, self._totals = counter_j, clock, totals
        self.begin_stretch()

    def begin_stretch(self) -> None:
        self._began = self._clock()
        self._last: tuple[float, float] | None = None
        self._is_counted = False

    def after(self, steps: int) -> None:
        now = self._clock()
        if now - self._began < LONGEST_LAG_S or (joules := self._counter_j()) is None:
            return
        if self._last:
            gains = {"joules": joules - self._last[1], "seconds": now - self._last[0]}
            for name, gain in (gains | {"steps": steps, "stretches": not self._is_counted}).items():
                self._totals[name] = self._totals.get(name, 0) + gain
            self._is_counted = True
        self._last = now, joules

    def energy_j(self, steps: int) -> float | None:
        """Of so many steps. None if the lag could have moved it by too much."""
        totals = self._totals
        if not totals.get("joules"):
            return None
        error = _ERROR_A_STRETCH_S * math.sqrt(totals["stretches"]) / totals["seconds"]
        return totals["joules"] / totals["steps"] * steps if error <= _LARGEST_ERROR else None
