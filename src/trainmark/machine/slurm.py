"""Asking SLURM about jobs, partitions and the allocation around this process."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass

from trainmark.machine import programs
from trainmark.spec.errors import UserError


@dataclass(frozen=True)
class Allocation:
    job: str
    nodes: list[str]
    exclusive: bool | None = None
    limit_s: int | None = None
    left_s: int | None = None


@dataclass(frozen=True)
class LiveJob:
    reason: str  # for which it is pending
    comment: str
    is_pending: bool = False


def ask(*command: str) -> str:
    # These variables would filter or reformat the answer.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_"))
    }
    if not shutil.which(command[0]):
        raise UserError(f"There is no {command[0]} here. Run on a SLURM login node.")
    reply = programs.ask(command, seconds=120, environment=environment)
    if not reply.ok:
        raise UserError(f"{command[0]} failed: {' '.join(reply.errors.split())}")
    return reply.output


def allocation() -> Allocation | None:
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return None
    try:
        line = ask("squeue", "--noheader", "--jobs", job, "--format", "%A|%N|%h|%l|%L")
        # The id of an array's last task also lists its siblings.
        _, names, sharing, limit, left = next(
            row.split("|") for row in line.splitlines() if row.startswith(f"{job}|")
        )
        nodes = ask("scontrol", "show", "hostnames", names).split()
    except (UserError, StopIteration):
        return Allocation(job, os.environ.get("SLURMD_NODENAME", "").split())
    return Allocation(job, nodes, sharing in ("NO", "EXCLUSIVE"), seconds(limit), seconds(left))


def outside_allocation() -> bool:
    """salloc's shell usually stays on the login node, and reaches its nodes only through srun."""
    return "SLURM_JOB_ID" in os.environ and "SLURMD_NODENAME" not in os.environ


def granted_cpus() -> int | None:
    """To one task of this job."""
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE"):
        if number := re.match(r"\d+", os.environ.get(name, "")):  # the last reads like 8(x2),4
            return int(number.group())
    return None


def seconds(duration: str) -> int | None:
    """From squeue's [days-][hours:]minutes:seconds. None for UNLIMITED and its like."""
    days, _, clock = duration.rpartition("-")
    parts = clock.split(":")
    if not all(part.isdecimal() for part in parts):
        return None
    hours, minutes, rest = ([0, 0, *map(int, parts)])[-3:]
    return ((int(days or 0) * 24 + hours) * 60 + minutes) * 60 + rest


def memory_request_mb(of_profile: int | None, *, submitted: bool) -> int | None:
    """Inside the user's own allocation, the request that counts is that allocation's."""
    if not submitted and "SLURM_JOB_ID" in os.environ:
        if whole := os.environ.get("SLURM_MEM_PER_NODE"):
            return int(whole)
        if each := os.environ.get("SLURM_MEM_PER_CPU"):
            return int(each) * (granted_cpus() or 1)
        if each := os.environ.get("SLURM_MEM_PER_GPU"):
            return int(each) * int(os.environ.get("SLURM_GPUS_ON_NODE", 1))
    return of_profile


def queue() -> dict[str, LiveJob]:
    """This user's queued and running jobs, by id."""
    mine = ("--user", str(os.getuid()))
    rows = ask("squeue", "--noheader", "--all", *mine, "--format", "%i|%T|%r|%k").splitlines()
    fields = (row.split("|", 3) for row in rows)
    return {row[0]: LiveJob(row[2], row[3], row[1] == "PENDING") for row in fields if len(row) == 4}


def live_jobs() -> dict[str, str]:
    """The comment of each job in `queue`."""
    return {job: live.comment for job, live in queue().items()}


def final_state(job: str) -> str | None:
    return next(iter(states(job)), None)


def states(job: str) -> list[str]:
    """The job's, then its steps'. Accounting may be off, and the controller soon forgets a job."""
    found = []
    for command in (
        ("squeue", "--noheader", "--states", "all", "--jobs", job, "--format", "%T"),
        ("sacct", "--noheader", "--parsable2", "--jobs", job, "--format", "State"),
    ):
        with suppress(UserError):
            found += [row.split()[0] for row in ask(*command).splitlines() if row]
    return found


def partitions() -> list[str]:
    return sorted(set(ask("sinfo", "--noheader", "--all", "--format", "%R").split()))


def counts_gpus() -> bool:
    """Whether any node has GPUs as a generic resource (GRES), which a job can then ask for."""
    resources = ask("sinfo", "--noheader", "--all", "--format", "%G")
    return re.search(r"\bgpu\b", resources) is not None
