"""One run: the few numbers that its record's raw values come to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from trainmark.analysis.evidence import evidence_of
from trainmark.records.record import Curve, Record
from trainmark.spec.metrics import ACCURACY, Target, direction_of

# No time, count or size lies outside these, and products of a few such values stay finite.
_SMALLEST, _LARGEST = 1e-12, 1e24


@dataclass(frozen=True)
class Run:
    record: Record
    step_ms: float | None  # all timed seconds over all timed steps
    samples_per_s: float | None
    epoch_s: float | None  # the median whole epoch
    train_s: float | None  # all of training, without compilation and evaluation
    samples: float | None  # trained on, over all epochs
    train_loss: float | None
    loss: float | None  # at the end, on the test split
    accuracy: float | None
    time_to_target_s: float | None
    reached_target: bool | None  # None without a target or a test accuracy
    peak_memory_mb: float | None  # of what trained: the accelerator, or else the host
    step_ms_median: float | None = None  # the median window
    metric: float | None = None  # at the end; it is the accuracy too, unless less of it is better
    tokens_per_s: float | None = None
    samples_per_step: float | None = None

    @cached_property
    def evidence(self) -> dict[str, str]:
        return evidence_of(self.record)


def observed(runs: Iterable[Run], column: str) -> str:
    """Each value that the runs gave, or nothing if none of them trained."""
    return " / ".join(sorted({run.evidence[column] for run in runs if run.evidence}))


def positive(value: float | None) -> float | None:
    """The value, unless it cannot be a measurement of a time, count or size."""
    return float(value) if value is not None and _SMALLEST <= value <= _LARGEST else None


def bounded(value: float | None) -> float | None:
    """The same for a value that may be zero or negative, such as a loss."""
    return float(value) if value is not None and abs(value) <= _LARGEST else None


def known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def metric_name(record: Record) -> str:
    return record.spec.network.metric or record.metric_name or ACCURACY


def measure(record: Record, target_accuracy: float | Target | None = None) -> Run:
    target = (
        Target(target_accuracy) if isinstance(target_accuracy, int | float) else target_accuracy
    )
    name, metric = metric_name(record), _last_logged(record, record.history.val_accuracy)
    is_error = (target.direction_for(name) if target else direction_of(name)) == "below"
    history, cost = record.history, record.cost
    windows, epochs = window_step_s(record), _whole_epochs_s(record)
    timed_s, timed_steps = _total(record.timing.window_s), _total(record.timing.window_steps)
    step_s = positive(timed_s / timed_steps) if timed_s and timed_steps else None
    batch = _counted(record, record.timing.window_samples) or positive(record.spec.cell.batch)
    tokens = _counted(record, record.timing.window_tokens) or (batch and (cost.tokens or 0) * batch)
    steps = _total(history.steps) or timed_steps
    target_epoch = _first_epoch_at(record, target)
    has_target = target is not None and bool(known(history.val_accuracy))
    on_cpu = record.spec.shape.kind == "cpu"
    return Run(
        record=record,
        step_ms=step_s and step_s * 1000,
        samples_per_s=step_s and batch and batch / step_s,
        epoch_s=median(epochs) if epochs else None,
        train_s=_total(history.epoch_s) or timed_s,
        samples=steps and batch and steps * batch,
        train_loss=_last_fifth(record.curve)
        if record.curve.step
        else _last_logged(record, history.loss),
        loss=_last_logged(record, history.val_loss),
        accuracy=None if is_error else metric,
        metric=metric,
        tokens_per_s=positive(tokens / step_s) if step_s and tokens else None,
        samples_per_step=step_s and batch,
        step_ms_median=step_s and 1000 * median(windows),
        time_to_target_s=_total(history.epoch_s[:target_epoch]) if target_epoch else None,
        reached_target=target_epoch is not None if has_target else None,
        peak_memory_mb=positive(cost.host_memory_mb if on_cpu else cost.device_memory_mb),
    )


def _counted(record: Record, column: list[float | None]) -> float | None:
    """For each step, in the windows in which it could be counted."""
    windows = zip(column, record.timing.window_steps, strict=False)
    pairs = [(count, steps) for count, steps in windows if count and positive(steps)]
    return positive(sum(n for n, _ in pairs) / sum(n for _, n in pairs)) if pairs else None


def window_step_s(record: Record) -> list[float]:
    """Seconds a step in each window, in order."""
    windows = zip(record.timing.window_s, record.timing.window_steps, strict=True)
    return [seconds / steps for seconds, steps in windows if 0 < steps <= _LARGEST]


def _whole_epochs_s(record: Record) -> list[float]:
    epochs = list(zip(record.history.epoch_s, record.history.steps, strict=True))
    if record.origin and record.origin.first_epoch_compiles:
        epochs = epochs[1:]
    # An imported history has steps only where it ends within an epoch.
    whole = (
        max(known(record.history.steps), default=0)
        if record.origin
        else record.spec.steps_per_epoch
    )
    return known(positive(time) for time, steps in epochs if steps is None or steps >= whole)


def _first_epoch_at(record: Record, target: Target | None) -> int | None:
    for epoch, value in enumerate(record.history.val_accuracy, start=1):
        if target and value is not None and target.is_reached(value, metric_name(record)):
            return epoch
    return None


def _total(column: Sequence[float | None]) -> float | None:
    """None if any part is missing, as the sum of the rest would be too small."""
    parts = [value for value in column if value is not None and 0 <= value <= _LARGEST]
    return positive(sum(parts)) if len(parts) == len(column) else None


def _last(column: list[float | None]) -> float | None:
    return bounded(column[-1]) if column else None


def _last_logged(record: Record, column: list[float | None]) -> float | None:
    """Others may log only now and then. In our own runs, a gap is a value that was not finite."""
    return _last([*known(column)] if record.origin and record.status == "ok" else column)


def _last_fifth(curve: Curve) -> float | None:
    """Each point counts for those of its steps that lie in the last fifth."""
    if not all(map(positive, curve.step)):
        return None
    start = curve.step[-1] * 0.8
    total = 0.0
    for before, step, loss in zip([0, *curve.step], curve.step, curve.loss, strict=False):
        if step > start:
            if loss is None:
                return None
            total += loss * (step - max(before, start))
    return bounded(total / (curve.step[-1] - start))
