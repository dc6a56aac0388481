"""What the rules ask of one Snakemake process.

A compute node reads the rules again, but asks only about its own runs. The config, the records
and the hardware are therefore looked at on first need, which only the main process has.
"""

import gc
import os
import shlex
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError

from trainmark import events
from trainmark.launch.images.choice import Choice, choose_runtime
from trainmark.launch.images.plan import plan_image
from trainmark.launch.launcher import RunGroup
from trainmark.launch.store import announce, final_record
from trainmark.machine import slurm
from trainmark.machine.locks import host_lock
from trainmark.machine.software import is_installed
from trainmark.paths import ASSETS, StudyFolder
from trainmark.recipe.write import write_locks, write_recipe
from trainmark.records.manifest import Layout, restyle, write_manifest
from trainmark.records.record import UNFINISHED, new_id
from trainmark.spec.errors import UserError
from trainmark.spec.secrets import environment_to_reveal
from trainmark.study.config import Config, Device
from trainmark.study.grid import known_name
from trainmark.study.load import load_config
from trainmark.study.study import Study
from trainmark.workflow.ownership import take_study
from trainmark.workflow.planning import Plan, make_plan
from trainmark.workflow.queue import Queue, Wave, read_wave, wave_file
from trainmark.workflow.script import plain_failure
from trainmark.workflow.slurm_jobs import jobs_in_flight, store_if_out_of_memory
from trainmark.workflow.slurm_request import (
    CLUSTER_RESOURCES,
    RESOURCES,
    SITE_RESOURCES,
    Request,
    check_partitions,
)

QUEUE = Path(".snakemake/trainmark")
# Snakemake cuts threads down to the cores that it was given.
EVERY_CORE = 100_000
# Above every run's priority, so that no run of a round waits for its data or image.
BEFORE_TRAINING = 10**9


def script(name: str, arguments: str) -> str:
    """A shell command. `python` on PATH may not be the one that has trainmark."""
    command = shlex.join([sys.executable, "-P", str(ASSETS / "workflow" / "scripts" / name)])
    escaped = command.replace("{", "{{").replace("}", "}}")
    return f"exec {escaped} {arguments}"


class Invocation:
    def __init__(self, workflow: Any) -> None:
        # Snakemake makes a hundred objects for each job, and would spend a third of its time
        # looking through them for garbage.
        gc.set_threshold(200_000)
        self.workflow, self.token = workflow, new_id()
        self.folder = QUEUE / self.token
        self._waves: dict[tuple[str, int], Wave] = {}
        self._priorities: dict[str, int] = {}
        self._taken: set[StudyFolder] = set()
        self._to_write: list[Callable[[], None]] = []

    @cached_property
    def config(self) -> Config:
        with plain_failure():
            settings = self.workflow.config_settings
            return load_config(settings.configfiles, dict(settings.config))

    @property
    def executes(self) -> bool:
        """Not so for a dry run, --report, --delete-all-output and their like."""
        return self.workflow.executor_plugin is not None and not self.workflow.dryrun

    @cached_property
    def site(self) -> Request | None:
        """The profile's default resources, if runs are to be submitted."""
        # A dry run hides the executor, so profiles/slurm also sets a resource.
        marked = not self.executes and "slurm" in self.workflow.resource_settings.resources
        if self.workflow.local_exec and not marked:
            return None
        if not marked and (executor := self.workflow.executor_plugin.name) != "slurm":
            raise UserError(
                f"The executor '{executor}' cannot be told what hardware a run needs. Use "
                "--profile profiles/slurm, or submit `snakemake --cores all` as one job."
            )
        defaults = self.workflow.resource_settings.default_resources or {}
        context = {"input": (), "attempt": 1, "threads": 1, "rulename": "train", "async_run": None}
        site = {}
        for name in set(SITE_RESOURCES) & set(defaults):
            # One that follows a job's inputs fails here, as Snakemake's own for memory should.
            with suppress(WorkflowError):
                site[name] = defaults[name].evaluate(None, **context).value
        return site

    @cached_property
    def plan(self) -> Plan:
        with plain_failure():
            if not self.executes:
                return make_plan(self.config, cluster=self.site is not None, site=self.site)
            # First, as an invocation that runs one of these would keep this one waiting.
            self._take([folder for folder in self._folders_of_run() if folder.work.exists()])
            with host_lock(exclusive=False):  # planning hashes data and tries containers
                return make_plan(self.config, cluster=self.site is not None, site=self.site)

    @cached_property
    def queue(self) -> Queue:
        """The first waves. They reach the disk in `begin`."""
        choice = self.plan.choice
        with plain_failure():
            queue = Queue(self.folder, self.config, choice.runtime if choice else "host", self.site)
            in_flight = {}
            if self.executes and self.site is not None:
                self._join_cluster(self.site)
                queue.gres, in_flight = slurm.counts_gpus(), jobs_in_flight(QUEUE)
            for planned in self.plan.studies:
                self._waves[planned.study.name, 1] = queue.add_wave(planned, 1, in_flight)
            self._priorities |= _countdown(list(queue.groups))
            if self.executes:
                self._claim(queue)
        return queue

    def _join_cluster(self, site: Request) -> None:
        from trainmark.workflow.slurm_executor import adopt

        adopt(self.workflow)
        if name := next(filter(None, map(site.get, CLUSTER_RESOURCES)), None):
            os.environ["SLURM_CLUSTERS"] = str(name)  # or squeue would not list the jobs

    def _take(self, folders: list[StudyFolder]) -> None:
        snakefile = str(self.workflow.main_snakefile)
        unlock = shlex.join(["snakemake", "--unlock", "-s", snakefile, "-d", str(Path.cwd())])
        for folder in folders:
            if folder not in self._taken:
                take_study(folder, unlock)
                self._taken.add(folder)

    def _claim(self, queue: Queue) -> None:
        """What cannot wait for `begin`: Snakemake locks, and makes its scheduler, before that."""
        self._take(self.studies)
        # Or under --until, Snakemake would forget after a checkpoint that the study is wanted.
        self.workflow.dag.forcerules.add(self.workflow.get_rule("study"))
        if self.site is None:
            # Or Snakemake would go through all waiting jobs each second, beside the timed run.
            self.workflow.scheduling_settings.max_jobs_per_timespan = None
        elif groups := queue.groups.values():
            check_partitions({g.jobs[0].spec.cell.device: g.resources or {} for g in groups})
        self._write_at_start(partial(self._write, queue))

    def _write_at_start(self, write: Callable[[], None]) -> None:
        self._to_write.append(write)
        if self.workflow.execution_settings.no_hooks:
            self.begin()

    def begin(self) -> None:
        """Write what the jobs will read. The input functions have only planned it."""
        _handle_sigterm_aside()
        os.environ.update(environment_to_reveal(None))  # a node may mount the home elsewhere
        with plain_failure():
            while self._to_write:
                self._to_write.pop()()

    def _write(self, queue: Queue) -> None:
        for planned, planner in zip(self.plan.studies, self.plan.planners, strict=True):
            write_manifest(planned.study.folder, planned.manifest())
            first_wave = self._waves[planned.study.name, 1]
            _leave_recipe(planned.study, queue, first_wave)
            if not planner.has_one_wave:
                queue.leave_planner(planner, first_wave)
        _open(queue, self.plan.choice)

    @property
    def studies(self) -> list[StudyFolder]:
        return [planned.study.folder for planned in self.plan.studies]

    def targets(self, wildcards: Any) -> list[str]:
        return [str(folder.work / self.token) for folder in self.studies]

    def study_output(self, wildcards: Any) -> str | None:
        """Only under `--until study`."""
        if "study" not in self.workflow.dag_settings.until:
            return None
        return f"{self.queue.folder}/studies/{Path(wildcards.folder).name}.trained"

    def may_go_on(self, study: str, wave: int) -> bool:
        """Whether the study's policy has to be asked for a wave after this one."""
        planners = (each for each in self.plan.planners if each.study.name == study)
        return bool(self._wave(study, wave)) and not all(each.has_one_wave for each in planners)

    def outputs_of_wave(self, study: str, number: int) -> list[str]:
        return [self.queue.output_of(name) for name in self._wave(study, number)]

    def wave_before(self, wildcards: Any) -> list[str]:
        return self.outputs_of_wave(wildcards.study, int(wildcards.wave) - 1)

    def _wave(self, study: str, number: int) -> Wave:
        """Beyond the first, its checkpoint must have run."""
        queue = self.queue
        if number > 1 and (study, number) not in self._waves:
            wave = self._waves[study, number] = read_wave(wave_file(queue.folder, study, number))
            queue.groups |= {name: RunGroup.read(queue.folder / f"{name}.json") for name in wave}
            self._priorities |= _countdown(list(wave))
        return self._waves.get((study, number), {})

    def _group(self, wildcards: Any) -> RunGroup:
        if self.workflow.is_main_process:
            return self.queue.groups[_group_name(wildcards)]
        return RunGroup.read(QUEUE / wildcards.token / f"{_group_name(wildcards)}.json")

    def data_and_images(self, wildcards: Any) -> list[str]:
        return self._group(wildcards).inputs

    def cells(self, wildcards: Any) -> str:
        """A job's message takes the place of all else that Snakemake would show of it."""
        group = self._group(wildcards)
        lines = sorted(job.spec.cell.name for job in group.jobs)
        if group.resources:
            lines.append(f"resources: {', '.join(f'{k}={v}' for k, v in group.resources.items())}")
        return "".join(f"\n    {line}" for line in lines)

    @property
    def _only_lists_jobs(self) -> bool:
        """Working out commands and priorities is a fifth of the time of a large dry run."""
        settings = self.workflow.output_settings
        return bool(settings.dryrun and not settings.printshellcmds)

    @property
    def launcher(self) -> str:
        return "" if self._only_lists_jobs else script("launch.py", "{output:q} {threads}")

    @property
    def priority(self) -> int | Callable[[Any], int]:
        if self._only_lists_jobs or not self.workflow.is_main_process:
            return 0
        return lambda wildcards: self._priorities[_group_name(wildcards)]

    def slurm_resources(self) -> dict[str, Callable[[Any], int | str | None]]:
        def lookup(name: str) -> Callable[[Any], int | str | None]:
            # Snakemake refuses None for a size. For 0 the plugin asks for no memory in particular.
            unset = 0 if name == "mem_mb" else None
            return lambda wildcards: (self._group(wildcards).resources or {}).get(name, unset)

        return {name: lookup(name) for name in RESOURCES}

    def closing_file(self, wildcards: Any) -> str:
        return str(self._closing_file(StudyFolder(Path(wildcards.folder))))

    def _closing_file(self, folder: StudyFolder) -> Path:
        return self.folder / "closing" / f"{folder.root.name}.txt"

    def stored_studies(self, wildcards: Any) -> list[str]:
        folders = self._folders_of_run()
        for folder in folders if self.executes else ():
            name = folder.root.name.removesuffix("-rehearsal" if self.config.rehearse else "")
            if settings := self.config.studies.get(name):
                layout = Layout(**settings.figures.model_dump())
                self._write_at_start(partial(restyle, folder, settings.labels, layout))
        return [str(folder.root) for folder in folders]

    def _folders_of_run(self) -> list[StudyFolder]:
        """The folders of the studies in `run`, found without their data, networks or hardware."""
        results = Path(self.config.results).expanduser()
        known = [*self.config.studies, *(path.name for path in results.glob("*/"))]
        suffix = "-rehearsal" if self.config.rehearse else ""
        with plain_failure():
            names = [known_name(name, known, "run", "study") for name in self.config.run]
        return [StudyFolder(results / f"{name}{suffix}") for name in dict.fromkeys(names)]

    @cached_property
    def _cpu_image(self) -> tuple[list[str], str]:
        cpu = Device(kind="cpu")
        with plain_failure():
            choice = choose_runtime(self.config, [(cpu, "tensorflow")], cluster=False)
            queue = Queue(self.folder, self.config, choice.runtime, None)
            is_here = choice.runtime == "host" and is_installed("tensorflow", "cpu")
            image = None if is_here else plan_image(choice.runtime, cpu, "tensorflow", self.config)
            queue.images["cpu"] = image
            if self.executes:
                self._write_at_start(partial(_open, queue, choice))
        return queue.image_inputs(image), str(image.description) if image else ""

    def cpu_image(self, wildcards: Any) -> list[str]:
        return self._cpu_image[0]

    def replica_rng_arguments(self, wildcards: Any) -> list[str]:
        folder = Path(self.config.results).expanduser() / "replica-rng"
        return [str(folder), *filter(None, [self._cpu_image[1]])]

    def succeed(self) -> None:
        with plain_failure():
            for folder in self.studies if "queue" in vars(self) else ():
                self._conclude(folder, draws=False)
        shutil.rmtree(self.folder, ignore_errors=True)

    def fail(self) -> None:
        """The runs that did finish still get their tables, and those that did not are named."""
        if "queue" not in vars(self):
            return
        with plain_failure():
            for job in self.queue.jobs if self.site is not None else ():
                store_if_out_of_memory(job)
            for folder in self.studies:
                try:
                    self._conclude(folder, draws=True)
                except UserError as error:
                    events.emit(events.Failure(f"trainmark: {error}"))
            if self.site is None:  # or a job that outlives this process still needs its files
                shutil.rmtree(self.folder, ignore_errors=True)
            for job in self.queue.jobs:
                if (record := final_record(job)) and record.status in UNFINISHED:
                    announce(job, record)

    def _conclude(self, folder: StudyFolder, *, draws: bool) -> None:
        """With the words that the `report` job has left, if it ran."""
        if (closing := self._closing_file(folder)).exists():
            words = closing.read_text()
        else:
            with host_lock(exclusive=False):
                from trainmark.report.outputs import read_summary, render
                from trainmark.report.terminal import closing_words

                words = closing_words((render if draws else read_summary)(folder), folder)
        print(words, end="", flush=True)
        events.append(events.Concluded(words))


def _open(queue: Queue, choice: Choice | None) -> None:
    queue.write()
    if choice:
        events.emit(events.Notice(f"Runtime: {choice.why}"))


def _leave_recipe(study: Study, queue: Queue, first_wave: Wave) -> None:
    """Only software that is about to measure a run leaves its lock."""
    write_recipe(study, queue.config)
    jobs = [job for name in first_wave for job in queue.groups[name].jobs]
    used = {job.image for job in jobs if not job.python}
    images = (each for each in queue.images.values() if each and str(each.description) in used)
    locks = {f"{image.flavour}.txt": image.lock for image in images if image.flavour}
    write_locks(study, locks, on_host=None in used)


def _handle_sigterm_aside() -> None:
    """Snakemake's handler takes a lock that the code which it interrupts may be holding.

    In a thread of its own, it waits for that lock instead of hanging for ever.
    """

    def aside(*given: object) -> None:
        events.append(events.Stopping("Stopping once the jobs that are under way have ended."))
        threading.Thread(target=handler, args=given).start()  # type: ignore[arg-type]

    if callable(handler := signal.getsignal(signal.SIGTERM)):
        signal.signal(signal.SIGTERM, aside)


def _countdown(names: list[str]) -> dict[str, int]:
    """Priorities that keep this order."""
    return {name: len(names) - place for place, name in enumerate(names)}


def _group_name(wildcards: Any) -> str:
    w = wildcards
    if hasattr(w, "hardware"):
        return f"rounds/{w.study}/{w.wave}/{w.hardware}/{w.repeat}"
    return f"alone/{w.study}/{w.network}/{w.device}/{w.batch}/{w.variant}/{w.repeat}"
