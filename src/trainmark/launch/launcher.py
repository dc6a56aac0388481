"""The job of one run: start its worker, and turn whatever happens into a record.

It starts once a run, so it imports nothing heavy.
"""

import sys
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace

from trainmark.launch.filing import file_record, note_launch, read_draft, record_of
from trainmark.launch.node import Outcome, job_file, run_worker
from trainmark.launch.process import Cause, Stall
from trainmark.launch.slurm.ranks import run_ranks
from trainmark.launch.ticket import Ticket
from trainmark.machine import slurm
from trainmark.machine.hardware import take_every_gpu
from trainmark.machine.locks import host_lock
from trainmark.records.read import read_runs, readable_draft
from trainmark.records.record import UNFINISHED, Launch, Record, now
from trainmark.spec.errors import UserError
from trainmark.spec.files import write_atomically

STOPPED = 130
_CHECKPOINT_MARGIN_S = 120


def launch(ticket: Ticket, threads: int) -> int:
    """Returns the job's exit status."""
    with nullcontext() if ticket.slurm else host_lock(exclusive=True):
        # Its launcher was killed, or the disk was full. A checkpoint holds a cut-off run better.
        draft = read_draft(ticket) if ticket.run.checkpoints() else readable_draft(ticket.run)
        if draft:
            file_record(ticket, draft)
        # The job of an invocation that was killed may have finished the run meanwhile.
        if finished := finished_since_planning(ticket):
            return announce(ticket, finished)
        if ticket.network_source:
            _check_unedited(ticket, ticket.network_source)
        return _attempt(ticket, threads)


def _check_unedited(ticket: Ticket, source: str) -> None:
    """Or the new code's timings would be stored under the old code's hash."""
    from trainmark.study.config import Network
    from trainmark.study.sources import identify

    network = Network(source=source, files=ticket.network_files)
    if identify(network)[0].digest != ticket.job.spec.network.digest:
        raise UserError(
            f"{ticket.title}: {source} was edited after this run was planned. "
            "Run the same command again to measure the new code."
        )


def finished_since_planning(ticket: Ticket) -> Record | None:
    spec = ticket.job.spec
    records = read_runs(ticket.folder, spec.key, spec.repeat)
    new = (record for record in records if record.id not in ticket.supersedes)
    return next((record for record in new if record.status not in UNFINISHED), None)


def _attempt(ticket: Ticket, threads: int) -> int:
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
        if outcome.stopped_for == "time limit" and allocation:
            progressed = ticket.run.checkpoints()[-1:] > checkpoints[-1:]
            if not (obstacle := _requeue(ticket, allocation, progressed)):
                return STOPPED
            outcome = replace(outcome, reason=f"{outcome.reason} {obstacle}")
    record = record_of(ticket, outcome, started_at)
    file_record(ticket, record)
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


def _requeue(ticket: Ticket, allocation: slurm.Allocation, progressed: bool) -> str | None:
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
    return int(record.status in UNFINISHED)


def _say(line: str) -> None:
    # The terminal may be gone, which is no reason to lose a run.
    with suppress(OSError):
        print(line, file=sys.stderr, flush=True)
