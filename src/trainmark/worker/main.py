"""The worker process: one job in, one draft record out."""

import faulthandler
import os
import signal
import sys
import traceback
from dataclasses import replace
from pathlib import Path

from trainmark.records.record import Record, now
from trainmark.spec.job import INTERRUPTED, Job
from trainmark.spec.paths import RunFolder
from trainmark.spec.support import unsupported_reason
from trainmark.spec.world import World
from trainmark.worker import memory_cap, process
from trainmark.worker.drafts import draft_so_far, write_draft
from trainmark.worker.observe import nccl, sensors
from trainmark.worker.observe.provenance import describe_machine
from trainmark.worker.outcomes import Interrupted, Unsupported, verdict_on


def main() -> None:
    faulthandler.enable()  # or a crash in native code would leave nothing in the log
    job, world = Job.read(Path(sys.argv[1])), World.here()
    if job.workdir and Path(job.workdir).is_dir():  # in a container, only if a file is in it
        os.chdir(job.workdir)
    folder = RunFolder(Path(job.run_dir))
    folder.root.mkdir(parents=True, exist_ok=True)
    folder.heartbeat.touch()

    def stop(*_: object) -> None:
        """Before training there is nothing to save, and during it the checkpoint holds all."""
        if world.rank == 0:
            folder.draft.unlink(missing_ok=True)
        process.leave(INTERRUPTED)

    signal.signal(signal.SIGTERM, stop)
    try:
        record = run(job)
    except Interrupted:
        return stop()
    print(f"{record.status}{': ' if record.reason else ''}{record.reason}")
    write_draft(job, world, record)
    # A rank that writes no record has only its exit status with which to stop the others.
    return process.leave(1 if world.rank and record.status in ("failed", "oom") else 0)


def run(job: Job) -> Record:
    spec, world = job.spec, World.here()
    threads = process.thread_count(spec.shape.threads)
    record = Record(
        status="ok", spec=spec, started_at=now(), machine=describe_machine(threads, None)
    )
    draft_so_far(job, world, record)

    def out_of_memory(reason: str) -> None:
        print(f"oom: {reason}")
        write_draft(job, world, replace(record, status="oom", reason=reason))
        process.leave(1 if world.rank else 0)

    if spec.shape.kind == "cpu" and spec.shape.memory_mb:
        cap_mb = spec.shape.memory_mb * (spec.shape.replicas or 1)
        memory_cap.watch(cap_mb, sensors.peak_host_memory_mb, out_of_memory)
    try:
        if reason := unsupported_reason(spec):
            raise Unsupported(reason)
        if spec.shape.kind == "gpu" and spec.shape.nodes > 1:
            nccl.log_into(Path(job.run_dir, f"nccl-{world.rank}.log"))
        process.start_framework(spec.cell, spec.shape, threads)
        # These import NumPy, which must find the thread counts set.
        from trainmark.worker.measure import measure_run
        from trainmark.worker.workload import start_workload

        workload = start_workload(job, threads)
        record = replace(record, machine=describe_machine(threads, workload.accelerator))
        draft_so_far(job, world, record)
        return measure_run(job, workload, record, world)
    except Interrupted:
        raise
    except Exception as error:
        traceback.print_exc()
        print(*(line for line in nccl.logged().splitlines() if "NCCL WARN" in line), sep="\n")
        status, reason = verdict_on(error, job)
        disturbance = sensors.Sensors(spec.shape, {}).disturbance()
        return replace(record, status=status, reason=reason, disturbance=disturbance)
