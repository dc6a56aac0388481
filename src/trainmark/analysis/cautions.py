"""Reasons to doubt a cell's numbers. Each check answers one question and says what to do."""

import re
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from statistics import median

from trainmark.analysis.audit_verdict import Audit
from trainmark.analysis.evidence import differences, software_of
from trainmark.analysis.grouping import grouped
from trainmark.analysis.load import CellRuns
from trainmark.analysis.run import Run, known, window_step_s
from trainmark.analysis.speedup import Speedup
from trainmark.analysis.spending import Pace, duration_words
from trainmark.records.faults import fault_of
from trainmark.records.manifest import Manifest
from trainmark.records.record import UNFINISHED, Record
from trainmark.spec.metrics import direction_of
from trainmark.spec.run import left_out_of
from trainmark.stats import sequential
from trainmark.stats.intervals import MOST_REPEATS, Estimate, repeats_needed
from trainmark.stats.rounding import rounded

STEAL_SHARE = 0.02
OTHER_CPU_SHARE = 0.10
INPUT_WAIT_SHARE = 0.10
DRIFT = 0.10
UNEVEN = 0.10
WIDE_MARGIN = 0.10
# What a machine may drift by between runs that do not take turns.
_DRIFT_BETWEEN_RUNS = 0.10
_RUNS = re.compile(r" in \d+ of \d+ runs")
_AGAIN = "measure again with --config remeasure=true."
_FEED_FASTER = "Keep the data on a fast local disk, or raise device_data_mb if it fits the device."


@dataclass(frozen=True)
class Caution:
    finding: str
    advice: str = ""  # the same for all cells, so that a report says it once
    # The share by which it may have moved the cell's time. None if no number bounds its harm.
    reach: float | None = None
    worst: float = 0.0  # the figure in the finding, where one cell's can speak for several
    is_of_the_machine: bool = False
    is_a_symptom: bool = False  # which a busy machine would explain

    @property
    def cause(self) -> str:
        """A worker's warning holds its own advice."""
        return self.advice or re.sub(r"[\d.,]+", "", self.finding)

    @property
    def of_any_cell(self) -> str:
        return _RUNS.sub("", self.finding)

    def __str__(self) -> str:
        return f"{self.finding} {self.advice}".strip()


def cautions_for(
    row: CellRuns,
    repeats: int,
    budget_minutes: float | None = None,
    *,
    about_the_steps: bool = True,
) -> list[Caution]:
    found = [*_about_the_records(row), *_about_the_machine(row)]
    found += _about_the_steps(row) if about_the_steps else ()
    done = len({run.record.spec.repeat for run in row.runs})
    if row.status == "ok" and not row.imported and done < repeats:
        advice = "Run the same command again to finish the study."
        advice += " If its budget is spent, raise budget_minutes." if budget_minutes else ""
        found.append(Caution(f"Only {done} of {repeats} repeats have run.", advice))
    return found


def disagreement(audit: Audit) -> Iterator[Caution]:
    if audit.verdict == "disagrees":
        advice = "The two do not compute the same thing: find out why before you use a speed-up."
        yield Caution(audit.detail, advice)


def in_sequence(row: CellRuns, baseline: CellRuns) -> Iterator[Caution]:
    shared = {run.record.launch.turns for run in baseline.counted} - {None}
    if alone := [run for run in row.counted if run.record.launch.turns not in shared]:
        yield Caution(
            f"It ran in sequence with its baseline{_in(alone, row)}, and not in turns.",
            "Runs take turns only if they are started together, on the same hardware, and fit in "
            "memory together. Otherwise the machine's drift stays in the speed-up.",
            reach=_DRIFT_BETWEEN_RUNS * len(alone) / len(row.counted),
        )


def accuracy_target_of_an_error(row: CellRuns, target_accuracy: float | None) -> Iterator[Caution]:
    if target_accuracy is not None and direction_of(row.metric_name) == "below":
        yield Caution(
            f"Less {row.metric_name} is better, so the target is {target_accuracy:g} or below.",
            "To say so, write `target: {metric: VALUE, direction: below}` for target_accuracy.",
        )


def wide_interval(estimates: dict[str, Estimate | None]) -> Iterator[Caution]:
    """Speaks of the widest only, as more repeats narrow them all. Verdicts allow for it."""
    margins = {name: e.margin for name, e in estimates.items() if e and e.margin}
    widest = max(margins, key=lambda name: margins[name], default="")
    if (estimate := estimates.get(widest)) and margins[widest] > WIDE_MARGIN:
        margin, needed = margins[widest], repeats_needed(estimate)
        width = f"{margin:.0%}" if margin < 1 else f"a factor of {rounded(1 + margin, 2)}"
        count = f"more than {MOST_REPEATS}" if needed == MOST_REPEATS else f"about {needed}"
        yield Caution(
            f"Its {widest} is uncertain by {width}; {count} repeats would reach 5%.",
            "Raise repeats, or measure on a quieter machine.",
            reach=0,
        )


def unsettled(
    row: CellRuns, gain: Speedup | None, manifest: Manifest, pace: Pace
) -> Iterator[Caution]:
    """A search leaves its losers unsettled on purpose."""
    resolution = manifest.resolution
    if not (manifest.auto_repeats and resolution and row.status == "ok") or manifest.search:
        return
    advice = "Raise budget_minutes or resolution, or set `interleave: true`, and run it again."
    if gain and gain.ratio.margin and sequential.verdict(gain.ratio, resolution) == "not settled":
        ratio, sides, what = gain.ratio, [row, gain.over], "speed-up"
        needed = sequential.rounds_to_settle(ratio, resolution)
    elif not manifest.baseline and (times := known(run.step_ms for run in row.counted)):
        own = sequential.estimate(times)
        if not own.margin or own.margin <= resolution:
            return
        ratio, sides, what = own.times(1 / own.value), [row], "step time"
        needed = sequential.rounds_to_settle(ratio, resolution)
    else:
        return
    more = max(1, (needed or sequential.LAST_LOOK) - ratio.n)
    time = duration_words(more * pace.seconds(side.counted[0].record.spec for side in sides))
    yield Caution(
        f"Its {what} is not settled after {ratio.n} rounds; that would take "
        f"{'about' if needed else 'over'} {more} more, or {time}.",
        advice,
        reach=0,
    )


def reason_and_log(record: Record) -> str:
    log = record.launch.log
    if log and record.status in UNFINISHED and log not in record.reason:
        return f"{record.reason} See {log}.".strip()
    return record.reason


def _about_the_records(row: CellRuns) -> Iterator[Caution]:
    outcomes = grouped((run.record.status, run.record) for run in row.runs)
    for status, records in outcomes.items():
        if status != row.status:
            reason = reason_and_log(records[-1])
            yield Caution(
                f"{len(records)} of {len(row.runs)} runs ended as {status}. {reason}".strip(),
                "The cell's numbers leave such runs out; runs.csv lists them.",
            )
    yield from map(Caution, dict.fromkeys(text for run in row.runs for text in run.record.warnings))
    for finding in left_out_of(row.runs[-1].record.spec.data) if row.runs else ():
        yield Caution(finding, "A network gets one array of inputs, and is tested on one split.")
    for fault in dict.fromkeys(filter(None, (fault_of(run.record) for run in row.counted))):
        yield Caution(fault, "Run the study again, and such runs are replaced.")
    if row.imported:
        advice = "Its axes are as stated at import; run the cell to have them checked."
        yield Caution("It is imported, with no evidence of what ran.", advice)
    if runs := [run for run in row.counted if run.record.timing.window_s and not run.step_ms]:
        yield Caution(
            f"The stored step time is impossible{_in(runs, row)}, and is left out.",
            f"Check whether the record was edited, and {_AGAIN}",
        )
    if changed := differences(software_of(run.record) for run in row.counted):
        yield Caution(
            f"Its runs used different software: {'; '.join(changed)}.",
            f"To have them alike, {_AGAIN}",
        )


def _about_the_machine(row: CellRuns) -> Iterator[Caution]:
    seen = [run.record.disturbance for run in row.counted]
    others = _above(OTHER_CPU_SHARE, (each.other_cpu_share for each in seen))
    if shares := _above(STEAL_SHARE, (each.steal_share for each in seen)):
        yield Caution(
            f"The hypervisor stole up to {max(shares):.0%} of the CPU time{_in(shares, row)}.",
            f"Use a machine with cores of its own, and {_AGAIN}",
            _reach(shares, row),
            max(shares),
            is_of_the_machine=True,
            is_a_symptom=sum(others) > sum(shares),  # a full guest loses more to its hypervisor
        )
    if shares := others:
        yield Caution(
            f"Other processes used up to {max(shares):.0%} of the CPU{_in(shares, row)}.",
            f"Stop them or ask for an exclusive node, and {_AGAIN}",
            _reach(shares, row),
            max(shares),
            is_of_the_machine=True,
        )
    if counts := _above(0, (each.other_gpu_processes for each in seen)):
        yield Caution(
            f"Other processes held the GPU{_in(counts, row)}.",
            f"Find them with nvidia-smi, stop them, and {_AGAIN}",
            worst=max(counts),
            is_of_the_machine=True,
        )
    if throttled := [each.throttling for each in seen if each.throttling]:
        causes = ", ".join(sorted({cause for why in throttled for cause in why}))
        yield Caution(
            f"The GPU was throttled ({causes}){_in(throttled, row)}.",
            "Check its cooling and power limit, unless that is how it runs in practice.",
            is_of_the_machine=True,
        )


def _about_the_steps(row: CellRuns) -> Iterator[Caution]:
    if drifts := _above(DRIFT, map(_drift, row.counted)):
        yield Caution(
            f"The step time had not settled{_in(drifts, row)}: it moved by up to "
            f"{max(drifts):.0%} between start and end.",
            "So step_ms may part from step_ms_median. Raise warmup_steps or train for longer, and "
            "check what else the machine was doing.",
            _reach(drifts, row) / 2,  # the mean lies between the start and the end
            max(drifts),
            is_a_symptom=True,
        )
    settled = (run for run in row.counted if (_drift(run) or 0) <= DRIFT)
    pairs = [(run.step_ms, run.step_ms_median) for run in settled]
    ratios = [mean / middle for mean, middle in pairs if mean and middle]
    if uneven := [ratio for ratio in ratios if round(abs(ratio - 1), 2) > UNEVEN]:
        yield Caution(
            f"Its steps were uneven{_in(uneven, row)}: at worst, their mean was "
            f"{max(uneven, key=lambda ratio: abs(ratio - 1)):.2f} times the median window.",
            "step_ms counts every stall, and step_ms_median does not. If the model does not "
            "pause by itself, look for other work on the machine.",
            _reach([abs(ratio - 1) for ratio in uneven], row),
            max(abs(ratio - 1) for ratio in uneven),
            is_a_symptom=True,
        )
    if runs := [run for run in row.counted if run.record.timing.suspended_at_steps]:
        yield Caution(
            f"It was stopped and continued{_in(runs, row)}.",
            "The time for which it was suspended is in no timing.",
            reach=0,
        )
    seen = (run.record.evidence for run in row.counted)
    if shares := _above(INPUT_WAIT_SHARE, (each.input_wait_share for each in seen if each)):
        yield Caution(
            f"It spent up to {max(shares):.0%} of its time waiting for input.",
            "Give the script's loader more workers, or less to do for each batch."
            if row.counted[0].record.spec.network.command
            else _FEED_FASTER,
            _reach(shares, row),
            max(shares),
        )
    if runs := [run for run in row.counted if run.record.timing.resumed_at_steps]:
        yield Caution(
            f"It was resumed from a checkpoint{_in(runs, row)}.",
            "The down time is in no timing, but the parts ran in different processes: "
            "if that matters, " + _AGAIN,
            reach=_DRIFT_BETWEEN_RUNS * len(runs) / len(row.counted),
        )


def _drift(run: Run) -> float | None:
    """How far the last third of the windows lies from the first, if not by mere scatter."""
    times = window_step_s(run.record)
    third = len(times) // 3
    if third < 2 or not run.step_ms:
        return None
    quick, slow = sorted((sorted(times[:third]), sorted(times[-third:])), key=median)
    quartiles_overlap = quick[-1 - third // 4] >= slow[third // 4]
    return None if quartiles_overlap or not quick[0] else median(slow) / median(quick) - 1


def _above(limit: float, values: Iterable[float | None]) -> list[float]:
    return [value for value in known(values) if value > limit]


def _reach(shares: list[float], row: CellRuns) -> float:
    """A cell's time is a mean, so one disturbed run among many moves it little."""
    return sum(shares) / len(row.counted)


def _in(runs: Sized, row: CellRuns) -> str:
    return f" in {len(runs)} of {len(row.counted)} runs" if len(row.counted) > 1 else ""
