"""From a history file to a record, and its place in a study folder."""

import hashlib
import json
from dataclasses import asdict, replace
from pathlib import Path

from trainmark.analysis.labels import one_line
from trainmark.analysis.load import plain_manifest
from trainmark.importers.formats import read_content, read_table
from trainmark.importers.history import history_of
from trainmark.importers.settings import Settings, from_name, spec_of
from trainmark.records.manifest import Entry, Manifest, read_manifest
from trainmark.records.read import current
from trainmark.records.record import History, Machine, Origin, Record
from trainmark.records.write import store
from trainmark.spec.errors import UserError
from trainmark.spec.paths import StudyFolder

Shelved = dict[str, list[Record]]


def read_history(path: Path, settings: Settings) -> tuple[Record, list[str]]:
    """The record, and what to tell the user about it."""
    try:
        content = read_content(path)
        table = read_table(content, path.suffix, settings.column)
        imported, spec = history_of(table, settings), spec_of(path, settings)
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
            file=one_line(path.name),
            digest=hashlib.sha256(content).hexdigest(),
            layout=table.attrs["layout"],
            first_epoch_compiles=settings.first_epoch_compiles,
            includes_evaluation=True if named else settings.includes_evaluation,
        ),
        history=imported.history,
    )
    remarks = [f"Left out: {', '.join(imported.left_out)}."] if imported.left_out else []
    if overruled := [axis for axis in named if getattr(settings, axis) not in (None, named[axis])]:
        remarks.append(f"Its name sets its {' and '.join(overruled)}; rename it to use --set.")
    return record, remarks


def add_record(record: Record, folder: StudyFolder, shelved: Shelved, settings: Settings) -> str:
    siblings = shelved.setdefault(record.spec.key, [])
    alike = [other for other in current(siblings) if other.machine == record.machine]
    name, epochs = record.spec.cell.name, len(record.history.steps)
    if any(_begins_with(other.history, record.history) for other in alike):
        return f"already imported as {name}; nothing added."
    shorter = [other for other in alike if _begins_with(record.history, other.history)]
    repeat = settings.repeat
    if repeat is None:
        following = max((other.spec.repeat + 1 for other in siblings), default=0)
        repeat = shorter[0].spec.repeat if shorter else following
    record = replace(
        record, spec=replace(record.spec, repeat=repeat), supersedes=[other.id for other in shorter]
    )
    store(folder, record)
    outcome = f"{name}, repeat {repeat}, {epochs} epoch{'s' * (epochs != 1)}."
    if shorter:
        outcome += " It replaces a shorter copy of the same history."
    for key, records in shelved.items():
        if twin := next((other for other in records if other.history == record.history), None):
            path = folder.runs / key / f"{twin.spec.repeat}-{twin.id}.json"
            outcome += (
                f" The same history is also {path}. If that was a mistake, delete it and its "
                "cell in study.json."
            )
    siblings.append(record)
    return outcome


def _begins_with(history: History, start: History) -> bool:
    epochs = len(start.steps)
    return all(getattr(history, name)[:epochs] == column for name, column in vars(start).items())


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
    cells = [vars(entry.cell).items() for entry in entries.values()]
    if baseline and not any(baseline.items() <= cell for cell in cells):
        raise UserError(f"--set baseline: {baseline} matches no cell. Use the axes of one.")
    origins = [record.origin for record in [*stored, *new]]
    if all(origin and from_name(Path(origin.file)) for origin in origins):
        baseline = baseline or manifest.baseline or {"device": "gpu"}
    return replace(manifest, cells=list(entries.values()), baseline=baseline or manifest.baseline)
