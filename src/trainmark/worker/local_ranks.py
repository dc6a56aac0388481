"""PyTorch takes a process for each device. This one starts those of its node, and outlives them."""

import json
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trainmark.job import INTERRUPTED, Job
from trainmark.machine.programs import die_with_parent
from trainmark.records.record import CUT_OFF, Record
from trainmark.spec.files import write_atomically
from trainmark.spec.secrets import known_secrets
from trainmark.spec.world import LOOPBACK, World
from trainmark.worker.observe.sensors import FAMILY

# Ranks end together, unless one has given up and the others still wait for it.
_GRACE_S = 10.0


def _failure_file(job: Job, rank: int) -> Path:
    return Path(job.run_dir, f"rank-{rank}.failure")


def note_failure(job: Job, world: World, record: Record) -> None:
    """Only rank 0 writes the record, and it would see no more than a lost connection."""
    with suppress(OSError):
        reason = known_secrets().filtered(f"Rank {world.rank}: {record.reason}")
        write_atomically(_failure_file(job, world.rank), json.dumps([record.status, reason]))


def run_local_ranks(job: Job, node: World, work: Callable[[], None]) -> int:
    """`work` never returns. Gives the exit status of the node."""
    count, ranks = job.spec.processes_a_node, {}
    peers = [peer for peer in node.peers or [free_address()] for _ in range(count)]
    os.environ[FAMILY] = str(os.getpid())
    for local_rank in range(count):
        world = World(node.rank * count + local_rank, local_rank, peers)
        _failure_file(job, world.rank).unlink(missing_ok=True)
        if (pid := os.fork()) == 0:
            die_with_parent(signal.SIGKILL)
            os.environ.update(world.environment)
            work()
        ranks[pid] = world.rank

    def signal_all(number: int, *_: object) -> None:
        for pid in list(ranks):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    signal.signal(signal.SIGTERM, signal_all)
    pid, ending = os.wait()
    rank, status = ranks.pop(pid), os.waitstatus_to_exitcode(ending)
    deadline = time.monotonic() + (_GRACE_S if status in (0, INTERRUPTED) else 0)
    while ranks and time.monotonic() < deadline:
        ranks.pop(os.waitpid(-1, os.WNOHANG)[0], None)
        time.sleep(0.02)
    signal_all(signal.SIGKILL)
    for pid in ranks:
        os.waitpid(pid, 0)
    if node.rank or status in (0, INTERRUPTED):
        return status if status >= 0 else 128 - status
    return _tell_the_cause(job, rank, status)


def _tell_the_cause(job: Job, rank: int, status: int) -> int:
    draft, noted = job.run.draft, _failure_file(job, rank)
    verdict = json.loads(noted.read_text()) if noted.exists() else ["failed", CUT_OFF]
    if draft.exists():
        changes = dict(zip(("status", "reason"), verdict, strict=True))
        write_atomically(draft, json.dumps(json.loads(draft.read_text()) | changes))
        if noted.exists():
            return 0
    return status if status >= 0 else 128 - status


def free_address() -> str:
    with socket.socket() as reserved:
        reserved.bind((LOOPBACK, 0))
        return f"{LOOPBACK}:{reserved.getsockname()[1]}"
