"""The quantities that get a figure wherever a study measured them."""

from collections.abc import Callable
from dataclasses import dataclass

from trainmark.analysis.labels import status_words
from trainmark.analysis.summary import UNLIKE, Row
from trainmark.report.figures.canvas import Scale, needs_log, scale_for
from trainmark.stats.intervals import Estimate

_INTERVALS = "Whiskers are 95% intervals over runs; one run has none."
UNEQUAL = "! This cell or its baseline disagrees in the equivalence audit."
CUT = "Whiskers that reach the edge go on beyond it."


@dataclass(frozen=True)
class Quantity:
    name: str
    label: str
    caption: str
    read: Callable[[Row], Estimate | None]
    applies: Callable[[Row], bool] = lambda row: True
    lacking: Callable[[Row], str | None] = lambda row: None  # why an ok cell has no value
    unequal: Callable[[Row], bool] = lambda row: row.audit.verdict == "disagrees"
    reference: float | None = None  # drawn as a line
    always_log: bool = False
    from_zero: bool = True
    is_share: bool = False  # it cannot pass 1

    def value(self, row: Row) -> Estimate | None:
        """Only an ok cell has one to compare."""
        return self.read(row) if row.of.status == "ok" else None

    def gap(self, row: Row) -> str | None:
        """The words that stand in for a missing value."""
        if row.of.status != "ok":
            return status_words(row.of.status)
        return None if self.read(row) else self.lacking(row)

    def tells(self, row: Row) -> bool:
        """A baseline's speed-up over itself does not, so a panel of those is not drawn."""
        return self.name != SPEEDUP.name or row.verdict != "baseline"

    def rows(self, rows: list[Row]) -> list[Row]:
        """Those to draw or to mark; none if there is nothing but gaps."""
        shown = [row for row in rows if self.applies(row) and (self.value(row) or self.gap(row))]
        return shown if any(map(self.value, shown)) else []

    def scales(self, panels: list[list[Estimate]]) -> list[Scale]:
        """One for each panel's values. All are logarithmic, or none."""
        wide = any(needs_log(estimate.value for estimate in panel) for panel in panels)
        log = self.always_log or (self.from_zero and wide)
        line = [Estimate(self.reference)] if self.reference else []
        scales = (scale_for(panel + line or [Estimate(1)], log, self.from_zero) for panel in panels)
        return [scale.up_to_one() if self.is_share else scale for scale in scales]


def _could_scale(row: Row) -> bool:
    """A TPU is used whole, so nothing is missing if it has no single replica to compare with."""
    return row.of.shape.meant_kind != "tpu" and row.of.shape.total_replicas != 1


def _exact(value: float | None) -> Estimate | None:
    return None if value is None else Estimate(value)


THROUGHPUT = Quantity(
    "throughput",
    "Throughput (samples/s)",
    f"Training throughput; higher is better. {_INTERVALS}",
    lambda row: row.samples_per_s,
)
TOKENS = Quantity(
    "tokens",
    "Throughput (tokens/s)",
    f"Tokens trained on in a second; higher is better. {_INTERVALS}",
    lambda row: row.tokens_per_s,
)
STEP_TIME = Quantity(
    "step-time",
    "Step time (ms)",
    f"Time for one training step, once compiled and warm. {_INTERVALS}",
    lambda row: row.step_ms,
)
EPOCH_TIME = Quantity(
    "epoch-time",
    "Time per epoch (s)",
    f"Time for one whole epoch, without compilation. {_INTERVALS}",
    lambda row: row.epoch_s,
)
SPEEDUP = Quantity(
    "speedup",
    "Speed-up",
    "Speed-up over the baseline, paired by round. Whiskers are 95% intervals, widened for the "
    "number of comparisons. Where one crosses the dashed line, no difference is shown.",
    lambda row: row.speedup.ratio if row.speedup else None,
    lacking=lambda row: UNLIKE if row.unlike else "no baseline",
    unequal=lambda row: row.unequal,
    reference=1.0,
    always_log=True,
)
SCALING = Quantity(
    "scaling",
    "Scaling efficiency (1 is ideal)",
    "Speed-up over one replica of the same hardware, divided by the number of replicas; 1 is "
    f"ideal. Logical CPU replicas share the same cores, so they cannot reach it. {_INTERVALS}",
    lambda row: row.scaling.ratio if row.scaling else None,
    applies=lambda row: (
        not row.of.cell.replica_batch and (row.scaling is not None or _could_scale(row))
    ),
    lacking=lambda row: "no baseline",
    reference=1.0,
)
WEAK_SCALING = Quantity(
    "weak-scaling",
    "Weak scaling efficiency",
    "Each replica's throughput over that of one replica alone, with the same batch on each; 1 is "
    f"ideal. Logical CPU replicas share the same cores, so they cannot reach it. {_INTERVALS}",
    lambda row: row.scaling.ratio if row.scaling else Estimate(1) if row.of.replicas == 1 else None,
    applies=lambda row: bool(row.of.cell.replica_batch),
    lacking=lambda row: "no baseline",
    reference=1.0,
)
ACCURACY = Quantity(
    "accuracy",
    "Test accuracy",
    "Final accuracy on the test split: the mean of the runs, with whiskers over their range.",
    lambda row: row.metric,
    from_zero=False,
    is_share=True,
)
TIME_TO_TARGET = Quantity(
    "time-to-target",
    "Time to target (s)",
    "Training time until the first epoch that ends with the target reached, among the "
    f"runs that got there. {_INTERVALS}",
    lambda row: row.time_to_target_s,
    lacking=lambda row: row.reached_target,
)
MEMORY = Quantity(
    "memory",
    "Peak memory (MB)",
    "Peak memory of the fullest accelerator, or of the process on a CPU; the most of any run.",
    lambda row: _exact(row.peak_memory_mb),
)
ENERGY = Quantity(
    "energy",
    "Energy per sample (mJ)",
    "Energy that the GPUs drew for each sample trained on.",
    lambda row: _exact(row.joules_per_sample and row.joules_per_sample * 1000),
    applies=lambda row: row.of.shape.kind == "gpu",
)
COMPILE_TIME = Quantity(
    "compile-time",
    "Time (s)",
    f"Compilation, paid once a process, beside the steady time of all its training. {_INTERVALS}",
    lambda row: row.train_s if row.compile_s else None,
)
KERNELS = Quantity(
    "kernels",
    STEP_TIME.label,
    f"Step time beside the RNN kernel that the profiler saw run. {_INTERVALS}",
    STEP_TIME.read,
)
