"""The equivalence audit: do cells that differ only in how they compute get the same answer?"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from trainmark.analysis.audit_verdict import Audit
from trainmark.analysis.grouping import grouped
from trainmark.analysis.load import CellRuns
from trainmark.analysis.script_audit import audit_script
from trainmark.records.first_steps import FirstSteps
from trainmark.records.record import Drift, Fingerprint, Replay


class Tolerance(NamedTuple):
    loss: float
    gradient: float
    # Below this share of the reference's largest norm, a variable's gradient is mostly rounding:
    # that of a bias before batch norm is zero in exact arithmetic.
    matters: float
    weights: float = 1e-4


# Relative errors. A pair of cells is held to the looser of their two rows. Rounding flips ReLUs, so
# an honest 28-layer network's gradient is off by 0.16 in float16 and by 0.52 in bfloat16.
TOLERANCES = {
    "float32": Tolerance(loss=1e-3, gradient=0.03, matters=0.01),
    "tf32": Tolerance(loss=1e-2, gradient=0.3, matters=0.1),
    "mixed_float16": Tolerance(loss=2e-2, gradient=0.3, matters=0.1),
    "mixed_bfloat16": Tolerance(loss=5e-2, gradient=0.75, matters=0.25),
    "bfloat16": Tolerance(loss=5e-2, gradient=0.75, matters=0.25, weights=2**-8),
    "tpu": Tolerance(loss=5e-2, gradient=0.75, matters=0.25),
}
# Where a run has measured what rounding does to it, it is allowed so many times that, and at least
# the floor. benchmarks/audit_rates.py measures how often this errs either way.
ROUNDING_FACTOR = 3
ROUNDING_FLOOR = Tolerance(loss=1e-2, gradient=0.08, matters=0.05)
_BLUNT = 0.5  # with so much allowed in its length, a doubled or halved gradient can pass
_UNEVEN = 5  # many small roundings add up to moves of about one size
_GRAVITY = ("disagrees", "agrees", "unknown")
REPLAY_FACTOR = 10
REPLAY_FLOOR = Drift(loss=1e-3, metric=0.02, updates=0.02)


class Gap(NamedTuple):
    what: str
    size: float
    allowed: float


def audit_cells(cells: list[CellRuns]) -> dict[CellRuns, Audit]:
    """A cell that disagrees in any round disagrees."""
    across = (pair for group in _comparable(cells) for pair in _audits(group))
    replays = ((row, run.record.replay) for row in cells for run in row.counted)
    found = grouped([*across, *((row, against_fit(replay)) for row, replay in replays if replay)])
    return {
        row: min(found[row], key=lambda a: _GRAVITY.index(a.verdict), default=_unaudited(row))
        for row in cells
    }


def audit_commands(
    cells: list[CellRuns], baselines: Mapping[CellRuns, CellRuns | None]
) -> dict[CellRuns, Audit]:
    """Each against its baseline, or with none against the first cell of its network and batch."""
    rows = [row for row in cells if row.counted and row.counted[0].record.watched]
    firsts = grouped(((row.cell.network, row.cell.batch), row) for row in rows if _first_steps(row))
    audits, against = {}, defaultdict(list)
    for row in rows:
        other = baselines[row] or next(iter(firsts[row.cell.network, row.cell.batch]), row)
        if other is not row:
            audits[row] = _audit_command(
                row, other, "the baseline" if baselines[row] else other.name
            )
            against[other].append(audits[row].verdict)
    for row in (row for row in rows if row not in audits):
        if "agrees" in against[row]:
            audits[row] = Audit("agrees", "It is the reference, and another agrees with it.")
        else:
            audits[row] = Audit(
                "unknown",
                _why_unaudited(row) or "It is the reference, and no other agrees with it.",
            )
    return audits


def _audit_command(row: CellRuns, other: CellRuns, name: str) -> Audit:
    if why := _why_unaudited(row):
        return Audit("unknown", why)
    if why := _why_unaudited(other):
        return Audit("unknown", f"There is nothing to compare it with, as for {name}: {why}")
    return audit_script(_first_steps(row), _first_steps(other), name)


def _first_steps(row: CellRuns) -> list[FirstSteps]:
    watched = (run.record.watched for run in row.runs)
    return next((each.first_steps for each in watched if each and len(each.first_steps) == 2), [])


def _why_unaudited(row: CellRuns) -> str:
    reasons = (run.record.watched.unaudited for run in row.runs if run.record.watched)
    return "" if _first_steps(row) else next(filter(None, reasons), "It was not audited.")


def audit_against(new: CellRuns, old: CellRuns, name: str) -> Audit:
    """One cell in two folders. Its code may have changed, as long as it computes the same."""
    if any(run.record.watched for run in new.counted):
        return _audit_command(new, old, name)
    theirs = dict(_steps(old))
    mine = dict(_steps(new))
    found = [_judge(new, mine[step], old, theirs[step], name) for step in mine if step in theirs]
    if not (mine and theirs):
        return Audit("unknown", "A side has no fingerprint.")
    other = Audit("unknown", "The two sides took their fingerprints on other data or seeds.")
    return min(found, key=lambda audit: _GRAVITY.index(audit.verdict), default=other)


def against_fit(replay: Replay) -> Audit:
    sizes, rounding = vars(replay.from_fit), vars(replay.by_rounding)
    for what, floor in vars(REPLAY_FLOOR).items():
        if not sizes[what] <= (allowed := max(floor, REPLAY_FACTOR * rounding[what])):
            return Audit(
                "disagrees",
                f"Over {replay.steps} steps it differs from Keras's fit in its {what}: relative "
                f"error {sizes[what]:.2g}, where {allowed:.2g} is allowed.",
            )
    if REPLAY_FACTOR * rounding["updates"] >= 1:
        return Audit("unknown", "Rounding alone takes its training too far to compare with fit.")
    errors = ", ".join(f"{what} {size:.1g}" for what, size in sizes.items())
    return Audit(
        "agrees", f"Relative error against Keras's fit over {replay.steps} steps: {errors}."
    )


def gaps_beyond_rounding(
    mine: Fingerprint, theirs: Fingerprint, floor: Tolerance = ROUNDING_FLOOR
) -> list[Gap]:
    """A deep network's gradient can point anywhere in bfloat16, and still keep its length."""

    def gaps(one: Fingerprint, other: Fingerprint) -> list[Gap]:
        # Against the shorter, so that twice as long and half as long are the same error.
        short, long = sorted([math.hypot(*each.gradient_norms)] for each in (one, other))
        length = Gap("gradients' length", _distance(long, short), floor.gradient)
        return [*fingerprint_gaps(one, other, floor), length]

    trials = [gaps(replace(own, **vars(n)), own) for own in (mine, theirs) for n in own.nudged]
    found = gaps(mine, theirs)
    noise = [
        math.hypot(*(g.size for g in kind)) / len(kind) ** 0.5
        for kind in zip(*trials, strict=False)
    ]
    return [
        gap._replace(allowed=max(gap.allowed, ROUNDING_FACTOR * size))
        for gap, size in zip(found, noise, strict=False)
    ]


def fingerprint_gaps(mine: Fingerprint, theirs: Fingerprint, tolerance: Tolerance) -> list[Gap]:
    # A loss can be a sum that cancels to about zero, so small ones are compared absolutely.
    loss_gap = abs(mine.loss - theirs.loss) / max(abs(theirs.loss), 1.0)
    gaps = [
        Gap("initial weights", _distance(mine.weights, theirs.weights), tolerance.weights),
        Gap("loss", loss_gap, tolerance.loss),
        Gap("gradients", _distance(mine.gradient, theirs.gradient), tolerance.gradient),
    ]
    if mine.gradient_norms and len(mine.gradient_norms) == len(theirs.gradient_norms):
        floor = tolerance.matters * max(theirs.gradient_norms)
        norms = enumerate(zip(mine.gradient_norms, theirs.gradient_norms, strict=True), start=1)
        sizes = [(_distance([a], [b]), n) for n, (a, b) in norms if b >= floor]
        size, variable = max(sizes, default=(0.0, 1))
        gaps.append(Gap(f"gradient norm of variable {variable}", size, tolerance.gradient))
    return gaps


def _comparable(cells: list[CellRuns]) -> Iterator[dict[CellRuns, Fingerprint]]:
    groups: dict[object, dict[CellRuns, Fingerprint]] = defaultdict(dict)
    for row in cells:
        for step, mark in _steps(row):
            task = row.cell.network, repr(row.counted[0].record.spec.network), row.cell.batch
            groups[task, step].setdefault(row, mark)
    yield from groups.values()


def _steps(row: CellRuns) -> Iterator[tuple[object, Fingerprint]]:
    """Each fingerprint, with what must be equal for another to be comparable."""
    for record in (run.record for run in row.counted):
        if (mark := record.fingerprint) and mark.weights and mark.gradient:
            sketch = mark.batch, len(mark.weights), len(mark.gradient)
            yield (record.spec.data.digest, record.spec.run_seed, sketch), mark


def _plainness(row: CellRuns) -> tuple[object, ...]:
    """Least for the cell with the fewest ways to go wrong."""
    cell = row.cell
    return (
        row.status != "ok",
        _tolerance(row),
        ("generic", "auto", "cudnn", "block").index(cell.rnn_kernel),
        row.replicas != 1,
        cell.framework != "tensorflow",
        cell.jit,
        cell.accumulate != 1,
        cell.checkpointing,
        cell.strategy != "auto",
        cell.loop != "tuned",
        row.shape.kind != "cpu",
    )


def _tolerance(row: CellRuns) -> Tolerance:
    own = TOLERANCES[row.cell.precision]
    return max(own, TOLERANCES["tpu"]) if row.shape.kind == "tpu" else own


def _judge(
    row: CellRuns, mine: Fingerprint, reference: CellRuns, theirs: Fingerprint, name: str
) -> Audit:
    if "tpu" in (row.shape.kind, reference.shape.kind):  # whose rounding no nudge stands for
        mine = replace(mine, nudged=[])
    return judge(mine, theirs, max(_tolerance(row), _tolerance(reference)), name)


def judge(mine: Fingerprint, theirs: Fingerprint, tolerance: Tolerance, name: str) -> Audit:
    """`tolerance` holds unless `mine` has measured what rounding does."""
    gaps = (
        gaps_beyond_rounding(mine, theirs, ROUNDING_FLOOR._replace(weights=tolerance.weights))
        if mine.nudged
        else fingerprint_gaps(mine, theirs, tolerance)
    )
    if is_blunt := bool(mine.nudged) and gaps[-1].allowed >= _BLUNT:
        gaps = [gaps[0], gaps[-1]]
    # Written so that a gap that is not a number fails.
    wide, jump = [gap for gap in gaps if not gap.size <= gap.allowed], _jump(mine)
    unexplained = (
        gap for gap in wide if not (gap.what.startswith("gradient") and gap.size <= jump)
    )
    if gap := next(unexplained, None):
        return Audit(
            "disagrees",
            f"It differs from {name} in its {gap.what}: relative error {gap.size:.2g}, "
            f"where {gap.allowed:.2g} is allowed.",
        )
    if is_blunt or wide:
        return Audit("unknown", "Rounding moves its gradient so far that a fault would not show.")
    errors = ", ".join(f"{gap.what} {gap.size:.1g}" for gap in gaps[1:3])
    return Audit("agrees", f"Relative error against {name}: {errors}.")


def _jump(mark: Fingerprint) -> float:
    """The furthest that a nudge moved the gradient, if that is far beyond what another did.

    It has then flipped a ReLU that weighs much. A few nudges cannot tell how often that happens,
    nor how much of such a move may go into a norm.
    """
    moves = [_distance(each.gradient, mark.gradient) for each in mark.nudged]
    return max(moves) if moves and max(moves) > _UNEVEN * min(moves) else 0.0


def _audits(group: dict[CellRuns, Fingerprint]) -> Iterator[tuple[CellRuns, Audit]]:
    reference = min(group, key=_plainness)
    theirs = group.pop(reference)
    audits = {
        row: _judge(row, mine, reference, theirs, reference.name) for row, mine in group.items()
    }
    yield from audits.items()
    if ally := next((row for row in audits if audits[row].verdict == "agrees"), None):
        yield reference, Audit("agrees", f"It is the reference, and {ally.name} agrees with it.")
    elif audits:
        yield reference, Audit("unknown", "It is the reference, and no other cell agrees with it.")


def _unaudited(row: CellRuns) -> Audit:
    if any(run.record.fingerprint for run in row.counted):
        return Audit("unknown", "No other cell computed the same step.")
    return Audit("unknown", "It has no fingerprint.")


def _distance(mine: list[float], theirs: list[float]) -> float:
    distance, length = math.dist(mine, theirs), math.hypot(*theirs)
    return distance / length if length else math.inf if distance else 0.0
