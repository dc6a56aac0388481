"""A contender's side of taking turns: work for a moment, say how fast, and wait to be called."""

import os
import sys
import time

SHORTEST_S = 0.2


class Turn:
    def __init__(self) -> None:
        self.steps, self.started = 0, time.perf_counter()

    def took(self, steps: int) -> None:
        """Call it after finished steps. The process ends when no further turn is given."""
        self.steps += steps
        seconds = time.perf_counter() - self.started
        if seconds < SHORTEST_S:
            return
        print("\nstep_ms", 1000 * seconds / self.steps, flush=True)
        if not sys.stdin.readline():
            os._exit(0)
        self.steps, self.started = 0, time.perf_counter()
