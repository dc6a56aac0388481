"""Snakemake's SLURM executor, made to wait for a place in the queue and never for a dead job.

The plugin has no setting for either. A plugin of our own would not read the `--slurm-*` options or
serve the profiles that users have copied, so `adopt` puts a subclass in the plugin's place.
"""

import os
import re
import threading
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import snakemake_executor_plugin_slurm as plugin

from trainmark.events import Notice, Working, append
from trainmark.launch.launcher import RunGroup
from trainmark.launch.node import Outcome
from trainmark.launch.store import announce, final_record, store_outcome
from trainmark.machine import slurm
from trainmark.spec.errors import UserError
from trainmark.workflow.slurm_jobs import Patience

# These lead to the controller. SLURM's other variables describe an allocation.
_WAY_TO_SLURM = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_SACK_")
_QUEUE_IS_FULL = re.compile(r"\w*(Max|Grp)SubmitJob\w*|Resource temporarily unavailable")
_LIMITS_OF_ONE_USER = ("AssocMaxSubmitJobLimit", "QOSMaxSubmitJobPerUserLimit")
# Reasons for which a job stays pending until somebody changes the job or the cluster.
_STUCK = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config|Inactive)|Max\w+Per(Job|Node)|QOSMin|BadConstraints"
    r"|Invalid|NotAllowed|held|JobHold",
    re.IGNORECASE,
)


def adopt(workflow: Any) -> None:
    """Snakemake makes its executor after the DAG, so this is in time while the DAG is built."""
    if workflow.executor_settings.array_jobs:
        raise UserError(
            "--slurm-array-jobs would give every run the first run's hardware. Remove that option."
        )
    workflow.executor_plugin.executor = Executor


class Executor(plugin.Executor):  # type: ignore[misc]
    def __init__(self, workflow: Any, logger: Any) -> None:
        # The plugin would leave an allocation by deleting every SLURM_ variable, SLURM_CONF too.
        if "SLURM_JOB_ID" in os.environ:
            for name in list(os.environ):
                granted = name.startswith(("SLURM_", "SLURMD_", "CUDA_VISIBLE_DEVICES"))
                if granted and not name.startswith(_WAY_TO_SLURM):
                    del os.environ[name]
        self._waiting: deque[Any] = deque()
        self._turn = threading.Lock()
        self._refusal: str | None = None
        self._idle = False  # at the last refusal, and ever since
        self._reported: set[str | None] = set()
        self._said: set[str] = set()
        self._patience = Patience()
        super().__init__(workflow, logger)

    def additional_general_args(self) -> str:
        """No slurm-jobstep executor: it drops SLURM_CONF before it calls srun."""
        return ""

    def format_job_exec(self, job: Any) -> str:
        command: str = super().format_job_exec(job)
        if not job.resources.get("mpi"):  # or the launcher calls srun
            snakemake = f"{self.get_python_executable()} -m snakemake"
            cpus = job.resources.get("cpus_per_task") or job.threads
            step = f"srun --nodes=1 --ntasks=1 --cpus-per-task={cpus} --export=ALL"
            command = command.replace(snakemake, f"{step} {snakemake}", 1)
        return f"unset SLURM_CLUSTERS; {command}"  # a job speaks to the cluster that runs it

    def run_jobs(self, jobs: list[Any]) -> None:
        """Snakemake hands them over in any order, and the plugin would submit from two threads."""
        with self._turn:
            for job in sorted(jobs, key=lambda job: -job.priority):
                self.run_job_pre(job)
                self._waiting.append(job)
            if not self._refusal:  # or the next status check tries again
                self._submit_waiting()

    def _submit_waiting(self) -> None:
        """In the planned order, until the queue is full."""
        while self._waiting and self.wait:
            self._refusal = None
            self.run_job(self._waiting[0])
            if self._refusal:
                self._say_once(f"SLURM's queue is full ({self._refusal}). Runs wait their turn.")
                return
            self._waiting.popleft()

    def report_job_error(self, job_info: Any, msg: str | None = None, **details: Any) -> None:
        full = None if job_info.external_jobid else _QUEUE_IS_FULL.search(msg or "")
        if full and not self._allows_no_job(full.group()):
            self._refusal = full.group()
            return
        self._reported.add(job_info.external_jobid)
        said = " ".join((msg or "Its job failed.").split())[:300]
        if group := _pinned(job_info.job):
            self._excuse(job_info, group, Outcome("failed", said))
            return
        if job_info.external_jobid:
            append(Notice(said))
        super().report_job_error(job_info, msg, **details)

    def _excuse(self, job_info: Any, group: RunGroup, outcome: Outcome) -> None:
        """A node that cannot be measured gets a record of why, and holds nothing up."""
        for job in group.jobs:
            announce(job, final_record(job) or store_outcome(job, outcome))
        for output in job_info.job.output:
            Path(output).touch()
        self.report_job_success(job_info)

    def _allows_no_job(self, limit: str) -> bool:
        """Sites close an account with a limit of 0. One refusal may predate a job's end."""
        was_idle, self._idle = self._idle, self._live_jobs() == {}
        return limit in _LIMITS_OF_ONE_USER and was_idle and self._idle

    def report_job_submission(self, job_info: Any, register_job: bool = True) -> None:
        self._idle = False
        append(Working("Waiting for SLURM"))
        super().report_job_submission(job_info, register_job)

    def report_job_success(self, job_info: Any) -> None:
        self._reported.add(job_info.external_jobid)
        super().report_job_success(job_info)

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        """A job has ended when it has left the queue, whatever its state is called.

        The plugin alone would wait for ever on `CANCELLED by 1000`, PREEMPTED, NODE_FAIL, REVOKED,
        a job that SLURM has forgotten, and every job once a status query has failed.
        """
        live = self._live_jobs() if active_jobs else {}
        ended = []
        for info in self._without_those_on_busy_nodes(active_jobs, live) if live else active_jobs:
            if live is not None and info.external_jobid not in live:
                ended.append(info)
                continue
            if live and _STUCK.search(reason := live[info.external_jobid].reason):
                self._say_once(
                    f"SLURM will not start job {info.external_jobid} as it stands ({reason}). "
                    "Change it with scontrol, or press Ctrl-C and correct the profile."
                )
            yield info
        async for _ in super().check_active_jobs(ended):
            pass
        for info in ended:
            if info.external_jobid not in self._reported:
                self._report_end(info)
        with self._turn:
            self._submit_waiting()
        # The plugin would back off until a free place in the queue stood empty for minutes.
        interval_s = self.workflow.executor_settings.init_seconds_before_status_checks
        self.next_seconds_between_status_checks = interval_s

    def _without_those_on_busy_nodes(
        self, active_jobs: list[Any], live: dict[str, slurm.LiveJob]
    ) -> list[Any]:
        infos = {info.external_jobid: info for info in active_jobs}
        groups = {job: _pinned(info.job) for job, info in infos.items() if job in live}
        pinned = {job: (group, live[job].is_pending) for job, group in groups.items() if group}
        for job in self._patience.run_out(pinned):
            with suppress(UserError):
                slurm.ask("scancel", job)
                group, waited = pinned[job][0], f"{pinned[job][0].wait_s / 60:g} minutes"
                reason = f"Its node was still busy after {waited} ({live[job].reason})."
                self._excuse(infos.pop(job), group, Outcome("timeout", reason))
        return list(infos.values())

    def _report_end(self, info: Any) -> None:
        state = slurm.final_state(info.external_jobid)
        # The controller may have forgotten the job before accounting has heard of its end.
        if state == "COMPLETED" or all(Path(output).exists() for output in info.job.output):
            self.report_job_success(info)
            return
        message = (
            f"SLURM job {info.external_jobid} ended as {state or 'unknown'}. "
            "Run the same command again to go on. "
        )
        self.report_job_error(info, message, aux_logs=[str(info.aux["slurm_logfile"])])

    def cancel_jobs(self, active_jobs: list[Any]) -> None:
        """By name, as `active_jobs` lacks those that are being submitted or checked."""
        self.wait = False
        with self._turn:
            try:
                slurm.ask("scancel", "--user", str(os.getuid()), "--name", self.run_uuid)
            except UserError as error:
                self._say_once(f"{error} The jobs named {self.run_uuid} may still be queued.")

    def _live_jobs(self) -> dict[str, slurm.LiveJob] | None:
        try:
            return slurm.queue()
        except UserError as error:
            self._say_once(f"{error} Waiting for SLURM to answer.")
            return None

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self.logger.warning(line)
            append(Notice(line))


def _pinned(job: Any) -> RunGroup | None:
    """If it is for one node of a fleet."""
    if "--nodelist" not in str(job.resources.get("slurm_extra")):
        return None
    group = RunGroup.read(Path(job.output[0]).with_suffix(".json"))
    return group if group.jobs[0].spec.shape.unit else None
