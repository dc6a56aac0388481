"""How a run was timed: in turns or alone, and with or without further steps (`timed_seconds`).

Neither is in a spec's hash, so one cell can have runs of several kinds. They are never mixed.
"""

from trainmark.records.record import Record


def in_turns(record: Record) -> bool:
    stated = record.timing.in_turns
    return record.launch.turns is not None if stated is None else stated


def _trained_s(record: Record) -> float:
    return sum(filter(None, record.history.epoch_s)) or sum(record.timing.window_s)


def _extended_to_s(record: Record) -> float | None:
    """The seconds up to which it took further steps after its training, if it took any."""
    timing = record.timing
    if timing.in_turns is not None:
        return timing.least_s if _trained_s(record) < (timing.least_s or 0) else None
    # An older record does not say, but it has timed more steps than it trained.
    trained = sum(filter(None, record.history.steps))
    return sum(timing.window_s) if 0 < trained < sum(timing.window_steps) else None


def timed_as(record: Record) -> str:
    """Such as "in turns, with timed_seconds". It completes "The run was timed"."""
    way = "in turns" if in_turns(record) else "alone"
    return f"{way}, with timed_seconds" if _extended_to_s(record) else way


def is_timed_as_asked(record: Record, interleave: bool, least_s: float | None) -> bool:
    """A training that outlasts `timed_seconds` is the same with it and without."""
    if not record.timing.window_s:
        return True
    extended_to_s = _extended_to_s(record)
    suits = (extended_to_s or _trained_s(record)) >= least_s if least_s else not extended_to_s
    return suits and in_turns(record) == interleave


def timed_alike(one: Record, other: Record) -> bool:
    """Whether one study could have asked for both."""
    if not (one.timing.window_s and other.timing.window_s):
        return True
    return any(
        is_timed_as_asked(first, in_turns(second), _asked_s(second))
        for first, second in ((one, other), (other, one))
    )


def _asked_s(record: Record) -> float | None:
    """An older run went on to the end of the window in which it reached what was asked."""
    extended_to_s = _extended_to_s(record)
    if extended_to_s and record.timing.in_turns is None:
        return extended_to_s - record.timing.window_s[-1] or extended_to_s
    return extended_to_s
