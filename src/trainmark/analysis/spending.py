"""How long a study has taken, by its records, and how long more runs would take."""

from collections.abc import Iterable
from datetime import datetime
from statistics import fmean

from trainmark.analysis.grouping import grouped
from trainmark.analysis.run import positive
from trainmark.records.record import UNFINISHED, Record
from trainmark.spec.run import RunSpec

# Starting a process and planning a wave take less. A longer pause is a queue, or another study.
_LONGEST_PAUSE_S = 15.0
# The least that a run takes besides training: to load a framework, build, compile and examine.
_START_S, _COMMAND_START_S = 5.0, 1.0


def spent_s(records: Iterable[Record]) -> float:
    """On the clock, so runs that take turns or run side by side count once."""
    total, spans = 0.0, []
    for record in records:
        timing = record.timing
        if (span := _span(record)) and not (timing.resumed_at_steps or timing.suspended_at_steps):
            spans.append((record.launch.invocation, span))
        else:  # its start and end would include the time for which it was down
            total += _work_s(record) + _start_s(record.spec)
    for of_invocation in grouped(spans).values():
        reached = min(start for start, _ in of_invocation)
        for start, end in sorted(of_invocation):
            counted_from = reached if start - reached <= _LONGEST_PAUSE_S else start
            total += max(0.0, end - counted_from)
            reached = max(reached, end)
    return total


def least_s(spec: RunSpec, timed_s: float | None = None) -> float:
    """What can be said of a run before any has been made."""
    further_s = (timed_s or 0) if spec.can_be_timed_further else 0
    return _start_s(spec) + max(spec.training.seconds or 0, further_s)


class Pace:
    """A run takes as long as its cell trained before, and an even share of all other time."""

    def __init__(self, records: Iterable[Record]) -> None:
        finished = [record for record in records if record.status not in UNFINISHED]
        work = grouped((record.spec.key, _work_s(record)) for record in finished)
        worked, spent = sum(map(sum, work.values())), spent_s(finished)
        side_by_side = max(1.0, worked / spent) if spent else 1.0
        besides = max(0.0, spent - worked) / max(1, len(finished))
        self._by_key = {key: fmean(times) / side_by_side + besides for key, times in work.items()}
        self._usual = fmean(self._by_key.values()) if work else None

    def knows(self, spec: RunSpec) -> bool:
        return spec.key in self._by_key

    def seconds(self, runs: Iterable[RunSpec]) -> float:
        return sum(self._by_key.get(run.key) or self._usual or least_s(run) for run in runs)

    def affordable(self, runs: list[RunSpec], seconds: float) -> list[RunSpec]:
        """The first rounds that fit in that time, whole: half a round compares nothing."""
        kept: list[RunSpec] = []
        for _, round_ in sorted(grouped((run.repeat, run) for run in runs).items()):
            if (seconds := seconds - self.seconds(round_)) < 0:
                break
            kept += round_
        return kept


def duration_words(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


def _start_s(spec: RunSpec) -> float:
    return _COMMAND_START_S if spec.network.command else _START_S


def _work_s(record: Record) -> float:
    timing = record.timing
    parts = timing.compile_s, timing.warmup_s, sum(timing.window_s)
    return sum(positive(part) or 0.0 for part in parts)


def _span(record: Record) -> tuple[float, float] | None:
    try:
        start, end = (datetime.fromisoformat(t or "") for t in (record.started_at, record.ended_at))
    except ValueError:
        return None
    return start.timestamp(), end.timestamp()
