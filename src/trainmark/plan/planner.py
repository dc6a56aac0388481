"""One wave of a study: what its policy asks for, why, and in what order. It writes no file."""

import math
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

from trainmark.analysis.grouping import grouped
from trainmark.analysis.spending import Pace, spent_s
from trainmark.plan.largest_batch import sized
from trainmark.plan.policies import Policy
from trainmark.records.faults import Code, fault_of
from trainmark.records.forecast import forecast_key
from trainmark.records.manifest import Manifest
from trainmark.records.read import current, has_other_files
from trainmark.records.record import REVISION, UNFINISHED, Record
from trainmark.records.timing_method import is_timed_as_asked, timed_as
from trainmark.spec.cell import LARGEST
from trainmark.spec.errors import counted
from trainmark.spec.files import stamp_of
from trainmark.spec.run import RunSpec
from trainmark.study.config import Device
from trainmark.study.sources import names_in
from trainmark.study.study import Study

_WITHOUT_MODELS = {"keras", "tensorflow", "jax", "numpy", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Situation:
    """What the planner is told of the study's folder, the host and the invocation."""

    records: Mapping[str, list[Record]]  # by key, superseded or not
    lack: Callable[[RunSpec], str | None] = lambda spec: None  # of hardware or software
    memory_request_mb: Mapping[str, int | None] = field(default_factory=dict)  # by device
    set_aside: Collection[str] = ()  # the ids of records that are to be measured again
    begun: Collection[str] = ()  # the names of runs that were cut off
    issued: Collection[str] = ()  # and of those in this invocation's earlier waves
    drafts: Sequence[Record] = ()  # of runs that were cut off, whose time is spent too
    forecast_batches: Mapping[str, int] = field(default_factory=dict)  # by forecast_key


@dataclass(frozen=True)
class CellPlan:
    spec: RunSpec  # as its repeat 0
    device: Device
    records: list[Record]
    action: Literal["run", "done", "skip"]
    reason: str
    repeats: tuple[int, ...] = ()  # those to run
    lack: str | None = None  # the hardware or framework that is missing here


def why_again(header: Record, memory_request_mb: int | None) -> str | None:
    """Why this record does not settle its run, or None if it does."""
    if header.status in UNFINISHED:
        return f"The last attempt ended as {header.status}: {header.reason}"
    if header.status == "oom" and header.launch.memory_request_mb != memory_request_mb:
        return "It ran out of memory, and the memory request has changed since."
    if header.status == "oom" and header.disturbance.other_gpu_processes:
        return "It ran out of memory while another process held the device."
    return None


class CellState:
    """Where one cell stands before the policy is asked."""

    def __init__(self, study: Study, spec: RunSpec, situation: Situation) -> None:
        self.study, self.spec, self.situation = study, spec, situation
        self.records = situation.records.get(spec.key, [])
        self.refusal = study.refusal(spec)
        self.lack = None if self.refusal else situation.lack(spec)
        self._stamp_of = cache(stamp_of)
        self.settled: list[Record] = []
        self.again: dict[int, str] = {}  # by repeat, why its record does not settle it
        self.has_failed = False  # in this invocation, in a study that goes on without it
        for record in current(self.records):
            is_issued = f"{spec.key}-{record.spec.repeat}" in situation.issued
            if study.settings.keep_going and is_issued and record.status in UNFINISHED:
                self.has_failed, self.refusal = True, record.reason
            if reason := self._why_again(record):
                self.again.setdefault(record.spec.repeat, reason)
                continue
            self.settled.append(record)
            if record.status == "unsupported":
                self.refusal = self.refusal or record.reason

    @property
    def set_aside(self) -> list[int]:
        """The repeats whose finished runs are yet to be measured again."""
        return [
            record.spec.repeat
            for record in current(self.records)
            if record.id in self.situation.set_aside or self._why_outdated(record)
        ]

    def _why_again(self, record: Record) -> str | None:
        situation, name = self.situation, f"{self.spec.key}-{record.spec.repeat}"
        if record.id in situation.set_aside:
            return "remeasure is set."
        reason = why_again(record, situation.memory_request_mb.get(self.spec.cell.device))
        if not reason and not self.lack:
            reason = self._why_outdated(record)
        if not reason and name in situation.begun and not self.lack:
            return "It was cut off while it was being measured again."
        return reason

    def _why_outdated(self, record: Record) -> str | None:
        # Today's spec has the same hash, and also says how the run would be trained now.
        if record.revision < REVISION and (
            fault := fault_of(replace(record, spec=self.spec), self._code)
        ):
            return fault
        directory = self.study.directories.get(self.spec.cell.network)
        if directory and has_other_files(record, directory, self._stamp_of):
            return "A file that the script reads has been edited."
        settings = self.study.settings
        least_s = settings.timed_seconds if self.spec.can_be_timed_further else None
        if self.spec.probe or is_timed_as_asked(record, settings.interleave, least_s):
            return None
        return f"It was timed {timed_as(record)}, and interleave or timed_seconds has changed."

    @cached_property
    def _code(self) -> Code:
        files = [f for f in self.study.files.get(self.spec.cell.network, []) if f.suffix == ".py"]
        own = {part for file in files for part in (file.stem, *file.parent.parts)}
        packages = names_in(files)[0] - own - _WITHOUT_MODELS
        return Code(b"\n".join(map(Path.read_bytes, files)), bool(packages) or not files)

    def plan(self, asked: list[int], wants_more: bool, probing: bool) -> CellPlan:
        spec, wanted = self.spec, self.study.settings.least_repeats
        skipped = CellPlan(spec, self.study.devices[spec.cell.device], self.records, "skip", "")
        if self.refusal is not None:
            return replace(skipped, reason=self.refusal)
        # Or a run that never settles, such as one that is always short of memory, would loop.
        repeats = sorted({n for n in asked if f"{spec.key}-{n}" not in self.situation.issued})
        if repeats:
            again = next((self.again[n] for n in repeats if n in self.again), "")
            runs = counted(max(wanted, repeats[-1] + 1), "run")
            what = f"{len(repeats)} of {runs} to measure."
            if spec.probe:
                what = "A probe for the largest batch. More follow, and then its timed runs."
            elif self.study.is_sequential:
                what = f"{counted(len(repeats), 'run')} to measure, and more if they are needed."
            reason = f"{what} {again}".strip()
            return replace(skipped, action="run", reason=reason, repeats=tuple(repeats))
        if self.lack and set(range(wanted)) - {record.spec.repeat for record in self.settled}:
            return replace(skipped, reason=self.lack, lack=self.lack)
        if wants_more and not asked:
            reason = f"{counted(len(self.settled), 'run')} stored. The budget allows no more."
            return replace(skipped, action="done" if self.settled else "skip", reason=reason)
        if probing and not self.settled:
            return replace(skipped, action="run", reason="It waits for the largest batches.")
        odd = next((record for record in self.settled if record.status != "ok"), None)
        kept = f" Kept as {odd.status}: {odd.reason}" if odd else ""
        reason = f"{counted(len(self.settled), 'run')} stored.{kept}"
        return replace(skipped, action="done", reason=reason, lack=self.lack)


@dataclass(frozen=True)
class PendingRun:
    cell: CellPlan
    repeat: int
    measure_ceiling: bool

    @property
    def name(self) -> str:
        return f"{self.cell.spec.key}-{self.repeat}"

    @property
    def supersedes(self) -> list[str]:
        return [record.id for record in self.cell.records if record.spec.repeat == self.repeat]


@dataclass(frozen=True)
class StudyPlan:
    study: Study
    cells: list[CellPlan]  # a probe stands for the cell whose batch it seeks

    def manifest(self) -> Manifest:
        lacks = {cell.spec.key: cell.lack for cell in self.cells}
        return self.study.manifest(lambda spec: lacks.get(spec.key))

    def pending(self) -> list[PendingRun]:
        """A repeat is a round: each cell once, in a seeded shuffled order."""
        has_ceiling = {
            _ceiling_key(cell)
            for cell in self.cells
            for record in current(cell.records)
            if record.cost.ceiling_flops_per_s and record.spec.repeat not in cell.repeats
        }
        rounds = defaultdict(list)
        for cell in self.cells:
            for repeat in cell.repeats:
                rounds[repeat].append(cell)
        runs = []
        for repeat, cells in sorted(rounds.items()):
            random.Random(f"{self.study.settings.seed} {repeat}").shuffle(cells)
            for cell in cells:
                measures = not cell.spec.probe and _ceiling_key(cell) not in has_ceiling
                runs.append(PendingRun(cell, repeat, measures))
                has_ceiling |= {_ceiling_key(cell)} if measures else set()
        return runs


def _ceiling_key(cell: CellPlan) -> tuple[str, str, str]:
    return cell.spec.cell.device, cell.spec.cell.precision, cell.spec.cell.framework


def plan_wave(study: Study, policy: Policy, situation: Situation) -> StudyPlan:
    """Probes come first and alone, so that every round holds all of its cells."""
    study, states, seen = _with_batches(study, situation)
    able = [each for each in states if each.refusal is None and not each.lack]
    if any(each.has_failed for each in states) and not _can_compare(study, able):
        able = []
    if budget := study.settings.budget_minutes:
        study = replace(study, seconds_left=60 * budget - _spent_s(seen, situation))
    if not (wave := [each.spec for each in able if each.spec.probe]) and able:
        settled = {each.spec.key: each.settled for each in states}
        wave = policy(replace(study, specs=tuple(each.spec for each in able)), settled)
        # Or old rounds that the policy does not come to again would stay in the tables.
        stale = ((each.spec.key, n) for each in able for n in each.set_aside)
        wave += study.runs(stale) if study.is_sequential else []
    asked = _repeats(wave)
    granted = _repeats(_within_budget(wave, study, seen)) if budget else asked
    waits = any(run.probe for run in wave)
    plans = [
        each.plan(granted[_place(each.spec)], bool(asked[_place(each.spec)]), waits)
        for each in states
    ]
    return StudyPlan(study, plans)


def _can_compare(study: Study, able: list[CellState]) -> bool:
    baseline = study.baseline.items()
    kinds = {all(each.spec.cell.value(axis) == v for axis, v in baseline) for each in able}
    return not baseline or len(kinds) == 2


def _with_batches(
    study: Study, situation: Situation
) -> tuple[Study, list[CellState], list[CellState]]:
    """The study with the batches found so far, its cells' states, and those of all tried."""
    seen: dict[str, CellState] = {}

    def state_of(spec: RunSpec) -> CellState:
        if spec.key not in seen:
            seen[spec.key] = CellState(study, spec, situation)
        return seen[spec.key]

    specs, states, largest, unsupported = {}, {}, set(), {}
    for written in study.specs:
        spec = written
        if written.cell.batch == LARGEST:
            forecast = situation.forecast_batches.get(forecast_key(written))
            spec = sized(written, lambda tried: state_of(tried).settled, forecast)
        found = state_of(spec)
        if spec.probe and (found.refusal or found.lack):
            found, refusal = state_of(written), found.refusal
            if refusal:
                found.refusal = unsupported[written.key] = refusal
        elif spec is not written and not spec.probe:
            largest.add(spec.key)
        listed = written if spec.probe else spec
        specs[listed.key], states[listed.key] = listed, found
    sized_study = replace(
        study, specs=tuple(specs.values()), largest=frozenset(largest), unsupported=unsupported
    )
    return sized_study, list(states.values()), list(seen.values())


def _repeats(wave: list[RunSpec]) -> dict[object, list[int]]:
    return grouped((_place(run), run.repeat) for run in wave)


def _place(spec: RunSpec) -> object:
    """It tells a wave's cells apart as their keys would, without a hash for every run."""
    return spec.cell, spec.shape, spec.probe


def _spent_s(seen: list[CellState], situation: Situation) -> float:
    """Crashes count. Measurements that later ones replaced, or are to replace, do not."""
    crashed = [r for each in seen for r in each.records if r.status in UNFINISHED]
    finished = [r for each in seen for r in current(each.records) if r.status not in UNFINISHED]
    records = [*crashed, *finished, *situation.drafts]
    return spent_s(record for record in records if record.id not in situation.set_aside)


def _within_budget(wave: list[RunSpec], study: Study, seen: list[CellState]) -> list[RunSpec]:
    records = [record for each in seen for record in each.settled]
    pace = Pace(records)
    kept = pace.affordable(wave, study.seconds_left if records else math.inf)
    if all(map(pace.knows, kept)):
        return kept
    # One round shows how long the next will take.
    return [run for run in kept if run.repeat == kept[0].repeat]
