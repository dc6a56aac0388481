"""What differs between two measurements of a cell, besides their times."""

from dataclasses import asdict

from trainmark.analysis.evidence import EVIDENCE, observed
from trainmark.analysis.grouping import distinct
from trainmark.analysis.labels import as_typed
from trainmark.analysis.load import CellRuns
from trainmark.analysis.software import software_of
from trainmark.records.record import Record

Fact = tuple[str, str]  # its kind and its name


def changes(old: CellRuns, new: CellRuns) -> list[str]:
    """Such as "software, keras: 3.16.0 -> 3.17.0"."""
    before, after = _facts(old), _facts(new)
    # A run that crashed early saw little, which does not mean that anything is gone.
    facts = before | after if new.status == "ok" else [fact for fact in before if fact in after]
    return [
        f"{', '.join(fact)}: {before.get(fact, 'none')} -> {after.get(fact, 'none')}"
        for fact in facts
        if before.get(fact) != after.get(fact)
    ]


def _facts(row: CellRuns) -> dict[Fact, str]:
    seen = distinct(_facts_of(run.record) for run in row.counted)
    facts = {fact: " / ".join(values) for fact, values in seen.items()}
    for column in EVIDENCE:
        if value := observed(row.counted, column):
            facts["evidence", column.removeprefix("ran_")] = value
    return facts


def _facts_of(record: Record) -> dict[Fact, str]:
    machine, spec = record.machine, record.spec
    training = asdict(spec.training)
    optimizer = {f"optimizer.{name}": value for name, value in training.pop("optimizer").items()}
    groups: dict[str, dict[str, object]] = {
        "software": {**software_of(record), **machine.settings},
        "hardware": {"model": machine.hardware, "cpu": machine.cpu, "host": machine.host},
        "profile": asdict(spec.shape),
        "settings": {
            **training,
            **optimizer,
            "seed": spec.seed,
            "data": f"{spec.data.name} ({spec.data.digest[:8]})",
            "network source": spec.network.digest and spec.network.digest[:8],
            "network args": spec.network.args or None,
            "loss": spec.network.loss,
            "parameters": record.cost.parameters,
        },
    }
    facts = {(kind, name): value for kind in groups for name, value in groups[kind].items()}
    return {fact: as_typed(value) for fact, value in facts.items() if value is not None}
