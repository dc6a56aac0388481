"""What was seen to run, and on what software. What was not observed is "unknown", never a pass."""

from collections.abc import Callable, Iterable

from trainmark.analysis.grouping import distinct
from trainmark.records.record import Evidence, Record
from trainmark.spec.cell import as_typed

UNKNOWN = "unknown"


def _on_a_bus(name: str) -> Callable[[Evidence], object]:
    """A CPU has no bus to cross."""
    return lambda seen: "" if (seen.devices or [""])[-1].startswith("CPU") else getattr(seen, name)


def _if_native(name: str) -> Callable[[Evidence], object]:
    return lambda seen: getattr(seen, name) if seen.native else ""


def _if_compiled(name: str) -> Callable[[Evidence], object]:
    return lambda seen: getattr(seen, name) if seen.native and seen.compiled else ""


# By column: a heading, and what to read.
EVIDENCE: dict[str, tuple[str, Callable[[Evidence], object]]] = {
    "ran_devices": ("Devices", lambda seen: seen.devices or None),
    "ran_replicas": ("Replicas", lambda seen: seen.replicas),
    "ran_strategy": ("Strategy", lambda seen: seen.strategy),
    "ran_collective": ("Collective", lambda seen: seen.collective),
    "ran_compiled": ("Compiled", lambda seen: seen.compiled),
    "ran_compute_type": ("Compute type", lambda seen: seen.compute_type),
    "ran_rnn_kernel": ("RNN kernel", lambda seen: seen.rnn_kernel),
    "ran_feed": ("Data feed", lambda seen: seen.feed),
    "ran_replica_masks": ("Replicas' dropout masks", lambda seen: seen.replica_masks),
    "ran_replicas_agree": (
        "Replicas' weights agree",
        lambda seen: "" if seen.replicas == 1 else seen.replicas_agree,
    ),
    "ran_transport": ("All-reduce transport", lambda seen: seen.transport),
    "ran_replica_batches": ("Samples on each replica", lambda seen: seen.replica_batches),
    "ran_to_device_bytes": ("Bytes to the device a step", _on_a_bus("to_device_bytes")),
    "ran_to_host_bytes": ("Bytes to the host a step", _on_a_bus("to_host_bytes")),
}
# Tables have these at their end, so that no released column moves.
OF_PYTORCH: dict[str, tuple[str, Callable[[Evidence], object]]] = {
    "ran_native": ("Without Keras", lambda seen: seen.native),
    "ran_attention": ("Attention kernel", _if_native("attention")),
    "ran_graph_breaks": ("Graph breaks", _if_compiled("graph_breaks")),
    "ran_recompiles": ("Compilations while timed", _if_compiled("recompiles")),
    "ran_parameter_type": ("Parameter type", lambda seen: seen.parameter_type or ""),
    "ran_parameter_shares": (
        "Parameters on each rank",
        _if_native("parameter_shares"),
    ),
    "ran_micro_batches": ("Micro-batches a step", _if_native("micro_batches")),
    "ran_recomputed_blocks": ("Recomputed blocks", _if_native("recomputed_blocks")),
    "ran_cuda_graphs": ("CUDA graphs", _if_compiled("cuda_graphs")),
}
FIRST_EVIDENCE = tuple(EVIDENCE)
EVIDENCE |= OF_PYTORCH


def evidence_of(record: Record) -> dict[str, str]:
    """By column. It is empty if the run did not train."""
    if not (seen := record.evidence):
        has_trained = record.timing.window_s or record.history.steps
        return dict.fromkeys(EVIDENCE, UNKNOWN) if has_trained else {}
    return {column: _as_text(read(seen)) for column, (_, read) in EVIDENCE.items()}


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return " ".join(map(as_typed, value))
    return UNKNOWN if value is None else as_typed(value)


def software_of(record: Record) -> dict[str, str]:
    launch, machine = record.launch, record.machine
    around = {
        "runtime": launch.runtime,
        "image": launch.image_digest and launch.image_digest[:19],
        "commit": launch.commit and launch.commit[:12],
        "threads": machine.threads,
    }
    return machine.software | {name: str(value) for name, value in around.items() if value}


def differences(settings: Iterable[dict[str, str]]) -> list[str]:
    """Such as "keras 3.16.0 and 3.17.0", for each name that has several values."""
    seen = sorted(distinct(settings).items())
    return [f"{name} {' and '.join(values)}" for name, values in seen if len(values) > 1]
