"""A policy with two waves: each cell once, and then the cell with the lowest loss once more."""

from dataclasses import replace

from trainmark.paths import ASSETS

GRID = {"grid": {"network": "mlp", "device": "cpu", "batch": [100, 1000]}}


def suits(settings):
    return True


def next_wave(study, records):
    if untried := [spec for spec in study.specs if not records[spec.key]]:
        return untried
    best = min(study.specs, key=lambda spec: records[spec.key][0].history.val_loss[-1])
    return [replace(best, repeat=1)] if len(records[best.key]) == 1 else []


POLICY = (suits, next_wave)


def arguments(here):
    """Those that make Snakemake follow this policy."""
    (here.root / "Snakefile").write_text(
        "from support.two_waves import POLICY\n"
        "from trainmark.plan.policies import POLICIES\n"
        "POLICIES.insert(0, POLICY)\n" + (ASSETS / "Snakefile").read_text()
    )
    return "-s", str(here.root / "Snakefile")


def runs_in_order(here):
    records = sorted(here.records(), key=lambda record: record.started_at)
    assert {record.status for record in records} == {"ok"}
    return [(record.spec.cell.batch, record.spec.repeat) for record in records]
