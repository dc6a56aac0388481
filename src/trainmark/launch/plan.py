"""Which runs are still to be measured, and in what order. The record store decides."""

import random
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal

from trainmark.launch import slurm
from trainmark.launch.gpus import LOCKED, idlest, too_old
from trainmark.launch.hardware import Hardware, counted, lack, probe
from trainmark.launch.images_auto import Choice, choose_runtime
from trainmark.launch.software import (
    cpu_only_build,
    host_build,
    missing_framework,
    missing_tpu_library,
)
from trainmark.launch.stored import Header, read_headers, standing, why_again
from trainmark.records.manifest import Manifest
from trainmark.records.record import UNFINISHED
from trainmark.study.cell import Framework
from trainmark.study.config import Config, Device
from trainmark.study.resolve import resolve_studies
from trainmark.study.spec import RunSpec
from trainmark.study.study import Study
from trainmark.study.support import unsupported_reason


@dataclass(frozen=True)
class CellPlan:
    spec: RunSpec  # as its repeat 0
    device: Device
    records: list[Header]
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
            if any(record.cost.ceiling_flops_per_s for record in _lasting(cell))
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


def _lasting(cell: CellPlan) -> list[Header]:
    return [record for record in standing(cell.records) if record.spec.repeat not in cell.repeats]


@dataclass(frozen=True)
class Plan:
    studies: list[StudyPlan]
    hardware: Hardware | None  # None on a cluster, where the submitting host's does not matter
    choice: Choice | None  # None if no run has hardware and lacks a record


def make_plan(config: Config, *, cluster: bool = False) -> Plan:
    studies = resolve_studies(config)
    hardware = None if cluster else probe()
    plans = [
        StudyPlan(study, [_plan_cell(study, spec, config, hardware) for spec in study.specs])
        for study in studies
    ]
    to_run = [cell for plan in plans for cell in plan.cells if cell.action == "run"]
    elsewhere = cluster or slurm.outside_allocation()
    choice = choose_runtime(config, needs_of(to_run), cluster=elsewhere) if to_run else None
    if choice:
        plans = [
            replace(plan, cells=[_under(choice.runtime, cell, hardware) for cell in plan.cells])
            for plan in plans
        ]
    return Plan(plans, hardware, choice)


def needs_of(cells: list[CellPlan]) -> list[tuple[Device, Framework]]:
    pairs = {(id(cell.device), cell.spec.cell.framework): cell.device for cell in cells}
    return [(device, framework) for (_, framework), device in pairs.items()]


def _plan_cell(study: Study, spec: RunSpec, config: Config, here: Hardware | None) -> CellPlan:
    device = study.devices[spec.cell.device]
    if reason := unsupported_reason(spec):
        return CellPlan(spec, device, [], "skip", reason)
    records = read_headers(study.folder, spec.key)
    counting = [] if config.remeasure else standing(records)
    if refusal := next((record for record in counting if record.status == "unsupported"), None):
        return CellPlan(spec, device, records, "skip", refusal.reason)

    wanted = study.settings.repeats
    memory_mb = slurm.memory_request_mb(device.slurm.mem_mb, submitted=here is None)
    reasons = [(record.spec.repeat, why_again(record, memory_mb)) for record in counting]
    settled = {repeat for repeat, reason in reasons if reason is None}
    repeats = tuple(repeat for repeat in range(wanted) if repeat not in settled)
    missing = lack(spec.shape, device.address, here) if here else None
    if not repeats:
        return CellPlan(spec, device, records, "done", _outcomes(counting), lack=missing)
    if missing:
        return CellPlan(spec, device, records, "skip", missing, lack=missing)

    again = next((reason for repeat, reason in reasons if reason and repeat in repeats), "")
    if config.remeasure and records:
        again = "remeasure is set."
    reason = f"{len(repeats)} of {counted(wanted, 'run')} to measure. {again}".strip()
    return CellPlan(spec, device, records, "run", reason, repeats)


def _outcomes(records: list[Header]) -> str:
    finished = [record for record in records if record.status not in UNFINISHED]
    odd = next((record for record in finished if record.status != "ok"), None)
    stored = f"{counted(len(finished), 'run')} stored."
    return f"{stored} Kept as {odd.status}: {odd.reason}" if odd else stored


def _under(runtime: str, cell: CellPlan, here: Hardware | None) -> CellPlan:
    if cell.action != "run" or not (missing := _software_lack(runtime == "host", cell, here)):
        return cell
    return replace(cell, action="skip", reason=missing, repeats=(), lack=missing)


def _software_lack(on_host: bool, cell: CellPlan, here: Hardware | None) -> str | None:
    framework, shape = cell.spec.cell.framework, cell.spec.shape
    if on_host and (missing := missing_framework(framework, shape.kind)):
        return missing
    # On a cluster, a job that cannot use its device fails and says so; a skip is easily overlooked.
    if here is None or shape.kind == "cpu":
        return None
    if shape.kind == "tpu":
        return missing_tpu_library(framework) if on_host else None
    if on_host and (missing := cpu_only_build(framework)):
        return missing
    # What a ready image holds is not known, so it is never refused.
    build = host_build(framework) if on_host else None if cell.device.image else LOCKED[framework]
    gpus = idlest(here.driver.gpus, shape.replicas or 1, shape.gpu_model)
    return too_old(None, gpus, framework, build) if build else None
