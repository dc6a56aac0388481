"""A record: the raw values that one process measured. Everything else is derived from these.

None means "not measured" or "could not be observed", never zero and never a pass. A new field
needs a default, so that older records open. The worker reads this module: standard library only.
"""

import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from trainmark.records.first_steps import FirstSteps
from trainmark.records.split import Split
from trainmark.spec.run import RunSpec

FORMAT = 1
# Each later format has more in the spec. It is written only where the spec uses any of that.
NEWEST_FORMAT = 3
# Of the way of measuring. It goes up with each release that adds to records/faults.py.
REVISION = 1

Status = Literal["ok", "oom", "diverged", "skipped", "unsupported", "invalid", "failed", "timeout"]
UNFINISHED: frozenset[Status] = frozenset({"failed", "timeout"})
# The reason in the draft of a run that is under way, which stands if the run is killed.
CUT_OFF = "The run was cut off before it ended."


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def new_id() -> str:
    return uuid.uuid4().hex[:12]


@dataclass(frozen=True)
class Timing:
    """A window is a stretch of steps with a device sync at each end, and inside only at the
    end of a very short epoch. One in which the process was suspended is left out."""

    compile_s: float | None = None
    warmup_s: float | None = None
    warmup_steps: int | None = None
    window_steps: list[int] = field(default_factory=list)
    window_s: list[float] = field(default_factory=list)
    resumed_at_steps: list[int] = field(default_factory=list)
    suspended_at_steps: list[int] = field(default_factory=list)
    in_turns: bool | None = None  # its windows were cut as turns, even if it ran alone
    least_s: float | None = None  # the study's `timed_seconds`
    # What a command's model was fed in each window, over all ranks. None was not counted.
    window_samples: list[float | None] = field(default_factory=list)
    window_tokens: list[float | None] = field(default_factory=list)


@dataclass(frozen=True)
class History:
    """Columns of equal length, one entry an epoch. The last epoch may have fewer `steps`.

    `epoch_s` excludes evaluation. `loss` and `accuracy` are means over the epoch's steps; the
    `val_` columns are from the test split after it. A value that is not finite is None.
    """

    steps: list[int | None] = field(default_factory=list)
    epoch_s: list[float | None] = field(default_factory=list)
    learning_rate: list[float | None] = field(default_factory=list)
    loss: list[float | None] = field(default_factory=list)
    accuracy: list[float | None] = field(default_factory=list)
    val_loss: list[float | None] = field(default_factory=list)
    val_accuracy: list[float | None] = field(default_factory=list)


@dataclass(frozen=True)
class Curve:
    """For runs counted in steps: the mean training loss since the point before, at each `step`."""

    step: list[int] = field(default_factory=list)
    loss: list[float | None] = field(default_factory=list)


@dataclass(frozen=True)
class Evidence:
    """What executed, observed outside the timed windows."""

    devices: list[str] | None = None  # of the heavy ops, such as "GPU:0"
    replicas: int | None = None
    strategy: str | None = None  # "none", or the strategy's class
    collective: str | None = None  # "none", or the op that reduced the gradients
    compiled: bool | None = None  # by XLA, or by torch.compile
    compute_type: str | None = None  # of the heavy ops: float32, tf32, bfloat16 or float16
    rnn_kernel: str | None = None  # cudnn, generic, block, onednn, or "none" without an RNN
    feed: str | None = None  # the data was held on the "device", on the "host", or "streamed"
    input_wait_share: float | None = None
    replica_masks: str | None = None  # of dropout: "different", "same", or "none" to compare
    replicas_agree: bool | None = None  # on their weights at the end
    top_ops: dict[str, float] = field(default_factory=dict)  # share of all op time
    transport: str | None = None  # of the all-reduce: nccl, "nccl IB", grpc, ici, local or "none"
    replica_batches: list[int] | None = None  # the samples that each replica of a node got a step
    to_device_bytes: int | None = None  # a step, from the host to all accelerators of a node
    to_host_bytes: int | None = None
    data_copied_by: str | None = None  # the op that moved resident data over the bus, or "none"
    native: bool = False  # no Keras was involved
    attention: str | None = None  # flash, efficient, cudnn, math, eager, or "none"
    graph_breaks: int | None = None  # where torch.compile had to split the step
    recompiles: int | None = None  # while it was timed
    parameter_type: str | None = None
    parameter_shares: list[float] | None = None  # of all parameters, that each rank holds
    micro_batches: int | None = None  # passes through the model a step
    recomputed_blocks: int | None = None  # that ran again in the backward pass
    cuda_graphs: bool | None = None  # whether the steps were replayed from CUDA graphs


@dataclass(frozen=True)
class Nudged:
    """A fingerprint's step again, from weights that differ by no more than rounding."""

    loss: float
    gradient: list[float]
    gradient_norms: list[float]


@dataclass(frozen=True)
class Fingerprint:
    """One real training step on a fixed batch from the initial weights, with dropout off.

    A sketch keeps distances: |sketch(a) - sketch(b)| is about |a - b|.
    """

    batch: str  # digest of the samples; only fingerprints with the same one are comparable
    weights: list[float]  # sketch of the initial weights
    loss: float
    gradient: list[float]  # sketch of all gradients
    gradient_norms: list[float]  # one a trainable variable
    nudged: list[Nudged] = field(default_factory=list)  # in bfloat16


@dataclass(frozen=True)
class Drift:
    """How far two trainings from the same start on the same batches came apart, relatively."""

    loss: float  # at the worst step
    metric: float  # on average
    updates: float  # the change of all weights by the end


@dataclass(frozen=True)
class Replay:
    """The first steps again: the tuned loop against Keras's `fit`, and against itself."""

    steps: int
    from_fit: Drift
    by_rounding: Drift


@dataclass(frozen=True)
class Watched:
    """What was learned by watching a command."""

    step: str = ""  # what ended its steps: "updates", "batches" of `timed`, or those of "fit"
    commit: str | None = None  # of the user's repository, with `-dirty` if it had changes
    files: list[str] = field(default_factory=list)  # of the user's, that it read
    digest: str = ""  # of those
    first_steps: list[FirstSteps] = field(default_factory=list)  # as it is, and nudged
    unaudited: str = ""  # why there are none


@dataclass(frozen=True)
class Cost:
    parameters: int | None = None
    forward_flops: int | None = None  # a sample, in matrix products; a multiply-add is two
    ceiling_flops_per_s: float | None = None  # one large matmul on each replica, summed
    host_memory_mb: float | None = None  # peak
    device_memory_mb: float | None = None  # peak, on the fullest accelerator
    energy_j: float | None = None  # of the GPUs during training, without evaluation
    tokens: float | None = None  # in a sample that was trained on, on average, without padding
    reduced_bytes: int | None = None  # a step, by the all-reduce workload
    training_flops: int | None = None  # a sample, of the forward and backward passes that ran
    trainable_parameters: int | None = None


@dataclass(frozen=True)
class Disturbance:
    """During training. Shares are of the time of the cores that the run could use."""

    steal_share: float | None = None
    other_cpu_share: float | None = None
    other_gpu_processes: int | None = None
    throttling: list[str] | None = None
    # Each of the GPU that was worst off, on average over the windows.
    gpu_clock_mhz: float | None = None
    gpu_power_limit_w: float | None = None
    gpu_temperature_c: float | None = None
    gpu_link_width: float | None = None


@dataclass(frozen=True)
class Machine:
    """What the worker found around it: an allow-list, never a dump of the environment."""

    hardware: str | None = None  # the model of what trained: the GPU, TPU or CPU
    cpu: str | None = None
    host: str | None = None
    threads: int | None = None
    software: dict[str, str] = field(default_factory=dict)  # name -> version
    settings: dict[str, str] = field(default_factory=dict)  # thread pools, allocator and such
    gpu_uuid: str | None = None  # of this node's, with spaces between several

    @property
    def node(self) -> str | None:
        """By SLURM's name for it, where it has one."""
        return self.host


@dataclass(frozen=True)
class Launch:
    """What the launcher knows of the run."""

    invocation: str | None = None  # shared by the runs that one command started
    runtime: str | None = None
    image_digest: str | None = None
    commit: str | None = None
    slurm_job: str | None = None
    nodes: list[str] = field(default_factory=list)
    exclusive: bool | None = None
    memory_request_mb: int | None = None
    log: str | None = None  # relative to the study folder
    turns: str | None = None  # shared by the runs that took turns with one another


@dataclass(frozen=True)
class Origin:
    """The file that an imported history came from. Such a record has no evidence."""

    file: str
    digest: str
    layout: str
    first_epoch_compiles: bool = False
    includes_evaluation: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Record:
    format: int = FORMAT
    id: str = field(default_factory=new_id)
    status: Status
    reason: str = ""  # one sentence, for every status but ok
    spec: RunSpec
    supersedes: list[str] = field(default_factory=list)  # earlier records of the same run
    started_at: str | None = None
    ended_at: str | None = None
    warnings: list[str] = field(default_factory=list)  # those that only the worker could know
    metric_name: str | None = None  # if the model chose it, and not the spec
    machine: Machine = field(default_factory=Machine)
    launch: Launch = field(default_factory=Launch)
    origin: Origin | None = None
    cost: Cost = Cost()
    disturbance: Disturbance = Disturbance()
    evidence: Evidence | None = None
    fingerprint: Fingerprint | None = None
    replay: Replay | None = None
    watched: Watched | None = None
    split: Split | None = None
    timing: Timing = field(default_factory=Timing)
    history: History = field(default_factory=History)
    curve: Curve = field(default_factory=Curve)
    revision: int = 0  # under which its training began
