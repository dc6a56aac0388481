"""One node's part of a run: check what it was given, then run the worker on just that."""

import os
import resource
import signal
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from trainmark.launch.process import Cause, Ending, supervise
from trainmark.launch.runtimes import Task, runtime_named
from trainmark.launch.runtimes.container import VENV
from trainmark.launch.runtimes.task import READY
from trainmark.launch.ticket import Ticket
from trainmark.machine.gpus import (
    LOCKED,
    TURING,
    Build,
    Driver,
    find_gpus,
    idlest,
    is_model,
    too_old,
)
from trainmark.machine.hardware import gpu_lack, usable_cpus
from trainmark.machine.software import host_build, host_libtpu, python_problem
from trainmark.records.record import Status
from trainmark.spec.home import each_text
from trainmark.spec.job import INTERRUPTED, Job
from trainmark.spec.paths import ASSETS, PACKAGE
from trainmark.spec.run import NO_DATA
from trainmark.spec.secrets import environment_to_reveal, revealed

WORKER = ASSETS / "workflow" / "scripts" / "train.py"
_LOCKED_LIBTPU = VENV / "lib/python3.11/site-packages/libtpu/libtpu.so"
# Only to explain a failure, where the user chose the libraries.
_ANY_BUILD = Build(
    "CUDA 13, or cuDNN 9.11 and later", 12, TURING, "Check that the run has older libraries."
)


@dataclass(frozen=True)
class Outcome:
    """How an attempt ended. `status` and `reason` stand if the worker left no draft."""

    status: Status = "failed"
    reason: str = ""
    exit_status: int = 1
    stopped_for: Cause | None = None
    diagnosis: str | None = None  # a likely cause, should the run have failed
    other_gpu_processes: int | None = None  # before it started


def job_file(ticket: Ticket) -> Path:
    return ticket.run.root / "job.json"


def run_worker(
    ticket: Ticket,
    threads: int,
    output: IO[Any] | None,
    watch: Callable[[], Cause | None] = lambda: None,
    environment: Mapping[str, str] = {},
) -> Outcome:
    job, shape = ticket.job, ticket.job.spec.shape
    cpus = min(threads, usable_cpus())
    driver = find_gpus() if shape.kind == "gpu" else Driver()
    if shape.unit and shape.unit.gpu is not None and driver.gpus:
        alike = tuple(gpu for gpu in driver.gpus if is_model(gpu, shape.gpu_model))
        if len(alike) != shape.unit.among:  # one that has dropped out would shift the others
            return Outcome(
                reason=f"The node should have {shape.unit.among} GPUs, and has {len(alike)}."
            )
        driver = replace(driver, gpus=(alike[shape.unit.gpu],))
    if shortfall := _shortfall(ticket, cpus, driver):
        return Outcome(reason=shortfall)

    gpus = idlest(driver.gpus, shape.replicas or 1, shape.gpu_model)
    framework = job.spec.cell.framework
    build = _known_build(ticket) if gpus else None
    # An old driver is only a diagnosis: NVIDIA's compatibility package can make up for it.
    if build and (refusal := too_old(None, gpus, framework, build)):
        return Outcome(reason=refusal)
    if shape.kind != "cpu":
        _allow_pinned_memory()
    environment = {**tpu_plugin_settings(ticket), **environment}
    if job.takes_turns and gpus:  # or the first to start would take nearly all of the card
        environment |= {
            "TF_FORCE_GPU_ALLOW_GROWTH": "true",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
    environment |= environment_to_reveal(job.spec)
    environment |= each_text(job.spec.cell.environment, revealed)
    threads_given = {"OMP_NUM_THREADS": str(shape.threads or cpus)}
    data = [Path(job.data_dir)] if job.spec.data != NO_DATA else []
    task = Task(
        WORKER,
        (str(job_file(ticket)),),
        readable=(*data, *_network_files(job)),
        writable=(ticket.run.root,),
        environment={**threads_given, **environment},
        kind=shape.kind,
        gpus=tuple(gpu.uuid for gpu in gpus),
        python=ticket.python,
        inherits_all=bool(job.spec.network.command),
    )
    image = ticket.image()
    runtime = runtime_named(image.runtime if image else "host")
    others = [gpu.processes for gpu in gpus if gpu.processes is not None]
    with _finding_trainmark(ticket, task) as task:
        ending = supervise(runtime, task, image, output, watch)
    return replace(
        outcome_of(ending, ticket.stall_s),
        diagnosis=too_old(driver.version, gpus, framework, build or _ANY_BUILD),
        other_gpu_processes=sum(others) if others else None,
    )


@contextmanager
def _finding_trainmark(ticket: Ticket, task: Task) -> Iterator[Task]:
    """The package alone: the folder around it may be all of another Python's site-packages."""
    if ticket.image_receipt or not (ticket.python or ticket.job.spec.network.command):
        yield task
        return
    # Not in the results, as a link gives its target's path away.
    with tempfile.TemporaryDirectory(prefix="trainmark-") as folder:
        Path(folder, PACKAGE.name).symlink_to(PACKAGE)
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        yield replace(task, environment={"PYTHONPATH": path, **task.environment})


def _is_locked(image_receipt: str) -> bool:
    return not Path(image_receipt).name.startswith(READY)


def _known_build(ticket: Ticket) -> Build | None:
    framework = ticket.job.spec.cell.framework
    if not ticket.image_receipt:
        return None if ticket.python else host_build(framework)
    return LOCKED[framework] if _is_locked(ticket.image_receipt) else None


def _allow_pinned_memory() -> None:
    """RDMA and TPUs pin their buffers, and SLURM hands a job the login node's low soft limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))


def tpu_plugin_settings(ticket: Ticket) -> dict[str, str]:
    """TensorFlow sees a local TPU only if these are set as it is imported. The user's own win."""
    job, receipt = ticket.job, ticket.image_receipt
    if (job.spec.shape.kind, job.spec.cell.framework) != ("tpu", "tensorflow") or job.tpu_address:
        return {}
    library = host_libtpu() if not receipt else _LOCKED_LIBTPU if _is_locked(receipt) else None
    if library is None:
        return {}
    settings = {
        "NEXT_PLUGGABLE_DEVICE_USE_C_API": "true",
        "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": os.environ.get("TPU_LIBRARY_PATH") or str(library),
    }
    return {name: os.environ.get(name, value) for name, value in settings.items()}


def _network_files(job: Job) -> list[Path]:
    """Not the folder around them, which may be the user's home."""
    top = [Path(job.source)] if job.source else []
    files = (Path(file) for file in job.files)
    return [*top, *(file for file in files if not any(map(file.is_relative_to, top)))]


def _shortfall(ticket: Ticket, cpus: int, driver: Driver) -> str | None:
    """Snakemake cuts oversized requests down without a word, and clusters are misconfigured."""
    if ticket.cpus and cpus < ticket.cpus:
        return f"The profile asks for {ticket.cpus} CPU cores, and the job was given {cpus}."
    if ticket.python and (problem := python_problem(ticket.python)):
        return problem
    shape = ticket.job.spec.shape
    if shape.kind != "gpu" or not (missing := gpu_lack(shape, driver)):
        return None
    if ticket.slurm and (devices := os.environ.get("CUDA_VISIBLE_DEVICES")):
        return f"SLURM granted devices {devices}, which are not the GPUs asked for. {missing}"
    return missing


def outcome_of(ending: Ending, stall_s: float) -> Outcome:
    status: Status = "failed"
    if ending.stopped_for == "stall":
        status = "timeout"
        reason = f"It made no progress for {stall_s:g} s. If that is normal, raise stall_seconds."
    elif ending.stopped_for == "time limit":
        status, reason = "timeout", "It reached the job's time limit."
    elif ending.out_of_memory:
        status, reason = "oom", "Out of host memory: the cgroup shows that the kernel killed it."
    elif ending.signal == signal.SIGKILL:
        reason = "The worker was killed by SIGKILL, and nothing proves that memory ran out."
    elif ending.signal:
        reason = f"The worker died of {ending.signal.name}."
    elif ending.exit_status == INTERRUPTED:
        reason = "The worker was stopped by SIGTERM."
    else:
        reason = f"The worker exited with status {ending.exit_status} and left no record."
    return Outcome(status, reason, ending.exit_status, ending.stopped_for)
