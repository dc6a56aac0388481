"""Shrinking a study until its whole path runs on a CPU in minutes."""

import math
from dataclasses import replace
from pathlib import Path

from trainmark.data import datasets
from trainmark.paths import StudyFolder
from trainmark.sections import Dataset, Synthetic
from trainmark.spec.cell import COUNTED, REPLICA_BATCH
from trainmark.spec.run import NO_DATA, DataSpec, RunSpec, Training
from trainmark.study.config import Device
from trainmark.study.study import Study

BATCH_UNIT = 4  # the study's batches become 4, 8, 12, ... in their order
LONGEST_SIDE = 8  # of an image or a sequence, for networks that take any size
EPOCHS = 2
STEPS_PER_EPOCH = 2
STEPS = 4
SECONDS = 1.0


def rehearsal_of(study: Study, cache: Path) -> Study:
    devices = {name: _stand_in(device) for name, device in study.devices.items()}
    is_weak = bool(study.specs[0].cell.replica_batch)
    specs = list(study.specs) if is_weak else _with_few_batches(study)
    sizes = sorted({spec.cell.replica_batch or spec.cell.batch for spec in specs})
    splits = {2 * spec.cell.accumulate for spec in specs}
    unit = math.lcm(BATCH_UNIT, *splits) // (2 if is_weak else 1)
    batches = {size: unit * rank for rank, size in enumerate(sizes, start=1)}
    largest = max(batches.values()) * (2 if is_weak else 1)
    batches[COUNTED] = COUNTED
    any_size = not any(spec.network.digest or spec.network.is_the_users for spec in study.specs)
    entries: dict[str, Dataset | None] = {}
    data: dict[DataSpec, DataSpec] = {NO_DATA: NO_DATA}
    for full in dict.fromkeys(spec.data for spec in study.specs if spec.data != NO_DATA):
        libraries = {spec.network.library for spec in specs if spec.data == full}
        are_tokens = libraries == {"transformers"} and len(full.input_shape) == 1
        outline = (
            replace(full, input_shape=(min(*full.input_shape, LONGEST_SIDE),))
            if are_tokens
            else full
        )
        entry = _small_dataset(outline, study.datasets[full.name], largest, any_size)
        name = full.name if entry is study.datasets[full.name] else f"{full.name}-stand-in"
        entries[name], data[full] = entry, datasets.describe(name, entry, cache)

    def shrunk(spec: RunSpec) -> RunSpec:
        cell, source = spec.cell, data[spec.data]
        batch = batches[cell.replica_batch or cell.batch]
        if is_weak:
            cell = cell.moved({REPLICA_BATCH: batch})
            batch *= devices[cell.device].replicas or 1
        return replace(
            spec,
            cell=replace(cell, batch=batch),
            shape=replace(devices[spec.cell.device].shape, stands_in_for=spec.shape.kind),
            data=replace(
                source,
                train_samples=min(source.train_samples, STEPS_PER_EPOCH * batch),
                test_samples=min(source.test_samples, batch),
            ),
            training=_short(spec.training),
            rehearsal=True,
        )

    name = f"{study.name}-rehearsal"
    # A CPU's timing must not stand under an accelerator's name.
    labels = study.settings.labels | {
        name: f"CPU as {name}" for name, device in study.devices.items() if device.kind != "cpu"
    }
    # Shrunken runs tell nothing of which cell is best, or of how long the study takes.
    once = {"repeats": 1, "search": None, "budget_minutes": None, "timed_seconds": None}
    return replace(
        study,
        name=name,
        folder=StudyFolder(study.folder.root.with_name(name)),
        settings=study.settings.model_copy(update=once | {"labels": labels}),
        specs=tuple(shrunk(spec) for spec in specs),
        baseline={
            axis: batches[int(str(value))] if axis in ("batch", REPLICA_BATCH) else value
            for axis, value in study.baseline.items()
        },
        devices=devices,
        datasets=entries,
    )


def _with_few_batches(study: Study) -> list[RunSpec]:
    """The smallest, middle and largest batch, and at least one for each mix of the other axes."""
    sizes = sorted({spec.cell.batch for spec in study.specs})
    kept = {sizes[0], sizes[len(sizes) // 2], sizes[-1], study.baseline.get("batch")}
    covered = {replace(spec.cell, batch=0) for spec in study.specs if spec.cell.batch in kept}
    return [
        spec
        for spec in study.specs
        if spec.cell.batch in kept or replace(spec.cell, batch=0) not in covered
    ]


def _stand_in(device: Device) -> Device:
    several = device.shape.total_replicas != 1 or device.each == "pair"
    return Device(
        kind="cpu",
        replicas=2 if several else 1,
        image=device.image if device.kind == "cpu" else None,
        python=device.python,
    )


def _small_dataset(
    full: DataSpec, entry: Dataset | None, batch: int, any_size: bool
) -> Dataset | None:
    """Data that is already here is used as it is; the rest is stood in for, with no download."""
    users_own = entry and entry.path and full.name not in datasets.BUILTIN
    if users_own or full.name == "fashion-mnist-sample":
        return entry
    *sides, last = full.input_shape
    if any_size:
        sides = [min(side, LONGEST_SIDE) for side in sides]
    like = entry.synthetic if entry and entry.synthetic else None
    like = like or Synthetic(shape=[1], dtype="uint8", classes=full.classes)
    changes = {
        "shape": [*sides, last],
        "train_samples": STEPS_PER_EPOCH * batch,
        "test_samples": batch if full.test_samples else 0,
    }
    return Dataset(synthetic=like.model_copy(update=changes))


def _short(training: Training) -> Training:
    drops = (1,) if training.optimizer.drop_after else ()
    return Training(
        optimizer=replace(training.optimizer, drop_after=drops),
        epochs=training.epochs and min(training.epochs, EPOCHS),
        steps=training.steps and min(training.steps, STEPS),
        seconds=training.seconds and min(training.seconds, SECONDS),
        warmup_steps=1,
        device_data_mb=training.device_data_mb,
    )
