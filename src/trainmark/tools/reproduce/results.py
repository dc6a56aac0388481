"""Do two measurements of a cell, from the same seeds, have the same losses and accuracy?"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Final, Literal

from trainmark.analysis.grouping import grouped
from trainmark.analysis.labels import status_words
from trainmark.analysis.load import CellRuns
from trainmark.analysis.run import bounded, metric_name
from trainmark.records.record import Record
from trainmark.spec.errors import counted
from trainmark.stats.intervals import geometric_mean

# Relative gaps. The same CPU and software repeat a run almost to the bit. Anything else rounds
# differently, and training makes the difference grow, at worst to what another seed would give.
ON_THE_SAME_CPU = 0.005
ELSEWHERE = {"float32": 0.02}
ELSEWHERE_IN_LOW_PRECISION = 0.05
SEED_FACTOR, WIDEST = 2, 0.1  # noisy seeds widen the limit, but not without end
_SMALL = 0.1  # values below this are compared absolutely
_FIRST_STEP = "loss of the first step"

NOTHING: Final = "nothing to compare"
Verdict = Literal["agrees", "differs", "unknown", "nothing to compare"]
Point = tuple[str, str, int]  # what was measured, when in words, and after how many steps


@dataclass(frozen=True)
class Agreement:
    verdict: Verdict
    detail: str


def agreement(theirs: CellRuns, ours: CellRuns | None, error: float) -> Agreement:
    """`theirs` is ok. `error` is the chance that rounding alone may be taken for a difference."""
    if ours is None:
        return Agreement("unknown", "It was not run here.")
    if ours.status != "ok":
        return _not_ok(ours.status, ours.reason)
    by_seed = {run.record.spec.run_seed: run.record for run in (*ours.runs, *ours.counted)}
    pairs = [
        (run.record, by_seed[seed])
        for run in theirs.counted
        if (seed := run.record.spec.run_seed) in by_seed
    ]
    if unfinished := next((mine for _, mine in pairs if mine.status != "ok"), None):
        reason = f"That is in repeat {unfinished.spec.repeat}. {unfinished.reason}"
        return _not_ok(unfinished.status, reason, _on_the_same_cpu(pairs[0][0], unfinished))
    if not any(_values(run.record) for run in theirs.counted):
        return Agreement(NOTHING, "It ran, but the original has no losses.")
    spread = _spread_over_seeds(ours)
    of_runs = [list(_gaps(*pair, spread)) for pair in pairs]
    if not (gaps := [gap for of_run in of_runs for gap in of_run]):
        return Agreement("unknown", "The two have no seed and step in common.")
    worst = max(gaps, key=lambda gap: (gap.fails, gap.size / gap.allowed))
    if worst.fails:
        return Agreement("differs", worst.words)
    if worst.size > worst.allowed:
        if shifted := _shifted_in_every_run(of_runs, error):
            return Agreement("differs", f"{shifted.words} The other repeats are as far off.")
        return Agreement("unknown", f"{worst.words} These runs cannot tell that from rounding.")
    if absent := next((point for pair in pairs for point in _absent(*pair)), None):
        return Agreement("unknown", f"The runs here lack the {absent[0]}{absent[1]}.")
    largest = max(gap.size for gap in gaps)
    runs = f"{len(pairs)} of its {counted(len(theirs.counted), 'run')}"
    return Agreement("agrees", f"The {len(gaps)} values of {runs} agree to {largest:.2%}.")


def _not_ok(status: str, reason: str, is_decisive: bool = True) -> Agreement:
    differs = is_decisive and status in ("diverged", "invalid")
    words = f"Here: {status_words(status)}. {reason}".strip()
    return Agreement("differs" if differs else "unknown", words)


@dataclass(frozen=True)
class _Gap:
    point: Point
    signed: float
    allowed: float
    floor: float  # what is allowed whatever the seeds do
    is_decisive: bool  # training cannot have made it from rounding
    words: str

    @property
    def size(self) -> float:
        return abs(self.signed)

    @property
    def fails(self) -> bool:
        return self.is_decisive and self.size > self.allowed


def _gaps(theirs: Record, ours: Record, spread: dict[str, float]) -> Iterator[_Gap]:
    alike = _on_the_same_cpu(theirs, ours)
    floor = ELSEWHERE.get(theirs.spec.cell.precision, ELSEWHERE_IN_LOW_PRECISION)
    if "tpu" in (theirs.spec.shape.kind, ours.spec.shape.kind):
        floor = ELSEWHERE_IN_LOW_PRECISION
    here = _values(ours)
    for point, there in _values(theirs).items():
        if point not in here:
            continue
        what, when, _ = point
        noise = 0 if what == _FIRST_STEP else min(SEED_FACTOR * spread.get(what, 0), WIDEST)
        allowed = ON_THE_SAME_CPU if alike else max(floor, noise)
        size = _relative(there, here[point])
        words = (
            f"In repeat {theirs.spec.repeat}, the {what}{when} was {there:.4g} and is "
            f"{here[point]:.4g} here: {size:.1%} apart, where {allowed:.1%} is allowed."
        )
        signed = math.copysign(size, here[point] - there)
        yield _Gap(point, signed, allowed, floor, alike or what == _FIRST_STEP, words)


def _shifted_in_every_run(of_runs: list[list[_Gap]], error: float) -> _Gap | None:
    """Rounding pushes each seed another way, so the test is of the mean gap where the runs end."""
    ends = grouped(pair for gaps in of_runs for pair in {gap.point[0]: gap for gap in gaps}.items())
    for gaps in ends.values():
        mean = geometric_mean([math.exp(gap.signed) for gap in gaps], 1 - error / len(ends))
        if mean.low and mean.high and max(mean.low, 1 / mean.high) > math.exp(gaps[0].floor):
            return max(gaps, key=lambda gap: gap.size)
    return None


def _absent(theirs: Record, ours: Record) -> list[Point]:
    """A run that is counted in seconds ends at any step, and a fingerprint is not always taken."""
    if theirs.spec.training.seconds:
        return []
    here = _values(ours)
    return [p for p in _values(theirs) if p not in here and p[0] not in (_FIRST_STEP, "loss")]


def _on_the_same_cpu(theirs: Record, ours: Record) -> bool:
    def setting(record: Record) -> object:
        machine = record.machine
        software = {name: v for name, v in machine.software.items() if name != "trainmark"}
        return machine.hardware, machine.threads, record.spec.shape, software

    return ours.spec.shape.kind == "cpu" and setting(theirs) == setting(ours)


def _values(record: Record) -> dict[Point, float]:
    """A run that is counted in seconds ends at another step each time, so steps are in the key."""
    history, curve, metric = record.history, record.curve, metric_name(record).replace("_", " ")
    columns = {
        "training loss": history.loss,
        "test loss": history.val_loss,
        f"training {metric}": history.accuracy,
        f"test {metric}": history.val_accuracy,
    }
    steps = list(accumulate(count or 0 for count in history.steps))
    values = {
        (what, f" of epoch {epoch + 1}", steps[epoch]): value
        for what, column in columns.items()
        for epoch, value in enumerate(column)
    }
    for start, end, loss in zip([0, *curve.step], curve.step, curve.loss, strict=False):
        values["loss", f" of steps {start + 1} to {end}", end] = loss
    if record.fingerprint:
        values[_FIRST_STEP, "", 0] = record.fingerprint.loss
    return {point: value for point, raw in values.items() if (value := bounded(raw)) is not None}


def _spread_over_seeds(row: CellRuns) -> dict[str, float]:
    """From this machine's runs, so that a wrong value in the folder cannot excuse itself."""
    seen = grouped(pair for run in row.counted for pair in _values(run.record).items())
    ranges = ((p[0], _relative(min(each), max(each))) for p, each in seen.items() if len(each) > 1)
    return {what: max(sizes) for what, sizes in grouped(ranges).items()}


def _relative(one: float, other: float) -> float:
    return abs(one - other) / max(abs(one), abs(other), _SMALL)
