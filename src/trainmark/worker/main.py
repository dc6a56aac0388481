"""The worker process: one job in, one draft record out."""

import faulthandler
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from trainmark.job import INTERRUPTED, Job
from trainmark.records.record import Record, now
from trainmark.records.write import DRAFTING, keep_draft, write_draft
from trainmark.spec.errors import UserError
from trainmark.spec.home import each_text
from trainmark.spec.secrets import revealed
from trainmark.spec.support import unsupported_reason
from trainmark.spec.world import World
from trainmark.worker import local_ranks, memory_cap, process
from trainmark.worker.observe import nccl, sensors
from trainmark.worker.observe.provenance import describe_machine
from trainmark.worker.outcomes import Interrupted, Unsupported, verdict_on


def main() -> None:
    faulthandler.enable()  # or a crash in native code would leave nothing in the log
    # Unbuffered, `print` writes a line and its end apart, and the lines of ranks run together.
    sys.stdout.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    job, world = Job.read(Path(sys.argv[1])), World.here()
    if job.workdir and Path(job.workdir).is_dir():  # in a container, only if a file is in it
        os.chdir(job.workdir)
    job.run.root.mkdir(parents=True, exist_ok=True)
    job.run.heartbeat.touch()
    if job.spec.processes_a_node > 1 and not unsupported_reason(job.spec):
        process.leave(local_ranks.run_local_ranks(job, world, lambda: _work(job)))
    _work(job)


def _work(job: Job) -> None:
    world = World.here()

    def stop(*_: object) -> None:
        """Before training there is nothing to save, and during it the checkpoint holds all."""
        if world.rank == 0:
            job.run.draft.unlink(missing_ok=True)
        process.leave(INTERRUPTED)

    signal.signal(signal.SIGTERM, stop)
    try:
        _end(job, world, run(job))
    except Interrupted:
        stop()


def _end(job: Job, world: World, record: Record) -> None:
    DRAFTING.acquire()
    print(f"{record.status}{': ' if record.reason else ''}{record.reason}")
    write_draft(job.run, world, record)
    # A rank that writes no record has only its exit status with which to stop the others.
    if has_failed := bool(world.rank) and record.status in ("failed", "oom"):
        local_ranks.note_failure(job, world, record)
    process.leave(int(has_failed))


def run(job: Job) -> Record:
    spec, world, workload = job.spec, World.here(), None
    threads = process.thread_count(spec.shape.threads)
    machine = describe_machine(threads, None, spec)
    record = Record(status="ok", spec=spec, started_at=now(), machine=machine)
    keep_draft(job.run, world, record)
    # From here on only the record has aliases.
    job = replace(job, spec=(spec := each_text(spec, revealed)))
    lift_cap = _cap_memory(
        job, lambda reason: _end(job, world, replace(record, status="oom", reason=reason))
    )

    def on_trained(measured: Record) -> None:
        nonlocal record
        record = measured  # whatever goes wrong from here on, its record keeps the timings
        lift_cap()

    scratch = ExitStack()
    try:
        if reason := unsupported_reason(spec):
            raise Unsupported(reason)
        if spec.shape.kind == "gpu" and spec.shape.nodes > 1:
            # Not among the results, as nothing filters it.
            nccl.log_into(Path(scratch.enter_context(TemporaryDirectory()), "nccl.log"))
        share = max(1, threads // job.spec.processes_a_node)
        starts = {"keras": process.start_framework, "external": process.prepare}
        starts.get(spec.workload, process.start_pytorch)(spec.cell, spec.shape, share)
        # These import NumPy, which must find the thread counts set.
        from trainmark.worker.loop import measure_run
        from trainmark.worker.workload import start_workload

        workload = start_workload(job, share)
        machine = describe_machine(threads, workload.accelerator, spec)
        record = replace(record, machine=machine)
        keep_draft(job.run, world, record)
        record = measure_run(job, workload, record, world, on_trained=on_trained)
        machine = replace(record.machine, hardware=workload.accelerator or machine.cpu)
        return replace(record, machine=machine, watched=workload.watched())
    except Interrupted:
        raise
    except Exception as error:
        if not (spec.workload == "external" and isinstance(error, UserError)):
            traceback.print_exc()  # but a script's own last words stay at the end of the log
        for line in nccl.logged().splitlines():
            if "NCCL WARN" in line:
                print(line)
        status, reason = verdict_on(error, job)
        disturbance = sensors.Sensors(spec.shape, {}).disturbance()
        record = replace(record, status=status, reason=reason, disturbance=disturbance)
        return replace(record, watched=workload.watched()) if workload else record
    finally:
        if workload:
            workload.close()
        scratch.close()


def _cap_memory(job: Job, on_excess: Callable[[str], None]) -> Callable[[], None]:
    shape = job.spec.shape
    if shape.kind == "cpu" and shape.memory_mb:
        replicas = (shape.replicas or 1) // job.spec.processes_a_node
        is_script = job.spec.workload == "external"
        used_mb = sensors.family_memory_mb if is_script else sensors.peak_host_memory_mb
        return memory_cap.watch(shape.memory_mb * replicas, used_mb, on_excess)
    return lambda: None
