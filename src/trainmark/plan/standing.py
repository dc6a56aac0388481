"""Where one cell stands: which records settle its runs, and what is to be done with it."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from trainmark.records.faults import Code, fault_of
from trainmark.records.read import current
from trainmark.records.record import REVISION, UNFINISHED, Record
from trainmark.records.timing_method import is_timed_as_asked, timed_as
from trainmark.spec.errors import counted
from trainmark.spec.run import RunSpec
from trainmark.study.config import Device
from trainmark.study.source_files import names_in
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


class Standing:
    """Where one cell stands before the policy is asked."""

    def __init__(self, study: Study, spec: RunSpec, situation: Situation) -> None:
        self.study, self.spec, self.situation = study, spec, situation
        self.records = situation.records.get(spec.key, [])
        self.refusal = study.refusal(spec)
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
        settings = self.study.settings
        least_s = settings.timed_seconds if self.spec.may_work_overtime else None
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
