"""How long the stretches between a log's entries took."""

import itertools
import math
from statistics import median

from trainmark.importers.entries import Entry
from trainmark.importers.settings import Settings
from trainmark.importers.times import Span
from trainmark.spec.errors import UserError


def _between(entries: list[Entry], seconds: list[float], progress: bool) -> list[Span]:
    ends = [entry.epoch or 0 for entry in entries]
    begins = [0 if progress else ends[0] - 1, *ends]
    return list(zip(begins, ends, seconds, strict=False))


def logged_spans(timed: list[Entry], name: str, settings: Settings, progress: bool) -> list[Span]:
    if settings.times is None:
        raise UserError(
            f"its {name} is logged within epochs. Add --set times=cumulative if it is the time "
            "so far, --set times=each if it is the time since the row before, or "
            "--set times=ignore."
        )
    times = [entry.values[name] for entry in timed]
    if settings.times == "cumulative":
        times = [b - a if b >= a else b for a, b in itertools.pairwise([0, *times])]
    return _between(timed, times, progress)


def clock_spans(log: list[Entry], progress: bool) -> list[Span]:
    """From when the entries were written. The time between two files was not training."""
    clocked = [entry for entry in log if entry.clock]
    clocks = [entry.clock for entry in log if entry.clock]
    if not clocks:
        return []
    pairs = list(itertools.pairwise([(math.nan, math.nan), *clocks]))
    seconds = [now - (then if file == opened else opened) for (file, then), (opened, now) in pairs]
    spans = _between(clocked, seconds, progress)
    opening = [file != opened for (file, _), (opened, _) in pairs]
    later = (span for span, first in zip(spans, opening, strict=True) if not first)
    paces = [time / (end - begin) for begin, end, time in later if end > begin]
    # A file that was opened late, or goes on from a checkpoint, did not see all the work before it.
    least = median(paces) / 2 if paces else 0
    within = not progress and len({entry.step for entry in clocked}) > len(
        {e.number for e in clocked}
    )
    return [
        (begin, end, math.nan if first and not within and time < least * (end - begin) else time)
        for (begin, end, time), first in zip(spans, opening, strict=True)
    ]
