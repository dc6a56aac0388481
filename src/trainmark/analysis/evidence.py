"""What was seen to run, as text. What could not be observed is "unknown", never a pass."""

from collections.abc import Callable, Iterable

from trainmark.analysis.labels import as_typed
from trainmark.analysis.run import Run
from trainmark.records.record import Evidence

UNKNOWN = "unknown"


def _on_a_bus(name: str) -> Callable[[Evidence], object]:
    """A CPU has no bus to cross."""
    return lambda seen: "" if (seen.devices or [""])[-1].startswith("CPU") else getattr(seen, name)


# By column: a heading, and what to read.
EVIDENCE: dict[str, tuple[str, Callable[[Evidence], object]]] = {
    "ran_devices": ("Devices", lambda seen: " ".join(seen.devices) if seen.devices else None),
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
    "ran_replica_batches": (
        "Samples on each replica",
        lambda seen: seen.replica_batches and " ".join(map(str, seen.replica_batches)),
    ),
    "ran_to_device_bytes": ("Bytes to the device a step", _on_a_bus("to_device_bytes")),
    "ran_to_host_bytes": ("Bytes to the host a step", _on_a_bus("to_host_bytes")),
}


def observed(runs: Iterable[Run], column: str) -> str:
    """Each value that the runs gave, or nothing if none of them trained."""
    read = EVIDENCE[column][1]
    values = set()
    for run in runs:
        record = run.record
        if record.evidence or record.timing.window_s or record.history.steps:
            value = read(record.evidence) if record.evidence else None
            values.add(UNKNOWN if value is None else as_typed(value))
    return " / ".join(sorted(values))
