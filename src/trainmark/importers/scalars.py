"""TensorBoard scalars as a history: each writer has its own way to say where an epoch ends."""

import itertools
from collections import Counter
from dataclasses import replace

import pandas as pd

from trainmark.importers.entries import Entry
from trainmark.importers.events import Events, Scalar
from trainmark.importers.headers import HELD_OUT, quantity_of
from trainmark.importers.settings import Settings
from trainmark.importers.steps import by_epoch
from trainmark.importers.trainer import trainer_table
from trainmark.parsing.table import plain
from trainmark.spec.errors import UserError

_OF_TRAINER = {"train/train_runtime", "eval/runtime", "args/text_summary"}


def read_scalars(run: Events, settings: Settings) -> pd.DataFrame:
    scalars, notes = run.scalars, list(run.notes)
    if not scalars:
        raise UserError("its events hold no scalars. Name the folder of a run that logged a loss.")
    tags = {scalar.tag for scalar in scalars}
    # One folder keeps the time, as the files of the others are opened at other moments.
    folders = Counter(scalar.folder for scalar in scalars)
    clock = "train" if "train" in folders else folders.most_common(1)[0][0]
    if "train/epoch" in tags and not _OF_TRAINER.isdisjoint([*tags, *notes]):
        table = trainer_table(_of_trainer(scalars), settings)
    elif "epoch_loss" in tags and folders.keys() <= {"train", "validation"}:
        notes += dict.fromkeys(s.tag for s in scalars if not s.tag.startswith("epoch_"))
        table = by_epoch(_of_keras(scalars, clock), settings, progress=True)
    else:
        table = by_epoch(_of_a_loop(scalars, clock, settings), settings)
    table.attrs["layout"] = "tensorboard"
    table.attrs["notes"] += notes
    return table


def _entry(scalar: Scalar, name: str, clock: str) -> Entry:
    times = (scalar.opened, scalar.written) if scalar.folder == clock else None
    return Entry(f"step {scalar.step}", scalar.step, None, {name: scalar.value}, clock=times)


def _of_trainer(scalars: list[Scalar]) -> list[Entry]:
    """The Trainer writes the values of one call to `log`, and then its epoch."""
    log = []
    values: dict[str, float] = {}
    for scalar in scalars:
        name = scalar.tag.removeprefix("train/").replace("/", "_", 1)
        if name == "epoch":
            log.append(
                replace(_entry(scalar, name, scalar.folder), epoch=scalar.value, values=values)
            )
            values = {}
        else:
            values[name] = scalar.value
    return log


def _of_keras(scalars: list[Scalar], clock: str) -> list[Entry]:
    log = []
    for scalar in scalars:
        if (name := scalar.tag.removeprefix("epoch_")) != scalar.tag:
            entry = _entry(scalar, f"val_{name}" if scalar.folder == "validation" else name, clock)
            log.append(replace(entry, step=scalar.step + 1, epoch=scalar.step + 1))
    return log


def _of_a_loop(scalars: list[Scalar], clock: str, settings: Settings) -> list[Entry]:
    """Lightning's or a user's own, which may log the epoch, or use it as the step."""
    names = [_name(scalar) for scalar in scalars]
    log = [_entry(scalar, name, clock) for scalar, name in zip(scalars, names, strict=True)]
    quantities = {name: quantity_of(name, settings.column) for name in dict.fromkeys(names)}
    marks = {n for n, q in quantities.items() if q == "epoch" or plain(n) == "trainepoch"}
    if marks:
        return [
            replace(entry, epoch=entry.values[name], values={}) if name in marks else entry
            for entry, name in zip(log, names, strict=True)
        ]
    steps: dict[str, set[int]] = {name: set() for name in quantities}
    for scalar, name in zip(scalars, names, strict=True):
        steps[name].add(scalar.step)
    known = [name for name in names if quantities[name]]
    for name, quantity in quantities.items():
        if quantity and (quantity in HELD_OUT or "epoch" in plain(name)):
            last = max(steps[name])
            if _counts_epochs(name, steps[name], known):
                alike = {other for other in steps if max(steps[other]) <= last + 1}
                if not settings.steps_per_epoch or not alike.issuperset(known):
                    return _with_steps_as_epochs(log, alike)
    return log


def _name(scalar: Scalar) -> str:
    if not scalar.folder or plain(scalar.folder).startswith(plain(scalar.tag)):
        return scalar.folder or scalar.tag
    return f"{scalar.folder}/{scalar.tag}"


def _counts_epochs(name: str, steps: set[int], written: list[str]) -> bool:
    """Its steps go up by one from the start, and something else is logged between them."""
    if min(steps) > 1 or max(steps) - min(steps) + 1 != len(steps):
        return False
    alone = all(other == name for other in written)
    return alone or not any(a == b == name for a, b in itertools.pairwise(written))


def _with_steps_as_epochs(log: list[Entry], names: set[str]) -> list[Entry]:
    """The other names count batches, and take the epoch that ends after them."""
    marked, step = [], 0.0
    for entry in log:
        if names.isdisjoint(entry.values):
            step = entry.step
            marked.append(entry)
        else:
            marked.append(replace(entry, epoch=entry.step, step=step + 0.5))
    return marked
