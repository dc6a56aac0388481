"""A study folder's records, sorted into the rows of its tables."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property

from trainmark.analysis.grouping import distinct, grouped
from trainmark.analysis.old_secrets import without_secrets
from trainmark.analysis.run import Run, measure, metric_name
from trainmark.paths import StudyFolder
from trainmark.records.manifest import Entry, Manifest, read_manifest
from trainmark.records.read import current, read_records
from trainmark.records.record import Machine, Record
from trainmark.records.timing_method import timed_alike, timed_as
from trainmark.spec.cell import Cell
from trainmark.spec.errors import UserError
from trainmark.spec.metrics import Target
from trainmark.spec.run import Shape
from trainmark.spec.secrets import known_secrets

# A cell takes the first of these that any of its runs has. The other runs bring a warning.
STATUSES = ("ok", "invalid", "diverged", "oom", "unsupported", "timeout", "failed", "skipped")
PENDING = "pending"


@dataclass(frozen=True, eq=False)
class CellRuns:
    """The current runs of one spec on one model of hardware: one row of summary.csv."""

    cell: Cell
    key: str
    shape: Shape
    status: str
    reason: str = ""
    hardware: str | None = None
    runs: tuple[Run, ...] = ()
    variant: str = ""  # what sets it apart, where one profile's name stands for several things
    largest: bool = False  # its batch is the one found for `batch: max`
    is_sequential: bool = False  # its rounds went on until they showed enough

    @cached_property
    def counted(self) -> list[Run]:
        """The runs behind its numbers."""
        return [run for run in self.runs if run.record.status == self.status]

    @property
    def imported(self) -> bool:
        return any(run.record.origin for run in self.runs)

    @property
    def metric_name(self) -> str | None:
        return next(
            (metric_name(run.record) for run in self.counted if run.metric is not None), None
        )

    @property
    def name(self) -> str:
        return f"{self.cell.name} ({self.variant})" if self.variant else self.cell.name

    @property
    def replicas(self) -> int | None:
        if self.imported or self.shape.total_replicas:
            return self.shape.total_replicas
        seen = (run.record.evidence for run in self.counted)
        return next((evidence.replicas for evidence in seen if evidence), None)


@dataclass(frozen=True)
class Results:
    manifest: Manifest  # made up from the records if the folder has none
    cells: list[CellRuns]
    stored: list[Record]  # all that could be read, in the tables or not
    problems: list[str]  # a sentence for each file that could not be used
    notes: list[str]  # what else the tables leave out


def load_results(folder: StudyFolder) -> Results:
    on_disk = read_records(folder)
    manifest, problems = None, []
    if folder.manifest.exists():
        try:
            manifest = read_manifest(folder)
        except UserError as error:
            problems = [f"{error} Every record is shown, with no baseline."]
    manifest, on_disk, still_stored = without_secrets(manifest, on_disk)
    stored = [record for records in on_disk.records.values() for record in records]
    problems += on_disk.problems
    if manifest is None and not stored:
        raise UserError(" ".join(problems[:3]) or _not_a_study(folder))

    timed = {key: records for key, records in on_disk.records.items() if not records[0].spec.probe}
    by_key = {key: kept for key, records in timed.items() if (kept := current(records))}
    entries = {entry.key: entry for entry in manifest.cells} if manifest else {}
    unlisted = [
        Entry(records[0].spec.cell, key, records[0].spec.shape)
        for key, records in by_key.items()
        if key not in entries and (not entries or records[0].origin)
    ]
    entries |= {entry.key: entry for entry in sorted(unlisted, key=lambda e: astuple(e.cell))}
    manifest = manifest or plain_manifest(folder, stored)
    # Every table carries the name, so a rehearsal's must say what it is.
    if manifest.rehearsal and "rehearsal" not in manifest.name:
        manifest = replace(manifest, name=f"{manifest.name}-rehearsal")
    cells = rows_of(replace(manifest, cells=list(entries.values())), by_key)
    # The outputs must not depend on where the folder lies.
    problems = [problem.removeprefix(f"{folder.root}{os.sep}") for problem in problems]
    problems = list(map(known_secrets().filtered, problems))
    probes = sum(record.spec.probe for record in stored)
    notes = [*still_stored, *_left_out(len(stored) - probes, probes, by_key, entries)]
    return Results(manifest, cells, stored, problems, notes)


def rows_of(manifest: Manifest, by_key: Mapping[str, Sequence[Record]]) -> list[CellRuns]:
    """The rows of the cells that it lists, from their current records."""
    return _with_variants(
        [
            replace(row, largest=entry.largest, is_sequential=manifest.is_sequential)
            for entry in manifest.cells
            for row in _rows(entry, list(by_key.get(entry.key, ())), manifest.goal)
        ]
    )


def _not_a_study(folder: StudyFolder) -> str:
    inside = sorted({path.parent for path in folder.root.glob("*/runs")})
    hint = f"Did you mean {inside[0]}?" if inside else "Name a folder such as results/quick."
    return f"{folder.root} has no study.json and no records under runs/. {hint}"


def plain_manifest(folder: StudyFolder, stored: list[Record]) -> Manifest:
    rehearsal = any(record.spec.rehearsal for record in stored)
    return Manifest(name=folder.root.resolve().name, rehearsal=rehearsal)


def _rows(entry: Entry, records: list[Record], target: Target | None) -> list[CellRuns]:
    if not records:
        reason = entry.reason if entry.status else "Not measured yet."
        return [CellRuns(entry.cell, entry.key, entry.shape, entry.status or PENDING, reason)]
    rows = []
    by_hardware = _by_hardware(records).items()
    for hardware, alike in (
        (name, part) for name, same in by_hardware for part in _by_timing(same)
    ):
        status = min((record.status for record in alike), key=STATUSES.index)
        reasons = (record.reason for record in alike if record.status == status)
        runs = tuple(measure(record, target) for record in alike)
        reason = next(filter(None, reasons), "")
        rows.append(CellRuns(entry.cell, entry.key, entry.shape, status, reason, hardware, runs))
    return rows


def _by_hardware(records: list[Record]) -> dict[str | None, list[Record]]:
    """One GPU model splits further by the CPU that feeds it."""
    cpus = distinct({record.machine.hardware: record.machine.cpu or None} for record in records)

    def model(machine: Machine) -> str | None:
        several = machine.hardware and machine.cpu and len(cpus[machine.hardware]) > 1
        return f"{machine.hardware} with {machine.cpu}" if several else machine.hardware

    groups = grouped((model(record.machine), record) for record in records)
    # A run that crashed before it saw its hardware has no timing to pool.
    if len(groups) == 2 and None in groups and not any(r.timing.window_s for r in groups[None]):
        return {next(filter(None, groups)): records}
    return {hardware: groups[hardware] for hardware in sorted(groups, key=lambda name: name or "")}


def _by_timing(records: list[Record]) -> list[list[Record]]:
    """A run with no timing goes with the first that have one."""
    firsts: list[Record] = []

    def place(record: Record) -> int:
        if record.timing.window_s and not any(timed_alike(each, record) for each in firsts):
            firsts.append(record)
        return next((n for n, each in enumerate(firsts) if timed_alike(each, record)), 0)

    return list(grouped((place(record), record) for record in records).values())


def _with_variants(cells: list[CellRuns]) -> list[CellRuns]:
    def source(row: CellRuns) -> str:
        return ", ".join(filter(None, [row.hardware, "imported" * row.imported]))

    sources = distinct({row.cell.device: source(row) or None} for row in cells)
    mixed = {device for device in sources if len(sources[device]) > 1}
    named = [
        replace(row, variant=source(row)) if row.cell.device in mixed else row for row in cells
    ]
    twins = Counter(row.name for row in named)
    timings = Counter((row.key, row.hardware) for row in named)

    def apart(row: CellRuns) -> CellRuns:
        if timings[row.key, row.hardware] > 1:
            timed = next(run.record for run in row.runs if run.record.timing.window_s)
            variant = ", ".join(filter(None, [row.variant, f"timed {timed_as(timed)}"]))
            return replace(row, variant=variant)
        return replace(row, variant=f"{source(row)} {row.key[-6:]}".strip())

    return [apart(row) if twins[row.name] > 1 else row for row in named]


def _left_out(
    stored: int, probes: int, by_key: dict[str, list[Record]], entries: dict[str, Entry]
) -> list[str]:
    replaced = stored - sum(map(len, by_key.values()))
    unlisted = sum(len(records) for key, records in by_key.items() if key not in entries)
    counts = {
        "that later ones replaced": replaced,
        "of cells or settings that study.json does not list": unlisted,
        "of probes for the largest batch": probes,
    }
    return [
        f"Records {which} are kept under runs/ and left out of the tables: {count}."
        for which, count in counts.items()
        if count
    ]
