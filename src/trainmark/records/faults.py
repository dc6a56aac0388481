"""Stored runs that an earlier trainmark measured wrongly, or may have. They are measured again.

A record does not hold its model. Where it cannot show that its run was right, the run counts as
wrong, since measuring again costs only time.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from trainmark.records.record import Record

# What a Keras source must mention for any of the faults below to have touched it.
_TRAINS_ITS_OWN_WAY = re.compile(
    rb"compile|load_model|applications|[mM]ask|trainable|training|stop_gradient|lora|Attention\("
    rb"|add_loss|activity_regularizer|compute_loss|train_step|test_step"
)
_MISREAD_AT_FIRST = re.compile(rb"sigmoid|Embedding|Rescaling|\bNormalization")
_TENSORFLOWS_LOOP = ("keras", "tensorflow", "tuned")


@dataclass(frozen=True)
class Code:
    """The user's files that a network's hash covers. The hash shows them to be unchanged."""

    text: bytes = b""
    imports_models: bool = False  # from a package, whose code is not in `text`

    def may_have(self, words: re.Pattern[bytes]) -> bool:
        return self.imports_models or bool(words.search(self.text))


@dataclass(frozen=True)
class Fault:
    fixed_in: int  # the first revision without it
    what: str  # it completes "An earlier trainmark"
    touches: Callable[[Record, Code], bool]


def fault_of(record: Record, code: Code = Code()) -> str | None:
    if record.origin or not record.timing.window_s:
        return None
    faults = (each for each in FAULTS if record.revision < each.fixed_in)
    what = next((fault.what for fault in faults if fault.touches(record, code)), None)
    return what and f"An earlier trainmark {what}."


def _is_of_the_first_release(record: Record) -> bool:
    seen = record.evidence
    return seen is not None and seen.transport is None and seen.replica_batches is None


def _took_costly_turns(record: Record, _: Code) -> bool:
    spec = record.spec
    in_a_graph = (spec.workload, spec.cell.framework, spec.cell.loop) == _TENSORFLOWS_LOOP
    took_turns = record.timing.in_turns is None and record.launch.turns is not None
    is_streamed = record.evidence is not None and record.evidence.feed == "streamed"
    return took_turns and (in_a_graph or is_streamed or spec.shape.kind != "cpu")


def _is_a_users_module(record: Record, _: Code) -> bool:
    network = record.spec.network
    if network.library not in ("timm", "torchvision"):
        return network.native and network.is_the_users
    has_more_heads = re.search("googlenet|inception", network.model or "") is not None
    decayed_norms = network.library == "timm" and record.spec.training.optimizer.weight_decay > 0
    return network.pretrained or has_more_heads or decayed_norms


def _is_an_unusual_keras_model(record: Record, code: Code) -> bool:
    network = record.spec.network
    if record.spec.workload != "keras" or not network.is_the_users:
        return False
    is_first = _is_of_the_first_release(record)
    if network.application:
        return is_first or bool(network.args.get("weights"))
    was_misread = is_first and code.may_have(_MISREAD_AT_FIRST)
    return network.saved or was_misread or code.may_have(_TRAINS_ITS_OWN_WAY)


def _compiled_by_pytorch(record: Record, _: Code) -> bool:
    """On the host its caches were shared, and a CUDA graph hid its memory and kernels."""
    cell = record.spec.cell
    is_ours = cell.framework == "torch" and cell.jit and not record.spec.network.command
    return is_ours and (record.launch.runtime == "host" or cell.compile_mode != "default")


def _streamed_to_a_gpu(record: Record, _: Code) -> bool:
    is_streamed = record.evidence is not None and record.evidence.feed == "streamed"
    return is_streamed and (record.spec.cell.framework, record.spec.shape.kind) == ("torch", "gpu")


def _copied_the_dataset(record: Record, _: Code) -> bool:
    on_gpu = (record.spec.cell.framework, record.spec.shape.kind) == ("tensorflow", "gpu")
    return on_gpu and _is_of_the_first_release(record) and not record.spec.network.command


def _ran_pytorch_through_keras(record: Record, _: Code) -> bool:
    spec = record.spec
    if (
        spec.cell.framework != "torch"
        or spec.network.command
        or not _is_of_the_first_release(record)
    ):
        return False
    used_every_core = spec.shape.threads is not None and record.launch.runtime == "host"
    return used_every_core or (spec.cell.loop == "tuned" and spec.workload == "torch")


def _missed_the_gpus_links(record: Record, _: Code) -> bool:
    """The all-reduce was too small to fill NVLink, and the images had no InfiniBand."""
    spec, transport = record.spec, record.evidence and record.evidence.transport
    was_small = spec.workload == "all-reduce" and "megabytes" not in spec.network.args
    in_an_image = record.launch.runtime != "host"
    return spec.shape.kind == "gpu" and (was_small or (transport == "nccl Socket" and in_an_image))


def _gathered_float32(record: Record, _: Code) -> bool:
    cell = record.spec.cell
    is_native = record.spec.workload == "torch"
    return is_native and (cell.strategy, cell.precision) == ("fsdp", "mixed_bfloat16")


def _is_a_command(record: Record, _: Code) -> bool:
    return bool(record.spec.network.command)


FAULTS = (
    Fault(1, "timed this script's requests for batches, and not its updates", _is_a_command),
    Fault(1, "could not use all of the links between these GPUs", _missed_the_gpus_links),
    Fault(1, "counted the cost of taking turns as this run's", _took_costly_turns),
    Fault(1, "may have trained this module otherwise than its author would", _is_a_users_module),
    Fault(1, "may have trained this model otherwise than Keras would", _is_an_unusual_keras_model),
    Fault(1, "misread the time or the memory of its compiled step", _compiled_by_pytorch),
    Fault(1, "stalled the GPU with each copy of its streamed data", _streamed_to_a_gpu),
    Fault(1, "copied the dataset to the GPU at each step", _copied_the_dataset),
    Fault(1, "ran it through Keras, or on too many threads", _ran_pytorch_through_keras),
    Fault(1, "gathered float32 weights under FSDP, where bfloat16 would do", _gathered_float32),
)
