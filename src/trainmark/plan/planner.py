"""One wave of a study: what its policy asks for, why, and in what order. It touches no file."""

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from trainmark.plan.policies import Policy
from trainmark.records.manifest import Manifest
from trainmark.records.read import current
from trainmark.records.record import UNFINISHED, Record
from trainmark.spec.cell import Cell
from trainmark.spec.errors import counted
from trainmark.spec.run import RunSpec
from trainmark.spec.support import unsupported_reason
from trainmark.study.config import Device
from trainmark.study.study import Study


@dataclass(frozen=True)
class Situation:
    """What the planner is told of the study's folder, the host and the invocation."""

    records: Mapping[str, list[Record]]  # by key, superseded or not
    lack: Callable[[RunSpec], str | None] = lambda spec: None  # of hardware or software
    memory_request_mb: Mapping[str, int | None] = field(default_factory=dict)  # by device
    set_aside: Collection[str] = ()  # the ids of records that are to be measured again
    begun: Collection[str] = ()  # the names of runs that were cut off
    issued: Collection[str] = ()  # and of those in this invocation's earlier waves


@dataclass(frozen=True)
class CellPlan:
    spec: RunSpec  # as its repeat 0
    device: Device
    records: list[Record]
    action: Literal["run", "done", "skip"]
    reason: str
    repeats: tuple[int, ...] = ()  # those to run
    lack: str | None = None  # the hardware or framework that is missing here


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
    cells: list[CellPlan]

    def manifest(self) -> Manifest:
        lacks = {cell.spec.cell: cell.lack for cell in self.cells}
        return self.study.manifest(lambda spec: lacks[spec.cell])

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
                runs.append(PendingRun(cell, repeat, _ceiling_key(cell) not in has_ceiling))
                has_ceiling.add(_ceiling_key(cell))
        return runs


def _ceiling_key(cell: CellPlan) -> tuple[str, str, str]:
    return cell.spec.cell.device, cell.spec.cell.precision, cell.spec.cell.framework


def plan_wave(study: Study, policy: Policy, situation: Situation) -> StudyPlan:
    standings = [_Standing(study, spec, situation) for spec in study.specs]
    able = tuple(each.spec for each in standings if each.refusal is None and not each.lack)
    settled = {each.spec.key: each.settled for each in standings}
    asked: dict[Cell, list[int]] = defaultdict(list)
    for run in policy.next_wave(replace(study, specs=able), settled) if able else ():
        asked[run.cell].append(run.repeat)
    return StudyPlan(study, [each.plan(asked[each.spec.cell]) for each in standings])


def why_again(header: Record, memory_request_mb: int | None) -> str | None:
    """Why this record does not settle its run, or None if it does."""
    if header.status in UNFINISHED:
        return f"The last attempt ended as {header.status}: {header.reason}"
    if header.status == "oom" and header.launch.memory_request_mb != memory_request_mb:
        return "It ran out of memory, and the memory request has changed since."
    if header.status == "oom" and header.disturbance.other_gpu_processes:
        return "It ran out of memory while another process held the device."
    return None


class _Standing:
    """Where one cell stands before the policy is asked."""

    def __init__(self, study: Study, spec: RunSpec, situation: Situation) -> None:
        self.study, self.spec, self.situation = study, spec, situation
        self.records = situation.records.get(spec.key, [])
        self.refusal = unsupported_reason(spec)
        self.lack = None if self.refusal else situation.lack(spec)
        self.settled: list[Record] = []
        self.again: dict[int, str] = {}  # by repeat, why its record does not settle it
        for record in current(self.records):
            if reason := self._why_again(record):
                self.again.setdefault(record.spec.repeat, reason)
                continue
            self.settled.append(record)
            if record.status == "unsupported":
                self.refusal = self.refusal or record.reason

    def _why_again(self, record: Record) -> str | None:
        situation, name = self.situation, f"{self.spec.key}-{record.spec.repeat}"
        if record.id in situation.set_aside:
            return "remeasure is set."
        reason = why_again(record, situation.memory_request_mb.get(self.spec.cell.device))
        if not reason and name in situation.begun and not self.lack:
            return "It was cut off while it was being measured again."
        return reason

    def plan(self, asked: list[int]) -> CellPlan:
        spec, wanted = self.spec, self.study.settings.least_repeats
        skipped = CellPlan(spec, self.study.devices[spec.cell.device], self.records, "skip", "")
        if self.refusal is not None:
            return replace(skipped, reason=self.refusal)
        # Or a run that never settles, such as one that is always short of memory, would loop.
        repeats = sorted({n for n in asked if f"{spec.key}-{n}" not in self.situation.issued})
        if repeats:
            again = next((self.again[n] for n in repeats if n in self.again), "")
            runs = counted(max(wanted, repeats[-1] + 1), "run")
            reason = f"{len(repeats)} of {runs} to measure. {again}".strip()
            return replace(skipped, action="run", reason=reason, repeats=tuple(repeats))
        if self.lack and set(range(wanted)) - {record.spec.repeat for record in self.settled}:
            return replace(skipped, reason=self.lack, lack=self.lack)
        odd = next((record for record in self.settled if record.status != "ok"), None)
        kept = f" Kept as {odd.status}: {odd.reason}" if odd else ""
        reason = f"{counted(len(self.settled), 'run')} stored.{kept}"
        return replace(skipped, action="done", reason=reason, lack=self.lack)
