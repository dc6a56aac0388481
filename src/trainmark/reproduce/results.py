"""Do two measurements of a cell, from the same seeds, have the same losses and accuracy?"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from trainmark.analysis.grouping import grouped
from trainmark.analysis.labels import status_words
from trainmark.analysis.load import CellRuns
from trainmark.analysis.run import bounded, metric_name
from trainmark.records.record import Record
from trainmark.spec.errors import counted

# Relative gaps. The same CPU and software repeat a run almost to the bit. Anything else rounds
# differently, and training makes the difference grow, at worst to what another seed would give.
ON_THE_SAME_CPU = 0.005
ELSEWHERE = {"float32": 0.02}
ELSEWHERE_IN_LOW_PRECISION = 0.05
SEED_FACTOR = 2
_SMALL = 0.1  # values below this are compared absolutely
_FIRST_STEP = "loss of the first step"

Verdict = Literal["agrees", "differs", "unknown"]
Point = tuple[str, str, int]  # what was measured, when in words, and after how many steps


@dataclass(frozen=True)
class Agreement:
    verdict: Verdict
    detail: str


def agreement(theirs: CellRuns, ours: CellRuns | None) -> Agreement:
    """`theirs` is ok."""
    if ours is None:
        return Agreement("unknown", "It was not run here.")
    if ours.status != "ok":
        verdict: Verdict = "differs" if ours.status in ("diverged", "invalid") else "unknown"
        return Agreement(verdict, f"Here: {status_words(ours.status)}. {ours.reason}".strip())
    by_seed = {run.record.spec.run_seed: run.record for run in ours.counted}
    pairs = [
        (run.record, by_seed[seed])
        for run in theirs.counted
        if (seed := run.record.spec.run_seed) in by_seed
    ]
    if not any(_values(run.record) for run in theirs.counted):
        return Agreement("agrees", "It ran, and the original has no losses to compare.")
    spread = _spread_over_seeds(ours)
    gaps = [gap for pair in pairs for gap in _gaps(*pair, spread)]
    if not gaps:
        return Agreement("unknown", "The two have no seed and step in common.")
    worst = max(gaps, key=lambda gap: (gap.fails, gap.size / gap.allowed))
    if worst.size <= worst.allowed:
        largest = max(gap.size for gap in gaps)
        runs = f"{len(pairs)} of its {counted(len(theirs.counted), 'run')}"
        return Agreement("agrees", f"The {len(gaps)} values of {runs} agree to {largest:.2%}.")
    if worst.fails:
        return Agreement("differs", worst.words)
    return Agreement("unknown", f"{worst.words} One run cannot show whether that is rounding.")


@dataclass(frozen=True)
class _Gap:
    size: float
    allowed: float
    is_decisive: bool
    words: str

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
        noise = 0 if what == _FIRST_STEP else SEED_FACTOR * spread.get(what, 0)
        allowed = ON_THE_SAME_CPU if alike else max(floor, noise)
        size = _relative(there, here[point])
        words = (
            f"In repeat {theirs.spec.repeat}, the {what}{when} was {there:.4g} and is "
            f"{here[point]:.4g} here: {size:.1%} apart, where {allowed:.1%} is allowed."
        )
        yield _Gap(size, allowed, alike or what == _FIRST_STEP or what in spread, words)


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
