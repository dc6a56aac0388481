"""From history files to records, and their places in a study folder."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from trainmark.analysis.labels import one_line
from trainmark.analysis.load import plain_manifest
from trainmark.paths import StudyFolder
from trainmark.records.manifest import Entry, Manifest, read_manifest, write_manifest
from trainmark.records.read import current, read_records
from trainmark.records.record import History, Machine, Origin, Record
from trainmark.records.write import store
from trainmark.report.outputs import write_tables
from trainmark.spec.errors import UserError, counted
from trainmark.tools.imports.formats import read_source
from trainmark.tools.imports.history import history_of
from trainmark.tools.imports.settings import Settings, from_name, parse_settings, spec_of

ByKey = dict[str, list[Record]]
Epoch = tuple[float | None, ...]
Extent = tuple[int, float, bool]


def import_files(
    files: list[Path],
    folder: StudyFolder,
    settings: list[str],
    target_accuracy: float | None,
    encoding: str | None = None,
) -> None:
    """Nothing is stored unless every file can be read."""
    if target_accuracy is not None and not 0 <= target_accuracy <= 1:
        raise UserError(f"--target-accuracy {target_accuracy:g}: give a fraction, such as 0.94.")
    given = parse_settings([*settings, *([f"encoding={encoding}"] if encoding else [])])
    read = [read_history(path, given) for path in files]
    by_key: ByKey = read_records(folder).records
    manifest = manifest_with(folder, by_key, [record for record, _ in read], given)
    if target_accuracy is not None:
        manifest = replace(manifest, target_accuracy=target_accuracy)
    importer = Importer(folder, by_key)
    try:
        for path, (record, remarks) in zip(files, read, strict=True):
            outcome = importer.add(record, given.repeat)
            print(one_line(" ".join([f"{path}: {outcome}", *remarks])))
        write_manifest(folder, manifest)
        write_tables(folder)
    except OSError as error:
        raise UserError(
            f"{folder.root} cannot be written ({error.strerror}). Choose another --into."
        ) from error
    print(
        f"Tables: {folder.tables}\nFor the figures and the report: trainmark report {folder.root}"
    )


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


class Importer:
    """Adds records to a folder. What it holds is indexed once, so no addition searches it."""

    def __init__(self, folder: StudyFolder, by_key: ByKey) -> None:
        self._folder = folder
        self._copies: dict[tuple[str, str], Copies] = defaultdict(Copies)
        self._next_repeat: dict[str, int] = defaultdict(int)
        self._paths: dict[str, Path] = {}  # by history, the first that has it
        for key, records in by_key.items():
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
    folder: StudyFolder, by_key: ByKey, new: list[Record], settings: Settings
) -> Manifest:
    stored = [record for records in by_key.values() for record in records]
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


@dataclass
class _Node:
    """Stands for the epochs on the way to it."""

    next: dict[Epoch, "_Node"] = field(default_factory=dict)
    longest: Extent = (0, 0, False)  # of the histories that pass through it
    ends: list[Record] = field(default_factory=list)


class Copies:
    """A tree of epochs, so that a look-up takes as long as one history, however many it holds."""

    def __init__(self) -> None:
        self._root = _Node()
        self._by_file: dict[str, Record] = {}
        self._taken: set[str] = set()

    def add(self, record: Record) -> None:
        history, extent = record.history, _extent(record.history)
        for epochs in _forms(history):
            node = self._root
            for epoch in epochs:
                node = node.next.get(epoch) or node.next.setdefault(epoch, _Node())
                node.longest = max(node.longest, extent)
        [self._root, *self._along(_settled(history))][-1].ends.append(record)
        self._by_file[_source(record)] = record

    def holds(self, record: Record) -> bool:
        """Whether it has this history, or a longer copy."""
        epochs = _settled(record.history)
        nodes = list(self._along(epochs))
        return len(nodes) == len(epochs) and nodes[-1].longest >= _extent(record.history)

    def take_lesser(self, record: Record) -> list[Record]:
        """Remove the shorter copies, and a reading of the same file that left columns out."""
        found = []
        for epochs in _forms(record.history):
            for node in self._along(epochs):
                found += node.ends
                node.ends = []
        same = self._by_file.get(_source(record))
        if same and _lacks_columns(same.history, record.history):
            found.append(same)
        lesser = {other.id: other for other in found if other.id not in self._taken}
        self._taken |= lesser.keys()
        return sorted(lesser.values(), key=lambda other: other.spec.repeat)

    def _along(self, epochs: list[Epoch]) -> Iterator[_Node]:
        node = self._root
        for epoch in epochs:
            if epoch not in node.next:
                return
            yield (node := node.next[epoch])


def _source(record: Record) -> str:
    return record.origin.digest if record.origin else record.id


def _epochs(history: History) -> list[Epoch]:
    return list(zip(*(c for name, c in vars(history).items() if name != "steps"), strict=True))


def _forms(history: History) -> list[list[Epoch]]:
    """Also without its times, as a checkpoint's log has none until the run ends."""
    untimed = replace(history, epoch_s=[None] * len(history.steps))
    return [_epochs(history), *([_epochs(untimed)] if any(history.epoch_s) else [])]


def _settled(history: History) -> list[Epoch]:
    """The epochs that a longer copy would repeat: not one that was still under way."""
    epochs = _epochs(history)
    under_way = any(history.steps[-1:]) and not any(history.epoch_s) and any(history.loss[:-1])
    return epochs[:-1] if under_way else epochs


def _extent(history: History) -> Extent:
    return len(history.steps), (history.steps or [0])[-1] or math.inf, any(history.epoch_s)


def _lacks_columns(history: History, fuller: History) -> bool:
    columns = zip(vars(history).values(), vars(fuller).values(), strict=True)
    return history != fuller and all(own == other or set(own) == {None} for own, other in columns)
