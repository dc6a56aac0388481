"""The checks of the evidence against what was asked for. Each answers one question."""

from collections.abc import Callable

from trainmark.records.record import Evidence
from trainmark.spec.commands import placeholders
from trainmark.spec.run import RunSpec
from trainmark.worker.observe import nccl

GRAPHED = ("reduce-overhead", "max-autotune")  # the compile modes that replay CUDA graphs
_OF_EXPERTS = (
    "Autocast does not reach the grouped products of a mixture's experts. "
    "With `experts_implementation: eager` among the network's args, it does."
)


def contradiction(spec: RunSpec, evidence: Evidence) -> str | None:
    """Why the run is invalid, if it is. What was not observed contradicts nothing."""
    checks = _CHECKS
    if command := spec.network.command:  # which answers only for what it was told
        told = [check for axis, check in _BY_AXIS.items() if axis in placeholders(command)]
        checks = (_on_the_right_device, _on_every_replica, *told)
    return next((reason for check in checks if (reason := check(spec, evidence))), None)


def _on_the_right_device(spec: RunSpec, evidence: Evidence) -> str | None:
    wanted = spec.shape.kind.upper()
    if evidence.devices and not any(device.startswith(wanted) for device in evidence.devices):
        return f"A {wanted} was asked for, but the heavy ops ran on {', '.join(evidence.devices)}."
    return None


def _on_every_replica(spec: RunSpec, evidence: Evidence) -> str | None:
    if evidence.devices is None or spec.shape.replicas is None:
        return None
    used = sum(device.startswith(spec.shape.kind.upper()) for device in evidence.devices)
    if used < spec.shape.replicas:
        return f"{spec.shape.replicas} replicas were asked for, but heavy ops ran on {used}."
    return None


def _compiled_as_asked(spec: RunSpec, evidence: Evidence) -> str | None:
    if evidence.compiled is None or evidence.compiled == spec.cell.jit:
        return None
    if spec.cell.jit:
        return "jit was asked for, but no compiled code ran."
    return "jit was off, but compiled code ran."


def _in_the_right_precision(spec: RunSpec, evidence: Evidence) -> str | None:
    if evidence.compute_type in (None, spec.cell.precision.removeprefix("mixed_")):
        return None
    found = (
        f"{spec.cell.precision} was asked for, but the heavy ops ran in {evidence.compute_type}."
    )
    if spec.network.library == "transformers" and evidence.compute_type == "float32":
        return f"{found} {_OF_EXPERTS}"
    return found


def _with_the_right_kernel(spec: RunSpec, evidence: Evidence) -> str | None:
    wanted = spec.cell.rnn_kernel
    if wanted == "auto" or evidence.rnn_kernel in (None, wanted):
        return None
    return f"The {wanted} RNN kernel was asked for, but the {evidence.rnn_kernel} one ran."


def _replicas_agree(spec: RunSpec, evidence: Evidence) -> str | None:
    if evidence.replicas_agree is False:
        return "The replicas ended with different weights, so they did not train one model."
    return None


def _masks_differ(spec: RunSpec, evidence: Evidence) -> str | None:
    if evidence.replica_masks == "same" and spec.cell.loop == "tuned":
        return "Every replica drew the same dropout masks."
    return None


def _batch_is_shared(spec: RunSpec, evidence: Evidence) -> str | None:
    share, seen = spec.cell.batch // (evidence.replicas or 1), evidence.replica_batches or []
    if any(rows != share for rows in seen):
        return f"Each replica should get {share} samples, but they got {', '.join(map(str, seen))}."
    return None


def _data_stays_put(spec: RunSpec, evidence: Evidence) -> str | None:
    if evidence.feed == "device" and evidence.data_copied_by not in (None, "none"):
        return (
            "The dataset should stay on the device, but all of it was copied between host and "
            f"device for {evidence.data_copied_by}."
        )
    return None


def _sharded_as_asked(spec: RunSpec, evidence: Evidence) -> str | None:
    shares = evidence.parameter_shares or []
    if spec.cell.strategy == "fsdp" and len(shares) > 1 and min(shares) == 1:
        return "FSDP was asked for, but every rank held all parameters."
    return None


def _in_micro_batches(spec: RunSpec, evidence: Evidence) -> str | None:
    if (seen := evidence.micro_batches) not in (None, spec.cell.accumulate):
        return f"{spec.cell.accumulate} micro-batches were asked for, but a step took {seen}."
    return None


def _recomputed_as_asked(spec: RunSpec, evidence: Evidence) -> str | None:
    if spec.cell.checkpointing and evidence.recomputed_blocks == 0:
        return "Checkpointing was asked for, but the backward pass recomputed nothing."
    return None


def _graphed_as_asked(spec: RunSpec, evidence: Evidence) -> str | None:
    mode = spec.cell.compile_mode
    if spec.shape.kind == "gpu" and mode in GRAPHED and evidence.cuda_graphs is False:
        return (
            f"{mode} was asked for, but compiled code ran outside CUDA graphs; the log says why. "
            "The modes default and max-autotune-no-cudagraphs need none."
        )
    return None


def _over_infiniband(spec: RunSpec, evidence: Evidence) -> str | None:
    if evidence.transport == "nccl Socket" and nccl.infiniband() == "active":
        return (
            "The node has InfiniBand, but NCCL used TCP. It needs libibverbs, the card's provider "
            "and /dev/infiniband. To measure TCP, set NCCL_IB_DISABLE=1."
        )
    return None


_BY_AXIS = {"jit": _compiled_as_asked, "precision": _in_the_right_precision}
_CHECKS: tuple[Callable[[RunSpec, Evidence], str | None], ...] = (
    _on_the_right_device,
    _on_every_replica,
    _compiled_as_asked,
    _in_the_right_precision,
    _with_the_right_kernel,
    _replicas_agree,
    _masks_differ,
    _batch_is_shared,
    _data_stays_put,
    _sharded_as_asked,
    _in_micro_batches,
    _recomputed_as_asked,
    _graphed_as_asked,
    _over_infiniband,
)
