"""Looking at the folders and the host, so that the planner need not. Nothing is written."""

from dataclasses import dataclass, field, replace

from trainmark.launch.images.choice import Choice, choose_runtime
from trainmark.launch.images.plan import Stack, in_the_users_environment, stack_of
from trainmark.machine import slurm
from trainmark.machine.gpus import LOCKED, idlest, too_old
from trainmark.machine.hardware import Hardware, Node, lack, nodes_of, probe, this_host
from trainmark.machine.limits import host_memory_bytes
from trainmark.machine.software import (
    host_build,
    is_installed,
    missing_library,
    missing_tpu_library,
)
from trainmark.paths import RunFolder, StudyFolder
from trainmark.plan.planner import CellPlan, Situation, StudyPlan, plan_wave
from trainmark.plan.policies import Policy, fixed_grid, fleet, policy_for
from trainmark.plan.refusals import check_plan
from trainmark.plan.resolve import resolve_studies
from trainmark.plan.units import with_units
from trainmark.records.forecast import read_forecasts
from trainmark.records.read import read_records, read_runs, readable_draft
from trainmark.records.record import Record
from trainmark.spec.run import RunSpec
from trainmark.study.config import Config, Device
from trainmark.study.study import Study
from trainmark.workflow.slurm_request import Request, request_for


@dataclass(frozen=True)
class StudyPlanner:
    """What holds for all of a study's waves in one invocation, whatever is edited meanwhile."""

    study: Study
    policy: Policy
    hardware: Hardware | None  # None on a cluster, where the submitting host's does not matter
    runtime: str | None = None  # until one is chosen, no software counts as missing
    set_aside: frozenset[str] = frozenset()
    absent: dict[str, str] = field(default_factory=dict)  # by device, why a unit cannot be reached

    @property
    def has_one_wave(self) -> bool:
        study = self.study
        is_open = study.seeks_batch or study.settings.budget_minutes
        return self.policy is fixed_grid and not is_open

    def situation(self) -> Situation:
        study = self.study
        requests = {
            name: slurm.memory_request_mb(device.slurm.mem_mb, submitted=self.hardware is None)
            for name, device in study.devices.items()
        }
        # The keys of probes, and of the batches that they find, follow from the records.
        keys = None if study.seeks_batch else (spec.key for spec in study.specs)
        records, begun = read_records(study.folder, keys).records, _begun(study.folder)
        drafts = [draft for draft in begun.values() if draft]
        seen = Situation(records, self.lack, requests, self.set_aside, begun.keys(), drafts=drafts)
        forecasts = read_forecasts(study.folder) if study.seeks_batch else []
        return replace(seen, forecast_batches={f.written_key: f.cell.batch for f in forecasts})

    def lack(self, spec: RunSpec) -> str | None:
        device, here = self.study.devices[spec.cell.device], self.hardware
        if missing := self.absent.get(spec.cell.device):
            return missing
        if here and (missing := lack(spec.shape, device.address, here)):
            return missing
        if device.python or spec.network.command:  # whose packages only a run can tell
            return None
        return self.runtime and _software_lack(self.runtime == "host", spec, device, here)


@dataclass(frozen=True)
class Plan:
    """The first wave of each study."""

    studies: list[StudyPlan]
    hardware: Hardware | None
    choice: Choice | None  # None if no run has hardware and lacks a record
    planners: list[StudyPlanner] = field(default_factory=list)


def make_plan(config: Config, *, cluster: bool = False, site: Request | None = None) -> Plan:
    """`site` holds the default resources of the cluster's profile."""
    studies = resolve_studies(config)
    hardware = None if cluster else probe()
    planners = [_planner(study, hardware, site or {}, config.only_nodes) for study in studies]
    situations = [planner.situation() for planner in planners]
    if config.remeasure:
        stored = (records for each in situations for records in each.records.values())
        ids = frozenset(record.id for records in stored for record in records)
        planners = [replace(planner, set_aside=ids) for planner in planners]

    def first_waves() -> list[StudyPlan]:
        return [
            plan_wave(c.study, c.policy, replace(seen, lack=c.lack, set_aside=c.set_aside))
            for c, seen in zip(planners, situations, strict=True)
        ]

    plans = first_waves()
    if not (to_run := [cell for plan in plans for cell in plan.cells if cell.action == "run"]):
        return Plan(_checked(plans, hardware), hardware, None, planners)
    # The runtime suits what is to run, and then decides what software is missing.
    in_images = [c for c in to_run if not in_the_users_environment(c.spec, c.device, config)]
    if in_images or config.runtime != "auto":
        is_remote = cluster or slurm.outside_allocation()
        choice = choose_runtime(config, needs_of(in_images), cluster=is_remote)
    else:
        choice = Choice("host", "host, as every run is in your own environment.")
    planners = [replace(planner, runtime=choice.runtime) for planner in planners]
    return Plan(_checked(first_waves(), hardware), hardware, choice, planners)


def _planner(
    study: Study, hardware: Hardware | None, site: Request, only_nodes: list[str]
) -> StudyPlanner:
    def nodes_for(device: Device) -> list[Node]:
        if hardware:
            return [this_host(hardware.driver, device.slurm.gpu_model)]
        wish = request_for(device, site)
        partition, constraint = (
            str(wish.get(key, "")) for key in ("slurm_partition", "constraint")
        )
        return nodes_of(partition, constraint, device.slurm.gpu_model)

    policy, absent = policy_for(study.settings), dict[str, str]()
    if any(device.each for device in study.devices.values()):
        policy, (study, absent) = fleet, with_units(study, nodes_for, only_nodes)
    return StudyPlanner(study, policy, hardware, absent=absent)


def _checked(plans: list[StudyPlan], hardware: Hardware | None) -> list[StudyPlan]:
    for plan in plans:
        check_plan(plan, host_memory_bytes() / 2**20 if hardware else None)
    return plans


def needs_of(cells: list[CellPlan]) -> list[tuple[Device, Stack]]:
    pairs = {(id(cell.device), stack_of(cell.spec)): cell.device for cell in cells}
    return [(device, framework) for (_, framework), device in pairs.items()]


def _begun(folder: StudyFolder) -> dict[str, Record | None]:
    """The runs that left a checkpoint or a draft, unless only their tidying up was cut off."""
    drafts = {}
    for run in map(RunFolder, folder.work.glob("*-*/")):
        draft = readable_draft(run)
        is_stored = draft and any(draft.id == each.id for each in read_runs(folder, draft.spec.key))
        if (draft or run.checkpoints()) and not is_stored:
            drafts[run.root.name] = draft
    return drafts


def _software_lack(
    on_host: bool, spec: RunSpec, device: Device, here: Hardware | None
) -> str | None:
    framework, shape = spec.cell.framework, spec.shape
    is_ready_image = bool(device.image) and not on_host
    on_host = on_host and is_installed(stack_of(spec), shape.kind)  # or it gets a locked one
    if on_host and spec.network.library and (missing := missing_library(spec.network.library)):
        return missing
    # On a cluster, a job that cannot use its device fails and says so; a skip is easily overlooked.
    if here is None or shape.kind == "cpu":
        return None
    if shape.kind == "tpu":
        return missing_tpu_library(framework) if on_host else None
    # What a ready image holds is not known, so it is never refused.
    build = host_build(framework) if on_host else None if is_ready_image else LOCKED[framework]
    gpus = idlest(here.driver.gpus, shape.replicas or 1, shape.gpu_model)
    return too_old(None, gpus, framework, build) if build else None
