"""From a history file to a record, and its place in a study folder."""

import hashlib
import json
from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path

from trainmark.analysis.labels import one_line
from trainmark.analysis.load import plain_manifest
from trainmark.importers.copies import Copies
from trainmark.importers.formats import read_source
from trainmark.importers.history import history_of
from trainmark.importers.settings import Settings, from_name, spec_of
from trainmark.records.manifest import Entry, Manifest, read_manifest
from trainmark.records.read import current
from trainmark.records.record import Machine, Origin, Record
from trainmark.records.write import store
from trainmark.spec.errors import UserError, counted
from trainmark.spec.paths import StudyFolder

Shelved = dict[str, list[Record]]


def read_history(path: Path, given: Settings) -> tuple[Record, list[str]]:
    """The record, and what to tell the user about it."""
    try:
        table, digest = read_source(path, given)
        settings = given.for_file(table.attrs)
        imported, spec = history_of(table, given), spec_of(path, settings)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    named = from_name(path)
    # From the values, so that the same history saved another way is the same record.
    values = json.dumps([spec.key, settings.hardware, asdict(imported.history)])
    record = Record(
        id=hashlib.sha256(values.encode()).hexdigest()[:12],
        status="diverged" if imported.diverged else "ok",
        reason="The loss is not finite at the end of its history." if imported.diverged else "",
        spec=spec,
        started_at=table.attrs.get("trainbegin"),
        ended_at=table.attrs.get("trainend"),
        warnings=imported.warnings,
        machine=Machine(hardware=settings.hardware),
        origin=Origin(
            file=one_line(path.absolute().name),
            digest=digest,
            layout=table.attrs["layout"],
            first_epoch_compiles=settings.first_epoch_compiles,
            includes_evaluation=True if named else settings.includes_evaluation,
        ),
        history=imported.history,
    )
    remarks = [f"Left out: {', '.join(imported.left_out)}."] if imported.left_out else []
    if overruled := [axis for axis in named if getattr(given, axis) not in (None, named[axis])]:
        remarks.append(f"Its name sets its {' and '.join(overruled)}; rename it to use --set.")
    batch, mean = spec.cell.batch, table.attrs.get("mean_batch")
    if not named and given.batch not in (None, batch):
        remarks.append(
            f"It states a batch of {batch}, which is used instead of --set batch={given.batch}."
        )
    elif mean and not 0.9 <= batch / mean <= 1.25:  # the last batch of an epoch may be short
        remarks.append(f"It averages {mean:.0f} samples per step; check that its batch is {batch}.")
    return record, [*remarks, *imported.remarks, *imported.warnings]


class Shelving:
    """Adds records to a folder. What it holds is indexed once, so no addition searches it."""

    def __init__(self, folder: StudyFolder, shelved: Shelved) -> None:
        self._folder = folder
        self._copies: dict[tuple[str, str], Copies] = defaultdict(Copies)
        self._next_repeat: dict[str, int] = defaultdict(int)
        self._paths: dict[str, Path] = {}  # by history, the first that has it
        for key, records in shelved.items():
            kept = {record.id for record in current(records)}
            for record in records:
                self._index(key, record, counts=record.id in kept)

    def add(self, record: Record, repeat: int | None) -> str:
        key, name = record.spec.key, record.spec.cell.name
        copies = self._copies[key, repr(record.machine)]
        if copies.holds(record):
            return f"already imported as {name}; nothing added."
        shorter = copies.take_lesser(record)
        if repeat is None:
            repeat = shorter[0].spec.repeat if shorter else self._next_repeat[key]
        replaced = [other.id for other in shorter]
        record = replace(record, spec=replace(record.spec, repeat=repeat), supersedes=replaced)
        store(self._folder, record)
        outcome = f"{name}, repeat {repeat}, {counted(len(record.history.steps), 'epoch')}."
        if shorter:
            outcome += " It replaces a shorter copy of the same history."
        if twin := self._paths.get(repr(record.history)):
            outcome += (
                f" The same history is also {twin}. If that was a mistake, delete it and its "
                "cell in study.json."
            )
        self._index(key, record, counts=True)
        return outcome

    def _index(self, key: str, record: Record, *, counts: bool) -> None:
        repeat = record.spec.repeat
        self._next_repeat[key] = max(self._next_repeat[key], repeat + 1)
        if record.origin:
            path = self._folder.runs / key / f"{repeat}-{record.id}.json"
            self._paths.setdefault(repr(record.history), path)
            if counts:
                self._copies[key, repr(record.machine)].add(record)


def manifest_with(
    folder: StudyFolder, shelved: Shelved, new: list[Record], settings: Settings
) -> Manifest:
    stored = [record for records in shelved.values() for record in records]
    manifest = read_manifest(folder) if folder.manifest.exists() else plain_manifest(folder, stored)
    # A folder that lists no cells shows all its records, and must go on doing so.
    specs = (record.spec for record in (new if manifest.cells else [*stored, *new]))
    entries = {entry.key: entry for entry in manifest.cells}
    for spec in sorted(specs, key=lambda spec: tuple(vars(spec.cell).values())):
        entries.setdefault(spec.key, Entry(spec.cell, spec.key, spec.shape))
    baseline = settings.baseline.model_dump(exclude_none=True)
    cells = [entry.cell.levels.items() for entry in entries.values()]
    if baseline and not any(baseline.items() <= cell for cell in cells):
        raise UserError(f"--set baseline: {baseline} matches no cell. Use the axes of one.")
    origins = [record.origin for record in [*stored, *new]]
    if all(origin and from_name(Path(origin.file)) for origin in origins):
        baseline = baseline or manifest.baseline or {"device": "gpu"}
    return replace(manifest, cells=list(entries.values()), baseline=baseline or manifest.baseline)
