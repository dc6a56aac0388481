"""Evidence of what executed, and its checks against what was asked for."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from trainmark.records.record import Evidence
from trainmark.spec.commands import placeholders
from trainmark.spec.run import RunSpec
from trainmark.worker.observe import nccl
from trainmark.worker.observe.profile import Profile

_TF32_KERNELS = ("tf32", "s1688gemm")
_RNN_KERNELS = {
    "cudnn": (
        "cudnnrnn",
        "cudnn_rnn",
        "miopen_rnn",
        "rnn_blockpersist",
        "elemwisernn",
        "lstm_elementwise",
    ),
    "block": ("blocklstm",),
    "onednn": ("mkldnn_rnn",),
}
_COLLECTIVES = (
    *("collectivereduce", "allreduce", "all-reduce", "all_reduce", "crossreplicasum"),
    *("reduce_scatter", "reducescatter"),
)
# By PyTorch's op, and by the kernel, which is all that a CUDA graph shows.
_ATTENTION_KERNELS = {
    "cudnn": ("cudnn_attention", "fort_native_sdpa", "fort_sass_sdpa"),
    "flash": ("flash_attention", "flash_attn", "flash_fwd", "flashattn"),
    "efficient": ("efficient_attention", "fmha_cutlass"),
    "flex": ("flex_attention",),
    "math": ("attention_math",),
}
GRAPHED = ("reduce-overhead", "max-autotune")  # the compile modes that replay CUDA graphs
_OF_EXPERTS = (
    "Autocast does not reach the grouped products of a mixture's experts. "
    "With `experts_implementation: eager` among the network's args, it does."
)


def with_profile(known: Evidence, profile: Profile, spec: RunSpec, recurrent: bool) -> Evidence:
    if not profile.events:
        return known
    if spec.shape.kind != "cpu" and not profile.on_accelerator:
        # Either nothing ran there, or the profiler may not watch it. Only placement tells which.
        return replace(known, devices=sorted(set(profile.devices)) or None)
    # Without a collective op, TensorFlow sums gradients on one device: that is not observed.
    collective = profile.ran(*_COLLECTIVES) or ("none" if known.replicas == 1 else None)
    return replace(
        known,
        devices=sorted(set(profile.devices)) or None,
        collective=collective,
        transport="none" if known.replicas == 1 else collective and _transport(profile, spec),
        compiled=profile.compiled,
        compute_type=_compute_type(profile, spec),
        rnn_kernel=_rnn_kernel(profile, recurrent),
        top_ops=profile.top_ops(),
        cuda_graphs=_cuda_graphs(known.cuda_graphs, profile),
    )


def _cuda_graphs(none_skipped: bool | None, profile: Profile) -> bool | None:
    """The compiler also counts a skip for code that runs on the host, such as a random draw."""
    if none_skipped is None or not profile.on_accelerator:
        return none_skipped
    launched = set(profile.on_accelerator) - set(profile.replayed)
    left_out = not none_skipped and any(kernel.name.startswith("triton_") for kernel in launched)
    return bool(profile.replayed) and not left_out


def with_attention(known: Evidence, profile: Profile, attends: bool) -> Evidence:
    """`eager` is attention that a model spells out in plain ops. A script's cannot be told."""
    if not known.native or not profile.events:
        return known
    fused = (kernel for kernel, ops in _ATTENTION_KERNELS.items() if profile.ran(*ops))
    # In a CUDA graph, plain ops cannot be told from a fused kernel whose name we do not know.
    is_hidden = known.feed == "own" or (attends and profile.replayed)
    plain = None if is_hidden else "eager" if attends else "none"
    return replace(known, attention=next(fused, plain))


def with_traffic(
    known: Evidence, profile: Profile, steps: int, resident_sizes: Collection[int]
) -> Evidence:
    """`resident_sizes` are the bytes of each array that should stay on the device."""
    if not profile.on_accelerator:
        return known
    copies = profile.transfers
    whole = (c.op for c in copies if c.size in resident_sizes and "Collective" not in c.op)
    return replace(
        known,
        to_device_bytes=sum(copy.size for copy in copies if copy.to_device) // steps,
        to_host_bytes=sum(copy.size for copy in copies if not copy.to_device) // steps,
        data_copied_by=next(whole, "none"),
    )


def _transport(profile: Profile, spec: RunSpec) -> str:
    """Without NCCL's kernels, a collective copies within a process and uses gRPC between them."""
    if any(event.name.startswith(("nccl", "void nccl")) for event in profile.events):
        network = nccl.network(nccl.logged()) if spec.shape.nodes > 1 else None
        return f"nccl {network}" if network else "nccl"
    if profile.ran("gloo:"):
        return "gloo"
    if spec.shape.kind == "tpu":
        return "ici"
    return "grpc" if spec.shape.nodes > 1 else "local"


def _compute_type(profile: Profile, spec: RunSpec) -> str | None:
    if profile.compute_type != "float32":
        return profile.compute_type
    # TF32 takes float32 tensors. It shows only in kernels' names, and not in all of them.
    if any(part in event.name.lower() for event in profile.events for part in _TF32_KERNELS):
        return "tf32"
    return None if spec.cell.precision == "tf32" else "float32"


def _rnn_kernel(profile: Profile, recurrent: bool) -> str:
    fused = (kernel for kernel, ops in _RNN_KERNELS.items() if profile.ran(*ops))
    return next(fused, "generic" if recurrent else "none")


def cautions(spec: RunSpec, evidence: Evidence, profile: Profile | None) -> Iterator[str]:
    kind = spec.shape.kind
    if kind != "cpu" and profile and not profile.on_accelerator:
        yield (
            f"The profiler saw nothing on the {kind.upper()}, so what ran is unknown. The log may "
            "say why; on a GPU it needs CUPTI, and no other profiler."
        )
    if evidence.recompiles:
        yield (
            "torch.compile compiled again while the run was timed, and that time is in its "
            "steps. Raise warmup_steps, or look for Python values that change between steps."
        )
    if evidence.replica_masks == "same" and spec.cell.loop == "fit":
        yield (
            "Keras's fit gave every replica the same dropout masks, which regularizes less than "
            "on one device. Use `loop: tuned` to compare accuracy."
        )
    if kind == "gpu" and evidence.transport in ("grpc", "nccl Socket"):
        yield (
            f"Gradients crossed nodes over TCP ({evidence.transport}). If the cluster has "
            "InfiniBand, see docs/containers.md."
        )


def contradiction(spec: RunSpec, evidence: Evidence) -> str | None:
    """Why the run is invalid, if it is. What was not observed contradicts nothing."""
    checks = _CHECKS
    if command := spec.network.command:  # which answers only for what it was told
        told = [check for axis, check in _BY_AXIS.items() if axis in placeholders(command)]
        placed = () if spec.network.as_called else (_on_the_right_device, _on_every_replica)
        checks = (*placed, *told)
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
