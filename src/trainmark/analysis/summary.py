"""Each cell's numbers, comparisons and warnings: what every table and figure is drawn from."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median

from trainmark.analysis.audit import audit_cells, audit_commands
from trainmark.analysis.audit_verdict import Audit
from trainmark.analysis.cautions import (
    Caution,
    accuracy_target_of_an_error,
    cautions_for,
    disagreement,
    in_sequence,
    unsettled,
    wide_interval,
)
from trainmark.analysis.grouping import grouped
from trainmark.analysis.labels import Labels
from trainmark.analysis.load import CellRuns, Results
from trainmark.analysis.run import known, positive
from trainmark.analysis.speedup import (
    Speedup,
    are_alike,
    by_way,
    epoch_rate,
    mean_over_rounds,
    scaling_efficiencies,
    throughput,
    way_of,
)
from trainmark.analysis.spending import Pace
from trainmark.analysis.verdicts import Verdicts
from trainmark.machine.cards import card_of
from trainmark.records.manifest import Manifest
from trainmark.records.record import Record
from trainmark.spec.metrics import ACCURACY
from trainmark.stats.intervals import Estimate, mean_and_range

# For records that did not count their backward pass: it takes two products for each forward one.
TRAINING_PASSES = 3
UNLIKE = "timed differently"  # in the place of a speed-up
_NOT_COMPARED = "Such runs are not compared. Run the study again, which times all cells alike."
_BEYOND_PEAK = Caution(
    "It has no MFU, as its FLOPs a second would exceed the peak of its devices.",
    "Check peak_tflops in its profile, and measure again with --config remeasure=true.",
)


@dataclass(frozen=True, eq=False)
class Row:
    """None is "not measured". Losses and accuracies carry their range, the rest an interval."""

    of: CellRuns
    step_ms: Estimate | None
    samples_per_s: Estimate | None
    epoch_s: Estimate | None
    compile_s: Estimate | None
    train_s: Estimate | None
    time_to_target_s: Estimate | None  # among the runs that reached it
    reached: tuple[int, int] | None  # so many runs, of so many
    train_loss: Estimate | None
    loss: Estimate | None
    accuracy: Estimate | None
    speedup: Speedup | None
    scaling: Speedup | None
    audit: Audit
    unequal: bool  # this cell or its baseline disagrees in the audit
    parameters: int | None
    forward_flops: int | None
    flops_per_s: float | None
    ceiling_share: float | None
    peak_memory_mb: float | None
    host_memory_mb: float | None
    device_memory_mb: float | None
    energy_j: float | None
    joules_per_sample: float | None
    price_per_s: float | None
    cautions: list[Caution]
    step_ms_median: Estimate | None = None
    metric: Estimate | None = None
    tokens_per_s: Estimate | None = None
    mfu: float | None = None
    input_wait_share: Estimate | None = None
    resolution: float | None = None
    samples_per_step: float | None = None
    trainable_parameters: int | None = None
    unlike: str = ""  # why it has no speed-up, if its baseline was timed in another way

    @property
    def verdict(self) -> str | None:
        if self.speedup is None:
            return None
        ratio = self.speedup.ratio
        if self.speedup.over is self.of:
            return "baseline"
        if ratio.low is None:
            return "no interval"
        if self.speedup.verdict == "not settled" and not self.of.is_sequential:
            return "no clear difference"
        return self.speedup.verdict

    @property
    def speedup_notes(self) -> list[str]:
        marks = ["a side disagrees in the audit"] if self.unequal else []
        if self.resolution and self.verdict == "same":
            marks.append(f"the same within {100 * self.resolution:g}%")
        marks += ["not settled"] * (self.verdict == "not settled")
        return [*marks, *self.speedup.notes] if self.speedup else [self.unlike] * bool(self.unlike)

    def cost_of(self, seconds: Estimate | None) -> float | None:
        """In the currency of the profile's price."""
        return self.price_per_s * seconds.value if self.price_per_s and seconds else None

    @property
    def reached_target(self) -> str | None:
        if self.reached is None:
            return None
        return "{} of {}".format(*self.reached) if self.reached[0] else "not reached"


@dataclass(frozen=True)
class Summary:
    results: Results
    labels: Labels
    rows: list[Row]
    verdicts: Verdicts

    @property
    def manifest(self) -> Manifest:
        return self.results.manifest

    @property
    def gains(self) -> list[tuple[CellRuns, Speedup]]:
        """Each cell against its baseline."""
        return [(r.of, r.speedup) for r in self.rows if r.speedup and r.speedup.over is not r.of]

    @cached_property
    def rankings(self) -> list[list[Row]]:
        """The settings of a network that can be compared, the fastest first.

        A cell that computes something else is no answer, however fast.
        """
        sound = (r for r in self.rows if r.of.status == "ok" and r.audit.verdict != "disagrees")
        found = []
        for rows in grouped((row.of.cell.network, row) for row in sound).values():
            for alike in by_way(rows, lambda row: row.of):
                rates = {row: -row.samples_per_s.value for row in alike if row.samples_per_s}
                epochs = {r: r.epoch_s.value for r in alike if r.epoch_s and r not in rates}
                found += [sorted(own, key=own.__getitem__) for own in (rates, epochs) if own]
        return found

    @cached_property
    def leads(self) -> list[tuple[CellRuns, Speedup]]:
        """The fastest setting of each ranking against the others. A search judges its own."""
        found = []
        for best, *others in () if self.manifest.search else self.rankings:
            rate = throughput if best.samples_per_s else epoch_rate
            leads = (self.verdicts.lead(best.of, row.of, rate) for row in others)
            found += [(best.of, lead) for lead in leads if lead]
        return found

    @cached_property
    def metric_words(self) -> str:
        """What the rows' metric is called, such as "mean absolute error"."""
        names = {row.of.metric_name for row in self.rows} - {None} or {ACCURACY}
        return self.labels.metric(str(names.pop()) if len(names) == 1 else "metric")


def summarise(results: Results) -> Summary:
    manifest, cells = results.manifest, results.cells
    audits = audit_cells(cells)
    verdicts = Verdicts(cells, manifest)
    audits |= audit_commands(cells, verdicts.baselines)
    scaling = scaling_efficiencies(cells)
    ceilings = _ceilings(results.stored)
    pace = Pace(run.record for of in cells if manifest.auto_repeats for run in of.runs)
    rows = [_row(of, manifest, audits, verdicts, scaling.get(of), ceilings, pace) for of in cells]
    return Summary(results, Labels(manifest.labels, cells), rows, verdicts)


def _row(
    of: CellRuns,
    manifest: Manifest,
    audits: dict[CellRuns, Audit],
    verdicts: Verdicts,
    scaling: Speedup | None,
    ceilings: dict[object, float],
    pace: Pace,
) -> Row:
    def typical(values: Iterable[float | None]) -> Estimate | None:
        return mean_over_rounds(of, measured) if (measured := known(values)) else None

    runs = of.counted
    costs = [run.record.cost for run in runs]
    step_ms = typical(run.step_ms for run in runs)
    samples_per_s = typical(run.samples_per_s for run in runs)
    forward = next((cost.forward_flops for cost in costs if positive(cost.forward_flops)), None)
    counted = known(positive(cost.training_flops) for cost in costs)
    a_sample = fmean(counted) if counted else forward and TRAINING_PASSES * forward
    flops = a_sample * samples_per_s.value if a_sample and samples_per_s else None
    mfu = utilization(flops, of, manifest)
    if beyond_peak := bool(mfu and mfu > 1):
        mfu, flops = None, flops if counted else None
    ceiling = ceilings.get(_ceiling_key(runs[0].record)) if runs else None
    tries = [run.reached_target for run in runs if run.reached_target is not None]
    energy = typical(positive(cost.energy_j) for cost in costs)
    energy_each = typical(
        run.samples and (joules := positive(run.record.cost.energy_j)) and joules / run.samples
        for run in runs
    )
    price = positive(manifest.price_per_hour.get(of.cell.device))
    speedup, baseline = verdicts.speedups[of], verdicts.baselines[of]
    unlike = ""
    if baseline and not speedup and of.status == "ok" and not are_alike(of, baseline):
        unlike = f"It was timed {way_of(of)}, and its baseline {way_of(baseline)}."
    compared = speedup if speedup and speedup.over is not of else None
    sides = (of, compared.over) if compared else ()
    intervals = {"step time": step_ms, "speed-up": compared.ratio if compared else None}
    return Row(
        of=of,
        step_ms=step_ms,
        samples_per_s=samples_per_s,
        epoch_s=typical(run.epoch_s for run in runs),
        compile_s=typical(positive(run.record.timing.compile_s) for run in runs),
        train_s=typical(run.train_s for run in runs),
        time_to_target_s=typical(run.time_to_target_s for run in runs),
        reached=(sum(tries), len(tries)) if tries else None,
        train_loss=_mean(run.train_loss for run in runs),
        loss=_mean(run.loss for run in runs),
        accuracy=_mean(run.accuracy for run in runs),
        metric=_mean(run.metric for run in runs),
        step_ms_median=typical(run.step_ms_median for run in runs),
        tokens_per_s=typical(run.tokens_per_s for run in runs),
        mfu=mfu,
        input_wait_share=_mean(
            run.record.evidence.input_wait_share for run in runs if run.record.evidence
        ),
        speedup=speedup,
        scaling=scaling,
        audit=audits[of],
        unequal=any(audits[side].verdict == "disagrees" for side in sides),
        parameters=next((cost.parameters for cost in costs if positive(cost.parameters)), None),
        trainable_parameters=next(filter(positive, (c.trainable_parameters for c in costs)), None),
        forward_flops=forward,
        flops_per_s=flops,
        ceiling_share=flops / ceiling if flops and ceiling else None,
        peak_memory_mb=_peak(run.peak_memory_mb for run in runs),
        host_memory_mb=_peak(cost.host_memory_mb for cost in costs),
        device_memory_mb=_peak(cost.device_memory_mb for cost in costs),
        energy_j=energy.value if energy else None,
        joules_per_sample=energy_each.value if energy_each else None,
        price_per_s=price and price / 3600,
        cautions=[
            *disagreement(audits[of]),
            *cautions_for(of, 1 if manifest.search else manifest.repeats, manifest.budget_minutes),
            *accuracy_target_of_an_error(of, manifest.target_accuracy),
            *wide_interval(intervals if of.status == "ok" and not of.is_sequential else {}),
            *(in_sequence(of, compared.over) if compared and manifest.interleave else ()),
            *([_BEYOND_PEAK] if beyond_peak else ()),
            *([Caution(unlike, _NOT_COMPARED)] if unlike else ()),
            *unsettled(of, compared, manifest, pace),
        ],
        resolution=verdicts.resolution,
        samples_per_step=fmean(fed)
        if (fed := known(run.samples_per_step for run in runs))
        else None,
        unlike=unlike,
    )


def _mean(values: Iterable[float | None]) -> Estimate | None:
    return mean_and_range(measured) if (measured := known(values)) else None


def _peak(values: Iterable[float | None]) -> float | None:
    return max(known(map(positive, values)), default=None)


def _ceilings(records: list[Record]) -> dict[object, float]:
    """Few runs measure a ceiling, and it serves all that ran like them."""
    measured = (r for r in records if r.status == "ok" and positive(r.cost.ceiling_flops_per_s))
    found = grouped((_ceiling_key(r), r.cost.ceiling_flops_per_s) for r in measured)
    return {key: median(known(values)) for key, values in found.items()}


def _ceiling_key(record: Record) -> object:
    cell = record.spec.cell
    return cell.device, record.spec.shape, cell.precision, cell.framework, record.machine.hardware


def peak_tflops(hardware: str | None, precision: str) -> float | None:
    card = card_of(hardware)
    return card.tflops(precision) if card else None


def utilization(flops_per_s: float | None, of: CellRuns, manifest: Manifest) -> float | None:
    if not flops_per_s or not of.replicas:
        return None
    stated = manifest.peak_tflops.get(of.cell.device, {}).get(of.cell.precision)
    peak = stated or peak_tflops(of.counted[0].record.machine.hardware, of.cell.precision)
    # A node's CPU replicas share its cores.
    devices = of.shape.nodes if of.shape.kind == "cpu" else of.replicas
    return flops_per_s / (peak * 1e12 * devices) if peak else None
