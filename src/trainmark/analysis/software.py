"""What software a set of runs used, and where they differ."""

from collections.abc import Iterable

from trainmark.analysis.grouping import distinct
from trainmark.records.record import Record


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
