"""Made-up records and study folders, for tests of what reads them."""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainmark.paths import StudyFolder
from trainmark.records.manifest import Entry, Manifest, write_manifest
from trainmark.records.record import (
    REVISION,
    Cost,
    Evidence,
    Fingerprint,
    History,
    Launch,
    Machine,
    Origin,
    Record,
    Timing,
)
from trainmark.records.write import to_json
from trainmark.spec.cell import AXES, Cell
from trainmark.spec.run import DataSpec, RunSpec, Shape, Training

DATA = DataSpec("sample", "d" * 64, (28, 28, 1), 10, 4096, 1000)
SHAPES = {
    "cpu-x2": Shape("cpu", 2),
    "gpu": Shape("gpu"),
    "multigpu": Shape("gpu", 2),
    "tpu": Shape("tpu", None),
}


def make_spec(repeat: int = 0, epochs: int = 3, **axes: Any) -> RunSpec:
    cell = Cell(**{"network": "mlp", "device": "cpu", "batch": 32} | axes)
    shape = SHAPES.get(cell.device, Shape("cpu"))
    return RunSpec(cell, shape, DATA, Training(epochs=epochs), repeat=repeat)


def make_fingerprint(scale: float = 1.0, **changes: Any) -> Fingerprint:
    """`scale` multiplies the gradients."""
    gradient = [scale * value for value in (0.5, -1.0, 2.0, 0.25)]
    norms = [scale * value for value in (2.0, 1.0, 1e-7)]
    return replace(Fingerprint("batch", [1.0, -2.0, 3.0], 2.3, gradient, norms), **changes)


def make_history(epochs: int, steps: int, epoch_s: float, best: float = 0.9) -> History:
    accuracy = [best * (1 - 0.5 * math.exp(-5 * n / epochs)) for n in range(epochs)]
    return History(
        steps=[steps] * epochs,
        epoch_s=[epoch_s] * epochs,
        learning_rate=[0.01] * epochs,
        loss=[-2 * math.log(value) for value in accuracy],
        accuracy=list(accuracy),
        val_loss=[0.1 - 2 * math.log(value) for value in accuracy],
        val_accuracy=[value - 0.02 for value in accuracy],
    )


def make_record(step_ms: float = 10.0, repeat: int = 0, epochs: int = 3, **changes: Any) -> Record:
    """An `ok` run. `changes` are axes, or fields of the record."""
    spec = make_spec(repeat, epochs, **{a: changes.pop(a) for a in AXES if a in changes})
    steps, replicas = spec.steps_per_epoch, spec.shape.total_replicas or 8
    on_cpu = spec.shape.kind == "cpu"
    record = Record(
        status="ok",
        spec=spec,
        started_at=f"2026-01-01T00:{repeat % 60:02d}:00.000+00:00",
        ended_at=f"2026-01-01T00:{repeat % 60:02d}:30.000+00:00",
        machine=Machine(
            f"Test {spec.shape.kind.upper()}", "Test CPU", "node1", 2, {"keras": "3.16.0"}
        ),
        launch=Launch(invocation="first", runtime="host"),
        cost=Cost(101_770, 203_264, None, 600.0, None if on_cpu else 2.0 * spec.cell.batch),
        evidence=Evidence(
            devices=[f"{spec.shape.kind.upper()}:{n}" for n in range(replicas)],
            replicas=replicas,
            compiled=spec.cell.jit,
            compute_type="float32",
            rnn_kernel="none",
            top_ops={"MatMul": 0.7, "Relu": 0.1},
        ),
        fingerprint=make_fingerprint(),
        revision=REVISION,
        timing=Timing(1.5, 0.2, 10, [10] * 9, [step_ms / 100] * 9),
        history=make_history(epochs, steps, steps * step_ms / 1000),
    )
    return replace(record, **changes)


def make_runs(step_ms: Sequence[float], **changes: Any) -> list[Record]:
    """One cell's repeats."""
    return [make_record(ms, repeat, **changes) for repeat, ms in enumerate(step_ms)]


def make_noisy_runs(step_ms: float, repeats: int = 3, **changes: Any) -> list[Record]:
    noise = random.Random(f"{step_ms}{sorted(changes.items())}")
    return make_runs([step_ms * noise.lognormvariate(0, 0.02) for _ in range(repeats)], **changes)


def make_untimed(status: str, reason: str = "It went wrong.", **changes: Any) -> Record:
    """A run that ended before it had trained."""
    blank = {"timing": Timing(), "history": History(), "cost": Cost()}
    blank |= {"evidence": None, "fingerprint": None}
    return make_record(status=status, reason=reason, **blank | changes)


def make_imported(epoch_s: Sequence[float], **axes: Any) -> Record:
    """Its first epoch includes compilation."""
    spec = replace(make_spec(**axes), data=DataSpec("unknown", "", (), 0, 0, 0))
    history = make_history(len(epoch_s), 1, 1.0)
    return Record(
        status="ok",
        spec=spec,
        origin=Origin("history.pkl", "f" * 64, "pickle", first_epoch_compiles=True),
        history=replace(history, steps=[None] * len(epoch_s), epoch_s=list(epoch_s)),
    )


def make_entry(status: Any = None, reason: str = "", **axes: Any) -> Entry:
    """A cell of study.json that has no record."""
    spec = make_spec(**axes)
    return Entry(spec.cell, spec.key, spec.shape, status, reason)


def add_records(folder: StudyFolder, records: Iterable[Record]) -> None:
    """As `store` does, without waiting for the disk."""
    for record in records:
        path = folder.runs / record.spec.key / f"{record.spec.repeat}-{record.id}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(to_json(record))


def make_study(
    root: Path, records: Sequence[Record], unrun: Sequence[Entry] = (), **manifest: Any
) -> StudyFolder:
    """A folder whose study.json lists the cells of `records`, then those of `unrun`."""
    folder = StudyFolder(root)
    add_records(folder, records)
    entries = {r.spec.key: Entry(r.spec.cell, r.spec.key, r.spec.shape) for r in records}
    settings = {"name": root.name, "cells": [*entries.values(), *unrun]} | manifest
    write_manifest(folder, Manifest(**settings))
    return folder
