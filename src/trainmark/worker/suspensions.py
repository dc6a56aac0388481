"""Noticing that this process stood still, so that the time is not taken for training."""

import signal
import time

_SHORTEST_SLEEP_S = 1.0  # less may be a correction of the clock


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
