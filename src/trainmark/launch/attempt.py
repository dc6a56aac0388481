"""One attempt at one run: start its worker, and turn whatever happens into a record."""

import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from trainmark.launch.filing import file_record, note_launch, read_draft, record_of
from trainmark.launch.node import Outcome, job_file, run_worker
from trainmark.launch.process import Cause, Ending, Stall
from trainmark.launch.slurm.ranks import run_ranks
from trainmark.launch.ticket import Ticket
from trainmark.machine import slurm
from trainmark.machine.hardware import take_every_gpu
from trainmark.records.filtering import filtered
from trainmark.records.record import UNFINISHED, Launch, Record, now
from trainmark.spec.errors import UserError
from trainmark.spec.files import write_atomically

STOPPED = 130
# How an attempt in company tells its leader what is left to do.
AGAIN_ALONE, OUT_OF_TIME = 76, 77
_CHECKPOINT_MARGIN_S = 120


def attempt(ticket: Ticket, threads: int, others: int = 0) -> int:
    """`others` is the number of runs with which it takes turns."""
    started_at, allocation = now(), slurm.allocation()
    checkpoints = ticket.run.checkpoints()
    ticket.run.draft.unlink(missing_ok=True)
    write_atomically(job_file(ticket), ticket.job.to_json())
    note_launch(ticket, _launch_facts(ticket, allocation))
    ticket.log.parent.mkdir(exist_ok=True)
    _say(f"{ticket.title}: {'resuming' if checkpoints else 'training'}. Log: {ticket.log}")
    with ticket.log.open("a") as log:
        print(f"--- attempt started at {started_at}", file=log, flush=True)
        elsewhere = ticket.job.spec.shape.nodes > 1 or slurm.outside_allocation()
        if ticket.takes_every_gpu and not elsewhere:
            take_every_gpu()
        start = run_ranks if elsewhere else run_worker
        try:
            outcome = start(ticket, threads, log, _watch(ticket, allocation))
        except UserError as error:
            outcome = Outcome(reason=str(error))

    if not read_draft(ticket):
        if outcome.stopped_for == "signal":
            ticket.run.draft.unlink(missing_ok=True)  # what it had measured is in its checkpoint
            _say(f"{ticket.title}: stopped. Run the same command again to go on.")
            return STOPPED
        if outcome.stopped_for == "time limit" and others:
            ticket.run.draft.unlink(missing_ok=True)
            return OUT_OF_TIME
        if outcome.stopped_for == "time limit" and allocation:
            progressed = ticket.run.checkpoints()[-1:] > checkpoints[-1:]
            if not (obstacle := requeue(ticket, allocation, progressed)):
                return STOPPED
            outcome = replace(outcome, reason=f"{outcome.reason} {obstacle}")
    record = record_of(ticket, outcome, started_at)
    if others and _may_be_for_company(record, outcome):
        _say(f"{ticket.title}: {record.status} beside other runs, so it will run alone.")
        ticket.run.draft.unlink(missing_ok=True)
        return AGAIN_ALONE
    if others and (held := record.disturbance.other_gpu_processes):
        strangers = replace(record.disturbance, other_gpu_processes=max(0, held - others))
        record = replace(record, disturbance=strangers)
    return filed(ticket, record)


def _may_be_for_company(record: Record, outcome: Outcome) -> bool:
    """Memory may have run out, or a GPU may admit only one process."""
    was_killed = Ending(outcome.exit_status).signal == signal.SIGKILL
    on_gpu = record.spec.shape.kind == "gpu"
    return record.status == "oom" or (record.status == "failed" and (was_killed or on_gpu))


def filed(ticket: Ticket, record: Record) -> int:
    file_record(ticket, record := filtered(record))
    if record.status != "ok":
        with suppress(OSError), ticket.log.open("a") as log:
            print(f"--- {record.status}: {record.reason}", file=log)
    return announce(ticket, record)


def _launch_facts(ticket: Ticket, allocation: slurm.Allocation | None) -> Launch:
    image = ticket.image()
    facts = Launch(
        invocation=ticket.invocation,
        runtime=image.runtime if image else "host",
        image_digest=image.digest if image else None,
        commit=ticket.commit,
        memory_request_mb=ticket.memory_request_mb,
        log=str(ticket.log.relative_to(ticket.folder.root)),
    )
    if allocation is None:
        return facts
    nodes = allocation.nodes[: ticket.job.spec.shape.nodes]
    return replace(facts, slurm_job=allocation.job, nodes=nodes, exclusive=allocation.exclusive)


def _watch(ticket: Ticket, allocation: slurm.Allocation | None) -> Callable[[], Cause | None]:
    stall = Stall(ticket.run.heartbeat, ticket.stall_s)
    deadline = float("inf")
    # In the user's own allocation, SLURM's SIGTERM at the limit saves the checkpoint.
    if ticket.slurm and allocation and allocation.limit_s and allocation.left_s is not None:
        margin_s = min(_CHECKPOINT_MARGIN_S, allocation.limit_s / 4)
        deadline = time.monotonic() + allocation.left_s - margin_s
    return lambda: (
        "time limit" if time.monotonic() > deadline else "stall" if stall.tick() else None
    )


def requeue(ticket: Ticket, allocation: slurm.Allocation, progressed: bool) -> str | None:
    """Put this job back in the queue, or say why not.

    Snakemake's `retries` could not tell a time limit from a crash or from scancel, and would stop
    after a fixed number of attempts.
    """
    if not progressed:
        return "This attempt got no further than the last, so raise slurm.minutes."
    _say(f"{ticket.title}: saved a checkpoint before the time limit; requeueing.")
    try:
        slurm.ask("scontrol", "requeue", allocation.job)
    except UserError as error:
        return f"It could not be requeued ({error}). The next invocation resumes it."
    # SLURM now ends this process. Were it to exit first, the job might count as failed.
    time.sleep(_CHECKPOINT_MARGIN_S)
    return None


def announce(ticket: Ticket, record: Record) -> int:
    detail = "" if record.status == "ok" else f" {record.reason} Log: {ticket.log}"
    _say(f"{ticket.title}: {record.status}.{detail}")
    # One broken unit of a fleet must not keep the others from being measured again.
    return int(record.status in UNFINISHED and not record.spec.shape.unit)


def _say(line: str) -> None:
    # The terminal may be gone, which is no reason to lose a run.
    with suppress(OSError):
        print(line, file=sys.stderr, flush=True)
