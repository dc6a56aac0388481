"""Whether any cell of a study has become slower, is lost, or computes something else."""

from dataclasses import asdict, dataclass, field, replace
from itertools import compress, product
from typing import Literal

import numpy as np

from trainmark.analysis.audit import audit_against
from trainmark.analysis.audit_verdict import Audit
from trainmark.analysis.evidence import EVIDENCE, software_of
from trainmark.analysis.grouping import distinct, grouped
from trainmark.analysis.labels import status_words
from trainmark.analysis.load import CellRuns, Results
from trainmark.analysis.run import known, observed
from trainmark.analysis.speedup import are_alike, earlier_fault, way_of
from trainmark.records.record import Record
from trainmark.spec.cell import as_typed
from trainmark.spec.errors import UserError
from trainmark.stats.intervals import (
    ERROR,
    Estimate,
    LogMean,
    geometric_mean,
    log_difference,
    log_mean,
)
from trainmark.stats.noise import common_variance, moderated

PASS, REGRESSION, TOO_NOISY = 0, 1, 3
_NOTABLE_DRIFT = 0.02
_SHIFT_ERROR = 0.005  # the share of the error for saying that all cells moved

Verdict = Literal["regression", "lost", "differs", "inconclusive", "pass", "faster", "new"]
Pair = tuple[CellRuns | None, CellRuns | None]
Fact = tuple[str, str]  # its kind and its name


@dataclass(frozen=True)
class Times:
    measure: Literal["step_ms", "epoch_s"]
    old: list[float]
    new: list[float]


@dataclass(frozen=True)
class Compared:
    row: CellRuns  # the new one, if there is one
    old: CellRuns | None
    new: CellRuns | None
    verdict: Verdict
    reason: str = ""
    times: Times | None = None
    ratio: Estimate | None = None  # new time over old
    changes: list[str] = field(default_factory=list)
    audit: Audit | None = None  # of NEW's fingerprints against OLD's


@dataclass(frozen=True)
class Comparison:
    threshold_percent: float
    cells: list[Compared]
    common_shift: float | None  # the ratio by which all cells moved, if they moved together
    notes: list[str]

    @property
    def exit_status(self) -> int:
        verdicts = {cell.verdict for cell in self.cells}
        if verdicts & {"regression", "lost", "differs"}:
            return REGRESSION
        decided = verdicts & {"pass", "faster"} and "inconclusive" not in verdicts
        return PASS if decided else TOO_NOISY


def compare(old: Results, new: Results, threshold_percent: float) -> Comparison:
    if not 0 < threshold_percent < float("inf"):
        raise UserError(f"--threshold {threshold_percent:g}: give a percentage above 0, such as 5.")
    if old.manifest.rehearsal != new.manifest.rehearsal:
        raise UserError("only one of the two is a rehearsal. Compare two full runs of the study.")
    pairs, notes = _without_copies(_matched(old.cells, new.cells))
    times = [_times(*pair) for pair in pairs]
    limit = 1 + threshold_percent / 100
    cells = [
        _audited(_judged(*pair, each, together, limit))
        for pair, each, together in zip(pairs, times, _together(times), strict=True)
    ]
    for side, results in (("OLD", old), ("NEW", new)):
        notes += [f"In {side}, {problem}" for problem in results.problems]
    return Comparison(threshold_percent, cells, _common_shift(cells), notes)


def _is_ok(row: CellRuns | None) -> bool:
    return row is not None and row.status == "ok"


def _matched(old: list[CellRuns], new: list[CellRuns]) -> list[Pair]:
    """By axes. Where a cell has several rows, the most alike are matched first."""
    olds, news = (grouped((row.cell, row) for row in rows) for rows in (old, new))
    pairs: list[Pair] = []
    for cell in olds | news:
        found = _most_alike(olds[cell], news[cell])
        # Runs that OLD also holds, timed in another way, are no cell that NEW has lost.
        kept = {(old.key, old.hardware) for old, new in found if old and new}
        pairs += [(o, n) for o, n in found if n or (o and (o.key, o.hardware) not in kept)]
    return [pair for pair in pairs if any(map(_is_ok, pair))]


def _most_alike(old: list[CellRuns], new: list[CellRuns]) -> list[Pair]:
    """Each pass asks less of a pair than the one before, and gives up the last trait first."""
    traits = {row: (row.imported, row.hardware, way_of(row), row.key) for row in [*old, *new]}
    pairs: list[Pair] = []
    for asked in product([True, False], repeat=4):
        if not (old and new):
            break
        kind = {row: tuple(compress(own, asked)) for row, own in traits.items()}
        waiting = grouped((kind[row], row) for row in reversed(new))
        found = {row: waiting[kind[row]].pop() for row in old if waiting[kind[row]]}
        taken = set(found.values())
        old, new = (
            [row for row in old if row not in found],
            [row for row in new if row not in taken],
        )
        pairs += found.items()
    return [*pairs, *((row, None) for row in old), *((None, row) for row in new)]


def _without_copies(pairs: list[Pair]) -> tuple[list[Pair], list[str]]:
    """A history imported into both folders is no mistake, but says nothing either."""
    kept: list[Pair] = []
    notes: list[str] = []
    for old, new in pairs:
        earlier = {run.record.id: run.record for run in old.counted} if old else {}
        if not new or all(earlier.get(run.record.id) != run.record for run in new.counted):
            kept.append((old, new))
        elif new.imported and len(notes) + 1 < len(pairs):
            notes.append(f"{new.name} is left out: the same history is imported into both.")
        else:
            raise UserError(
                f"both folders hold the same records of {new.name}, which cannot differ from "
                "themselves. Measure NEW afresh, with --config results=ANOTHER_FOLDER, or with "
                "--config remeasure=true in a copy."
            )
    return kept, notes


def _times(old: CellRuns | None, new: CellRuns | None) -> Times | None:
    """An imported history has only epochs, which may include evaluation, so it needs its like."""
    if not (old and new and _is_ok(old) and _is_ok(new)) or old.imported != new.imported:
        return None
    if _unlike(old, new):
        return None
    measure: Literal["step_ms", "epoch_s"] = "epoch_s" if old.imported else "step_ms"
    before, after = (known(getattr(run, measure) for run in row.counted) for row in (old, new))
    return Times(measure, before, after) if before and after else None


def _unlike(old: CellRuns, new: CellRuns) -> str | None:
    if not are_alike(old, new):
        return f"In OLD it was timed {way_of(old)}. In NEW it was timed {way_of(new)}."
    before, after = earlier_fault(old), earlier_fault(new)
    if before != after:
        return f"Measure {'OLD' if before else 'NEW'} again. {before or after}"
    return None


def _together(times: list[Times | None]) -> list[Estimate | None]:
    """Each cell's ratio, with an interval such that all hold at once (Bonferroni)."""
    sides = {
        n: (log_mean(each.new), log_mean(each.old))
        for n, each in enumerate(times)
        if each and min(len(each.old), len(each.new)) > 1
    }
    error = ERROR
    if len(sides) > 1:
        values, freedoms = np.array([side.variance for two in sides.values() for side in two]).T
        common, freedom = common_variance(values, freedoms, len(values)), freedoms.sum()

        def pooled(side: LogMean) -> LogMean:
            others = freedom - side.variance.freedom
            return replace(side, pooled=moderated(side.variance, common, others))

        sides = {n: (pooled(new), pooled(old)) for n, (new, old) in sides.items()}
        error = (ERROR - _SHIFT_ERROR) / len(sides)
    ratios = {n: log_difference(*two).interval(error) for n, two in sides.items()}
    return [ratios.get(n) for n in range(len(times))]


def _audited(cell: Compared) -> Compared:
    """However fast it has become, a cell that computes something else has failed."""
    if not (cell.old and cell.new and _is_ok(cell.old) and _is_ok(cell.new)):
        return cell
    audit = audit_against(cell.new, cell.old, "OLD")
    if audit.verdict != "disagrees":
        return replace(cell, audit=audit)
    reason = f"It no longer computes the same step. {audit.detail}"
    return replace(cell, verdict="differs", reason=reason, audit=audit)


def _judged(
    old: CellRuns | None,
    new: CellRuns | None,
    times: Times | None,
    together: Estimate | None,
    limit: float,
) -> Compared:
    row = new or old
    assert row is not None
    if old is None or not _is_ok(old):
        return Compared(row, old, new, "new", _absence(old, "OLD"))
    if new is None or not _is_ok(new):
        found = changes(old, new) if new else []
        return Compared(row, old, new, "lost", _absence(new, "NEW"), changes=found)
    if times is None:
        reason = _unlike(old, new) or "The two sides have no timing of the same kind."
        return Compared(row, old, new, "inconclusive", reason, changes=changes(old, new))
    ratio = log_difference(log_mean(times.new), log_mean(times.old)).interval()
    verdict, reason = _verdict(ratio, together, limit)
    return Compared(row, old, new, verdict, reason, times, ratio, changes(old, new))


def _verdict(ratio: Estimate, together: Estimate | None, limit: float) -> tuple[Verdict, str]:
    """Any one cell can raise the alarm, so an alarm needs the interval that allows for them all.

    A pass needs no such allowance: every cell must pass, so more cells only make it harder.
    """
    if ratio.low is None or ratio.high is None or together is None:
        return "inconclusive", "One run gives no interval."
    if ratio.high <= limit:
        return "faster" if ratio.high < 1 and together.excludes(1) else "pass", ""
    if ratio.low <= limit:
        return "inconclusive", "Its interval includes the threshold."
    if (together.low or 0) <= limit:
        return "inconclusive", "It looks slower, but one of so many cells may do so by chance."
    return "regression", ""


def _absence(row: CellRuns | None, side: str) -> str:
    if row is None:
        return f"It is not in {side}."
    return f"Its status in {side}: {status_words(row.status)}. {row.reason}".strip()


def _common_shift(cells: list[Compared]) -> float | None:
    ratios = [cell.ratio.value for cell in cells if cell.ratio]
    if len(ratios) < 2 or min(ratios) <= 1 <= max(ratios):
        return None
    shift = geometric_mean(ratios, 1 - _SHIFT_ERROR)
    return shift.value if shift.excludes(1) and abs(shift.value - 1) > _NOTABLE_DRIFT else None


def changes(old: CellRuns, new: CellRuns) -> list[str]:
    """Such as "software, keras: 3.16.0 -> 3.17.0"."""
    before, after = _facts(old), _facts(new)
    # A run that crashed early saw little, which does not mean that anything is gone.
    facts = before | after if new.status == "ok" else [fact for fact in before if fact in after]
    return [
        f"{', '.join(fact)}: {before.get(fact, 'none')} -> {after.get(fact, 'none')}"
        for fact in facts
        if before.get(fact) != after.get(fact)
    ]


def _facts(row: CellRuns) -> dict[Fact, str]:
    seen = distinct(_facts_of(run.record) for run in row.counted)
    facts = {fact: " / ".join(values) for fact, values in seen.items()}
    for column in EVIDENCE:
        if value := observed(row.counted, column):
            facts["evidence", column.removeprefix("ran_")] = value
    return facts


def _facts_of(record: Record) -> dict[Fact, str]:
    machine, spec = record.machine, record.spec
    training = asdict(spec.training)
    optimizer = {f"optimizer.{name}": value for name, value in training.pop("optimizer").items()}
    groups: dict[str, dict[str, object]] = {
        "software": {**software_of(record), **machine.settings},
        "hardware": {"model": machine.hardware, "cpu": machine.cpu, "host": machine.host},
        "profile": asdict(spec.shape),
        "settings": {
            **training,
            **optimizer,
            "seed": spec.seed,
            "data": f"{spec.data.name} ({spec.data.digest[:8]})",
            "network source": spec.network.digest and spec.network.digest[:8],
            "network args": spec.network.args or None,
            "model": spec.network.model,
            "pretrained": spec.network.pretrained,
            "task": spec.network.task,
            "pixels": spec.network.pixels,
            "lora": None if spec.network.lora is None else dict(sorted(spec.network.lora.items())),
            "loss": spec.network.loss,
            "metric": spec.network.metric,
            "parameters": record.cost.parameters,
        },
    }
    facts = {(kind, name): value for kind in groups for name, value in groups[kind].items()}
    return {fact: as_typed(value) for fact, value in facts.items() if value is not None}
