"""The worker process: one job in, one draft record out."""

import faulthandler
import signal
import sys
import traceback
from dataclasses import replace
from pathlib import Path

from trainmark.files import write_atomically
from trainmark.networks.catalog import BUILTIN
from trainmark.paths import RunFolder
from trainmark.records.record import Record, now
from trainmark.records.write import to_json
from trainmark.study.job import INTERRUPTED, Job
from trainmark.study.spec import RunSpec
from trainmark.study.support import unsupported_reason
from trainmark.worker import process, sensors
from trainmark.worker.cluster import rank
from trainmark.worker.machine import describe_machine
from trainmark.worker.observe import nccl
from trainmark.worker.outcomes import Interrupted, Unsupported, verdict_on


def main() -> None:
    faulthandler.enable()  # or a crash in native code would leave nothing in the log
    job = Job.read(Path(sys.argv[1]))
    folder = RunFolder(Path(job.run_dir))
    folder.root.mkdir(parents=True, exist_ok=True)
    folder.heartbeat.touch()
    # Until training starts there is nothing to save.
    signal.signal(signal.SIGTERM, lambda *_: process.leave(INTERRUPTED))
    try:
        record = run(job)
    except Interrupted:
        return process.leave(INTERRUPTED)
    print(f"{record.status}{': ' if record.reason else ''}{record.reason}")
    if rank() == 0:
        write_atomically(folder.draft, to_json(replace(record, ended_at=now())))
    # A rank that writes no record has only its exit status with which to stop the others.
    return process.leave(1 if rank() and record.status in ("failed", "oom") else 0)


def run(job: Job) -> Record:
    spec = job.spec
    threads = process.thread_count(spec.shape.threads)
    record = Record(status="ok", spec=spec, started_at=now())
    try:
        if reason := unsupported_reason(spec):
            raise Unsupported(reason)
        if spec.shape.kind == "gpu" and spec.shape.nodes > 1:
            nccl.log_into(Path(job.run_dir, f"nccl-{rank()}.log"))
        process.start_framework(spec.cell, spec.shape, threads, _is_chain(spec))
        from trainmark.worker.engines import start_engine
        from trainmark.worker.measure import measure

        engine = start_engine(job, threads)
        record = replace(record, machine=describe_machine(threads, engine.accelerator))
        return measure(job, engine, record)
    except Interrupted:
        raise
    except Exception as error:
        traceback.print_exc()
        print(*(line for line in nccl.logged().splitlines() if "NCCL WARN" in line), sep="\n")
        status, reason = verdict_on(error, job)
        return replace(
            record,
            status=status,
            reason=reason,
            machine=record.machine if record.machine.host else describe_machine(threads, None),
            disturbance=sensors.Sensors(spec.shape, {}).disturbance(),
        )


def _is_chain(spec: RunSpec) -> bool:
    """Unknown for a user's network, since thread pools are fixed before a model can be built."""
    network = spec.network
    if network.saved or network.application or network.function:
        return False
    return BUILTIN[network.builtin or spec.cell.network].chain
