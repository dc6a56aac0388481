"""The files through which one invocation instructs its jobs.

They lie under a token that is new each time, so no output of an earlier invocation counts.
"""

import os
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from trainmark.data.datasets import data_folder, is_prepared
from trainmark.events import Planned, emit
from trainmark.job import Job
from trainmark.launch.images.build import forget_if_gone
from trainmark.launch.images.plan import ImagePlan, image_for, stack_of
from trainmark.launch.launcher import RunGroup
from trainmark.machine import slurm
from trainmark.machine.software import commit
from trainmark.plan.planner import CellPlan, PendingRun, StudyPlan, plan_wave
from trainmark.records.manifest import write_manifest
from trainmark.records.record import Launch
from trainmark.sections import Dataset
from trainmark.spec.cell import COUNTED
from trainmark.spec.errors import UserError
from trainmark.spec.files import write_atomically
from trainmark.spec.run import NO_DATA
from trainmark.spec.secrets import aliases_in
from trainmark.study.config import Config, Network
from trainmark.study.study import Study
from trainmark.watcher.fixes import EXPERIMENTS
from trainmark.workflow.planning import StudyPlanner
from trainmark.workflow.slurm_jobs import jobs_in_flight
from trainmark.workflow.slurm_request import Request, request_for

# By the name of each group, in the order in which they run, the names of its runs.
Wave = dict[str, list[str]]
_NAMING_FILES = {"source", "command", "files", "directory"}
# What Snakemake, the launcher or the worker sets for a job.
_OF_THREADS = ("OMP", "GOTO", "OPENBLAS", "MKL", "NUMEXPR")
_CHANGED = (
    *(f"{name}_NUM_THREADS" for name in _OF_THREADS),
    "VECLIB_MAXIMUM_THREADS",
    "CUDA_VISIBLE_DEVICES",
)


@dataclass
class Queue:
    folder: Path  # its name is the token
    config: Config
    runtime: str
    site: Request | None  # the default resources on a cluster; None if runs are not submitted
    gres: bool = True  # whether the cluster hands GPUs out
    commit: str | None = field(default_factory=commit)
    callers_variables: dict[str, str | None] = field(
        default_factory=lambda: {name: os.environ.get(name) for name in _CHANGED}
    )
    # By the wildcards of the rule that measures them, after "alone/" or "rounds/".
    groups: dict[str, RunGroup] = field(default_factory=dict)
    datasets: dict[str, tuple[str, Dataset | None]] = field(default_factory=dict)  # by digest
    images: dict[object, ImagePlan | None] = field(default_factory=dict)

    @property
    def cache(self) -> Path:
        return Path(self.config.cache).expanduser().absolute()

    @property
    def jobs(self) -> Iterator[Job]:
        return (job for group in self.groups.values() for job in group.jobs)

    def add_wave(self, planned: StudyPlan, number: int, in_flight: Mapping[str, str] = {}) -> Wave:
        """`in_flight` has the SLURM job that is already measuring a run, by the run's folder."""
        study = planned.study
        of_cell = {id(c): self._group_of(study, c) for c in planned.cells if c.repeats}
        groups: dict[object, RunGroup] = {}
        for run in planned.pending():
            shared = of_cell[id(run.cell)]
            job = _job_of(run, shared.jobs[0])
            earlier = in_flight.get(job.run_dir)
            empty = RunGroup([], [], shared.resources, shared.wait_s, earlier)
            group = groups.setdefault(earlier or _round_of(job, shared) or job.run_dir, empty)
            group.jobs.append(job)
            group.inputs.extend(path for path in shared.inputs if path not in group.inputs)
        named = {_name_of(group, study, number): group for group in groups.values()}
        self.groups |= named
        return {name: [_run_name(job) for job in group.jobs] for name, group in named.items()}

    def _group_of(self, study: Study, cell: CellPlan) -> RunGroup:
        """What all runs of a cell share. Its job's folder lacks the repeat."""
        spec, device, settings, name = (
            cell.spec,
            cell.device,
            study.settings,
            cell.spec.cell.network,
        )
        aliases = aliases_in((spec.cell, spec.network))
        if lacking := [alias for alias in aliases if alias not in os.environ]:
            raise UserError(
                f"study '{study.name}', network '{name}': {lacking[0]} stands for a secret. "
                "Set an environment variable of that name to its value."
            )
        needs = (spec.cell.device, stack_of(spec), bool(spec.network.command))
        if needs not in self.images:
            self.images[needs] = image_for(self.runtime, spec, device, self.config)
        image, data = self.images[needs], data_folder(self.cache, spec.data.digest)
        inputs = self.image_inputs(image)
        if spec.data != NO_DATA and not is_prepared(data):
            self.datasets[spec.data.digest] = (spec.data.name, study.datasets[spec.data.name])
            inputs.insert(0, f"{self.folder}/data/{spec.data.digest}.ready")
        source, site = study.sources.get(name), self.site
        network = self.config.networks.get(name) or Network(source=name)
        is_the_users, submitted = bool(source or network.command), site is not None
        # Unlike a hub's model, or a commit.
        is_editable = (source and network.source) or (network.command and not spec.network.commit)
        memory_mb = slurm.memory_request_mb(device.slurm.mem_mb, submitted=submitted)
        job = Job(
            spec,
            data_dir=str(data),
            run_dir=str(study.folder.work.absolute() / spec.key),
            source=str(source.absolute()) if source else None,
            trace=settings.trace or self.config.trace,
            checkpoint_s=settings.checkpoint_seconds,
            tpu_address=device.address,
            files=[str(file) for file in study.files.get(name, [])],
            workdir=str(study.directories.get(name, Path.cwd())) if is_the_users else None,
            interleaved=settings.interleave,
            is_audited=settings.audit and not set(EXPERIMENTS) & set(spec.network.fixes),
            patience_s=settings.patience_seconds,
            callers_variables=self.callers_variables if spec.network.as_called else {},
            may_fail=settings.keep_going,
            least_timed_s=settings.timed_seconds if spec.can_be_timed_further else None,
            launch=Launch(self.folder.name, commit=self.commit, memory_request_mb=memory_mb),
            image=str(image.description) if image else None,
            python=device.python and str(Path(device.python).expanduser().absolute()),
            network=network.model_dump(include=_NAMING_FILES) if is_editable else {},
            stall_s=settings.stall_seconds,
            cpus=max((submitted and device.slurm.cpus) or 0, device.threads or 0) or None,
            is_submitted=submitted,
            takes_every_gpu=device.kind == "gpu" and not self.gres,
        )
        unit = spec.shape.unit
        resources = None if site is None else request_for(device, site, gres=self.gres, unit=unit)
        return RunGroup([job], inputs, resources, 60 * device.slurm.wait_minutes)

    def image_inputs(self, image: ImagePlan | None) -> list[str]:
        """Only an engine can tell whether it still has an image, so that job always runs."""
        return [f"{self.folder}/images/{image.name}.ready"] if image else []

    def output_of(self, name: str) -> str:
        """Its ending chooses the rule."""
        group = self.groups[name]
        ending = "awaited" if group.earlier_job else "submitted" if group.resources else "trained"
        return f"{self.folder}/{name}.{ending}"

    def write(self) -> None:
        for kind in ("data", "images"):
            (self.folder / kind).mkdir(parents=True, exist_ok=True)
        for name, group in self.groups.items():
            group.write(self.folder / f"{name}.json")
        for digest, (name, entry) in self.datasets.items():
            order = [name, entry and entry.model_dump(mode="json"), str(self.cache)]
            (self.folder / "data" / f"{digest}.json").write_bytes(msgspec.json.encode(order))
        for image in set(filter(None, self.images.values())):
            forget_if_gone(image)
            text = msgspec.json.encode(image, enc_hook=str)
            (self.folder / "images" / f"{image.name}.json").write_bytes(text)
        emit(Planned(sum(len(group.jobs) for group in self.groups.values())))

    def leave_planner(self, planner: StudyPlanner, first_wave: Wave) -> None:
        """The `next_wave` job reads this and not the config, which may have been edited since."""
        path = wave_file(self.folder, planner.study.name, 1)
        write_atomically(path, msgspec.json.encode(first_wave).decode())
        empty = replace(self, groups={}, datasets={}, images={})
        path.with_name("planner.pickle").write_bytes(pickle.dumps((empty, planner)))


def _job_of(run: PendingRun, of_its_cell: Job) -> Job:
    return replace(
        of_its_cell,
        spec=replace(of_its_cell.spec, repeat=run.repeat),
        run_dir=f"{of_its_cell.run_dir}-{run.repeat}",
        trace=of_its_cell.trace and run.repeat == 0,
        measure_ceiling=run.measure_ceiling,
        supersedes=run.supersedes,
    )


def _round_of(job: Job, group: RunGroup) -> object | None:
    """What the runs that take turns with this one share, or None if it runs alone.

    A TPU takes one process at a time, and turns are handed out within one host.
    """
    spec, shape = job.spec, job.spec.shape
    if not job.interleaved or spec.probe or shape.unit or shape.kind == "tpu":
        return None
    if shape.nodes > 1 or slurm.outside_allocation():
        return None
    return spec.repeat, shape.kind, shape.gpu_model, str(group.resources)


def _name_of(group: RunGroup, study: Study, wave: int) -> str:
    """The variant is a cell's other axes that are not at their default, and its hash."""
    job = group.jobs[0]
    cell, repeat = job.spec.cell, job.spec.repeat
    if len(group.jobs) > 1 and not group.earlier_job:
        hardware = min(each.spec.cell.device for each in group.jobs)
        return f"rounds/{study.name}/{wave}/{hardware}/{repeat}"
    key = _run_name(job).removesuffix(f"-{repeat}")
    variant = key.removeprefix(f"{cell.network}-{cell.device}-").removeprefix(f"b{cell.batch}-")
    batch = "counted" if cell.batch == COUNTED else cell.batch
    return f"alone/{study.name}/{cell.network}/{cell.device}/{batch}/{variant}/{repeat}"


def _run_name(job: Job) -> str:
    return job.run_dir.rpartition(os.sep)[2]


def wave_file(queue: Path, study: str, number: int) -> Path:
    return queue / "waves" / study / f"{number}.json"


def read_wave(path: Path) -> Wave:
    return msgspec.json.decode(path.read_bytes(), type=Wave)


def plan_next_wave(path: Path) -> None:
    """Ask the study's policy, and write the groups of what it wants and their list."""
    queue: Queue
    planner: StudyPlanner
    queue, planner = pickle.loads(path.with_name("planner.pickle").read_bytes())
    earlier = [read_wave(path.with_stem(str(number))) for number in range(1, int(path.stem))]
    issued = {run for wave in earlier for runs in wave.values() for run in runs}
    planned = plan_wave(planner.study, planner.policy, replace(planner.situation(), issued=issued))
    if planner.study.seeks_batch:  # the tables show each batch as it is found
        write_manifest(planner.study.folder, planned.manifest())
    in_flight = {} if queue.site is None else jobs_in_flight(queue.folder.parent)
    wave = queue.add_wave(planned, int(path.stem), in_flight)
    queue.write()
    write_atomically(path, msgspec.json.encode(wave).decode())


def read_data_order(path: Path) -> tuple[str, Dataset | None, Path]:
    name, entry, cache = msgspec.json.decode(path.read_bytes())
    return name, entry and Dataset.model_validate(entry), Path(cache)


def read_image_order(path: Path) -> ImagePlan:
    return msgspec.json.decode(path.read_bytes(), type=ImagePlan, dec_hook=lambda _, p: Path(p))
