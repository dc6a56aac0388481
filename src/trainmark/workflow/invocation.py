"""What the rules ask of one Snakemake process.

A compute node reads the rules again, but asks only about its own ticket. The config, the records
and the hardware are therefore looked at on first need, which only the main process has.
"""

import os
import shlex
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

from snakemake_interface_common.exceptions import WorkflowError

from trainmark.launch.containers.choice import Choice, choose_runtime
from trainmark.launch.plan import Plan, make_plan
from trainmark.launch.queue import Queue
from trainmark.launch.slurm.request import (
    CLUSTER_RESOURCES,
    RESOURCES,
    SITE_RESOURCES,
    Request,
    check_partitions,
)
from trainmark.launch.ticket import Ticket
from trainmark.machine import slurm
from trainmark.machine.locks import host_lock
from trainmark.records.manifest import Layout, restyle, write_manifest
from trainmark.records.read import read_runs
from trainmark.records.record import UNFINISHED, new_id
from trainmark.spec.errors import UserError
from trainmark.spec.paths import ASSETS, StudyFolder
from trainmark.spec.secrets import environment_to_reveal
from trainmark.study.config import Config, Device
from trainmark.study.grid import known_name
from trainmark.study.load import load_config
from trainmark.workflow.ownership import take_study
from trainmark.workflow.recipes import leave_recipe
from trainmark.workflow.script import plain_failure
from trainmark.workflow.sigterm import handle_sigterm_aside
from trainmark.workflow.slurm_jobs import file_if_out_of_memory, note_jobs_in_flight
from trainmark.workflow.waves import leave_course, read_wave, wave_file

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


def logged(name: str, arguments: str, then: str = "true") -> str:
    """A script whose log lies among the results."""
    return f"{script(name, arguments)} 2>&1 | {script('tee.py', '{log:q}')} && {then}"


class Invocation:
    # Set by `trainmark run`, which then follows the runs and prints the summaries itself.
    on_begin: ClassVar[Callable[["Invocation"], None] | None] = None

    def __init__(self, workflow: Any) -> None:
        self.workflow = workflow
        self.folder = QUEUE / new_id()
        self._waves: dict[tuple[str, int], list[str]] = {}
        self._turns: dict[str, int] = {}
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
            if self.executes and self.site is not None:
                self._join_cluster(self.site)
                queue.gres = slurm.counts_gpus()
            for planned in self.plan.studies:
                known = len(queue.tickets)
                for run in planned.pending():
                    queue.add_run(planned.study, run)
                self._waves[planned.study.name, 1] = list(queue.tickets)[known:]
            self._turns |= _countdown(list(queue.tickets))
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
        elif tickets := queue.tickets.values():
            check_partitions({t.job.spec.cell.device: t.slurm or {} for t in tickets})
        note_jobs_in_flight(queue)
        self._write_at_start(partial(self._write, queue))

    def _write_at_start(self, write: Callable[[], None]) -> None:
        self._to_write.append(write)
        if self.workflow.execution_settings.no_hooks:
            self.begin()

    def begin(self) -> None:
        """Write what the jobs will read. The input functions have only planned it."""
        handle_sigterm_aside()
        os.environ.update(environment_to_reveal(None))  # a node may mount the home elsewhere
        with plain_failure():
            while self._to_write:
                self._to_write.pop()()

    def _write(self, queue: Queue) -> None:
        for planned, course in zip(self.plan.studies, self.plan.courses, strict=True):
            write_manifest(planned.study.folder, planned.manifest())
            first_wave = self._waves[planned.study.name, 1]
            leave_recipe(planned.study, queue, first_wave)
            leave_course(queue, course, first_wave)
        _open(queue, self.plan.choice)
        if Invocation.on_begin:
            Invocation.on_begin(self)

    @property
    def studies(self) -> list[StudyFolder]:
        return [planned.study.folder for planned in self.plan.studies]

    def targets(self, wildcards: Any) -> list[str]:
        """The receipts too: with the reports alone, one left by a failed invocation would do."""
        receipts = [self._all_trained(folder) for folder in self.studies]
        return [*receipts, *(str(folder.report) for folder in self.studies)]

    def all_trained(self, wildcards: Any) -> str:
        return self._all_trained(StudyFolder(Path(wildcards.folder)))

    def _all_trained(self, folder: StudyFolder) -> str:
        return f"{self.queue.folder}/studies/{folder.root.name}.trained"

    def wave(self, study: str, number: int) -> list[str]:
        """The names of its tickets. Beyond the first, its checkpoint must have run."""
        queue = self.queue
        if number > 1 and (study, number) not in self._waves:
            names = self._waves[study, number] = read_wave(wave_file(queue.folder, study, number))
            queue.tickets |= {name: Ticket.read(_ticket_file(queue.folder, name)) for name in names}
            self._turns |= _countdown(names)
        return self._waves.get((study, number), [])

    def pending(self, wildcards: Any) -> list[str]:
        """The receipts of the wave before `wildcards.wave`, or else of the first."""
        names = self.wave(wildcards.study, int(getattr(wildcards, "wave", 2)) - 1)
        return [self.queue.receipt(name) for name in names]

    def ticket(self, wildcards: Any) -> Ticket:
        if self.workflow.is_main_process:
            return self.queue.tickets[_ticket_name(wildcards)]
        return Ticket.read(_ticket_file(QUEUE / wildcards.token, _ticket_name(wildcards)))

    def data_and_image(self, wildcards: Any) -> list[str]:
        return self.ticket(wildcards).inputs

    def priority(self, wildcards: Any) -> int:
        return self._turns[_ticket_name(wildcards)] if self.workflow.is_main_process else 0

    def slurm_resources(self) -> dict[str, Callable[[Any], int | str | None]]:
        def lookup(name: str) -> Callable[[Any], int | str | None]:
            # Snakemake refuses None for a size. For 0 the plugin asks for no memory in particular.
            unset = 0 if name == "mem_mb" else None
            return lambda wildcards: (self.ticket(wildcards).slurm or {}).get(name, unset)

        return {name: lookup(name) for name in RESOURCES}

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
            image = queue.add_image(cpu, "tensorflow")
            if self.executes:
                self._write_at_start(partial(_open, queue, choice))
        return queue.image_receipts(image), str(image.receipt) if image else ""

    def cpu_image(self, wildcards: Any) -> list[str]:
        return self._cpu_image[0]

    def replica_rng_arguments(self, wildcards: Any) -> list[str]:
        folder = Path(self.config.results).expanduser() / "replica-rng"
        return [str(folder), *filter(None, [self._cpu_image[1]])]

    def succeed(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        if "queue" in vars(self) and not Invocation.on_begin:
            with plain_failure(), host_lock(exclusive=False):
                from trainmark.report.outputs import print_summary

                for folder in self.studies:
                    print_summary(folder)

    def fail(self) -> None:
        """The runs that did finish still get their tables, and those that did not are named."""
        if "queue" not in vars(self):
            return
        with plain_failure():
            if self.site is None:
                shutil.rmtree(self.folder, ignore_errors=True)
            else:  # a job that outlives this process still needs its ticket
                for ticket in self.queue.tickets.values():
                    file_if_out_of_memory(ticket)
            for folder in self.studies:
                try:
                    with host_lock(exclusive=False):
                        from trainmark.report.outputs import print_summary, render

                        render(folder)
                        if not Invocation.on_begin:
                            print_summary(folder)
                except UserError as error:
                    print(f"trainmark: {error}", file=sys.stderr)
            sys.stdout.flush()
            for ticket in self.queue.tickets.values():
                _name_if_failed(ticket)


def _open(queue: Queue, choice: Choice | None) -> None:
    queue.write()
    if choice:
        print(f"Runtime: {choice.why}", file=sys.stderr)


def _countdown(names: list[str]) -> dict[str, int]:
    """Priorities that keep this order."""
    return {name: len(names) - place for place, name in enumerate(names)}


def _ticket_name(wildcards: Any) -> str:
    w = wildcards
    return f"{w.study}/{w.network}/{w.device}/{w.batch}/{w.variant}/{w.repeat}"


def _ticket_file(queue: Path, name: str) -> Path:
    return queue / "runs" / f"{name}.json"


def _name_if_failed(ticket: Ticket) -> None:
    for record in read_runs(ticket.folder, ticket.job.spec.key, ticket.job.spec.repeat):
        if record.status in UNFINISHED and record.launch.invocation == ticket.invocation:
            line = f"{ticket.title}: {record.status}. {record.reason} Log: {ticket.log}"
            print(line, file=sys.stderr)
