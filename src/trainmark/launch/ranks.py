"""A run on other nodes: srun starts `python -m trainmark.launch.ranks JOB.json` on each."""

import os
import shutil
import signal
import socket
import sys
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import msgspec

from trainmark.job import Job
from trainmark.launch.node import Outcome, Worker, outcome_of, start_worker
from trainmark.launch.process import Ending, Supervisor, Watch, supervising
from trainmark.launch.runtimes.task import Command, Image, Task
from trainmark.launch.store import whole_draft
from trainmark.machine import slurm
from trainmark.machine.hardware import take_every_gpu
from trainmark.machine.programs import signal_group
from trainmark.records.record import Status
from trainmark.spec.errors import UserError
from trainmark.spec.files import write_atomically
from trainmark.spec.secrets import known_secrets
from trainmark.spec.world import World


@dataclass(frozen=True)
class Srun:
    """Runs a task once on each node, and ends all of them as soon as one fails."""

    nodes: int
    cpus: int
    name: str = "srun"

    def command(self, task: Task, image: Image | None) -> Command:
        geometry = [f"--nodes={self.nodes}", f"--ntasks={self.nodes}", "--ntasks-per-node=1"]
        options = [f"--cpus-per-task={self.cpus}", "--kill-on-bad-exit=1", "--export=ALL"]
        argv = ["srun", *geometry, *options, "--label", sys.executable, *task.python_arguments]
        return Command(argv, dict(os.environ))

    def signal(self, task: Task, pid: int, number: int) -> None:
        """srun passes SIGUSR1 on. On SIGTERM it kills its tasks, which it could not on SIGKILL."""
        signal_group(pid, signal.SIGUSR1 if number == signal.SIGTERM else signal.SIGTERM)

    def clean_up(self, task: Task) -> None:
        """Each rank cleans up its own node."""


def start_ranks(
    job: Job, threads: int, supervisor: Supervisor, output: IO[Any], watch: Watch
) -> Worker:
    shutil.rmtree(_meeting(job), ignore_errors=True)
    _meeting(job).mkdir()
    # In the user's own allocation, Snakemake may have counted the cores of the login node.
    cpus = threads if job.is_submitted else slurm.granted_cpus() or threads
    srun, task = Srun(job.spec.shape.nodes, cpus), Task(__name__, (str(job.run.job),))
    return Worker(supervisor.start(srun, task, None, output, watch), partial(_outcome, job))


def _meeting(job: Job) -> Path:
    """The folder in which the ranks leave their addresses and their failures."""
    return job.run.root / "ranks"


def _outcome(job: Job, ending: Ending) -> Outcome:
    # The first rank to fail is the cause; the others only lost their peer.
    failures = sorted(_meeting(job).glob("failure-*"), key=lambda path: path.stat().st_mtime_ns)
    outcome = outcome_of(ending, job.stall_s)
    if failures and not ending.stopped_for:
        first = msgspec.json.decode(failures[0].read_bytes(), type=Outcome)
        rank = failures[0].name.removeprefix("failure-")
        outcome = replace(first, reason=f"Rank {rank}: {first.reason}")
    # If a rank was stopped or killed, a draft that failed tells only of the lost connection.
    was_killed = bool(failures) and Ending(outcome.exit_status).signal is not None
    if (ending.stopped_for or was_killed) and _draft_status(job) == "failed":
        job.run.draft.unlink()
    return outcome


def _draft_status(job: Job) -> Status | None:
    draft = whole_draft(job)
    return draft.status if draft else None


def _addresses(meeting: Path, rank: int, nodes: int) -> list[str]:
    """Each rank picks its own port, as jobs can share a node. The launcher ends a long wait."""
    with socket.socket() as reserved:
        reserved.bind(("", 0))
        address = f"{socket.gethostname()}:{reserved.getsockname()[1]}"
        write_atomically(meeting / f"address-{rank}", address)
        while len(list(meeting.glob("address-*"))) < nodes:
            time.sleep(0.1)
    return [(meeting / f"address-{index}").read_text() for index in range(nodes)]


def _run_rank(job: Job) -> int:
    rank, environment = int(os.environ["SLURM_PROCID"]), {}
    if job.takes_every_gpu:
        take_every_gpu()
    if (nodes := job.spec.shape.nodes) > 1:
        environment = World(rank, peers=_addresses(_meeting(job), rank, nodes)).environment
    try:
        with supervising() as supervisor:
            worker = start_worker(job, sys.maxsize, supervisor, None, environment=environment)
            outcome = worker.outcome(supervisor.ending_of(worker.process))
    except UserError as error:
        outcome = Outcome(reason=str(error))
    if outcome.stopped_for:
        return 0  # or srun would kill the ranks that are still saving the checkpoint
    if outcome.exit_status:
        outcome = replace(outcome, reason=known_secrets().filtered(outcome.reason))
        write_atomically(_meeting(job) / f"failure-{rank}", msgspec.json.encode(outcome).decode())
        return 1
    # If rank 0 gave up, the others may be waiting for it in a collective.
    return int(rank == 0 and _draft_status(job) != "ok")


if __name__ == "__main__":
    sys.exit(_run_rank(Job.read(Path(sys.argv[1]))))
