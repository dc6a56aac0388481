"""One node's part of a run: check what it was given, then run the worker on just that."""

import os
import resource
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from trainmark.job import INTERRUPTED, Job
from trainmark.launch.process import Cause, Ending, Process, Supervisor, Watch
from trainmark.launch.runtimes import runtime_named
from trainmark.launch.runtimes.container import VENV
from trainmark.launch.runtimes.task import READY, Image, Task
from trainmark.machine.environments import packages_of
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
from trainmark.paths import ASSETS
from trainmark.records.record import Status
from trainmark.spec.errors import UserError
from trainmark.spec.home import each_text
from trainmark.spec.run import NO_DATA, Shape
from trainmark.spec.secrets import environment_to_reveal, revealed

WORKER = ASSETS / "workflow" / "scripts" / "worker.py"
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


@dataclass(frozen=True)
class Worker:
    process: Process
    outcome: Callable[[Ending], Outcome]


def image_of(job: Job) -> Image | None:
    return Image.read(Path(job.image)) if job.image else None


def start_worker(
    job: Job,
    threads: int,
    supervisor: Supervisor,
    output: IO[Any] | None,
    watch: Watch = lambda: None,
    environment: Mapping[str, str] = {},
) -> Worker:
    """Raises UserError if the node lacks what the run needs."""
    shape, framework, image = job.spec.shape, job.spec.cell.framework, image_of(job)
    cpus, driver = min(threads, usable_cpus()), _driver(shape)
    if shortfall := _shortfall(job, cpus, driver):
        raise UserError(shortfall)
    gpus = idlest(driver.gpus, shape.replicas or 1, shape.gpu_model)
    build = _known_build(job) if gpus else None
    # An old driver is only a diagnosis: NVIDIA's compatibility package can make up for it.
    if build and (refusal := too_old(None, gpus, framework, build)):
        raise UserError(refusal)
    if shape.kind != "cpu":
        _allow_pinned_memory()

    threads_given = {"OMP_NUM_THREADS": str(shape.threads or cpus)}
    environment = {**threads_given, **tpu_plugin_settings(job), **environment}
    if job.takes_turns and gpus:  # or the first to start would take nearly all of the card
        environment |= {
            "TF_FORCE_GPU_ALLOW_GROWTH": "true",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
    environment |= environment_to_reveal(job.spec)
    environment |= each_text(job.spec.cell.environment, revealed)
    data = [Path(job.data_dir)] if job.spec.data != NO_DATA else []
    task = Task(
        WORKER,
        (str(job.run.job),),
        readable=(*data, *_network_files(job)),
        writable=(job.run.root,),
        environment=environment,
        kind=shape.kind,
        gpus=tuple(gpu.uuid for gpu in gpus),
        python=job.python,
        inherits_all=bool(job.spec.network.command),
    )
    runtime = runtime_named(image.runtime if image else "host")
    others = [gpu.processes for gpu in gpus if gpu.processes is not None]

    def outcome(ending: Ending) -> Outcome:
        return replace(
            outcome_of(ending, job.stall_s),
            diagnosis=too_old(driver.version, gpus, framework, build or _ANY_BUILD),
            other_gpu_processes=sum(others) if others else None,
        )

    return Worker(supervisor.start(runtime, task, image, output, watch), outcome)


def _driver(shape: Shape) -> Driver:
    """For one GPU of a fleet, it lists only that one."""
    driver = find_gpus() if shape.kind == "gpu" else Driver()
    if not (shape.unit and shape.unit.gpu is not None and driver.gpus):
        return driver
    alike = tuple(gpu for gpu in driver.gpus if is_model(gpu, shape.gpu_model))
    if len(alike) != shape.unit.among:  # one that has dropped out would shift the others
        raise UserError(f"The node should have {shape.unit.among} GPUs, and has {len(alike)}.")
    return replace(driver, gpus=(alike[shape.unit.gpu],))


def _is_locked(image: str) -> bool:
    return not Path(image).name.startswith(READY)


def _known_build(job: Job) -> Build | None:
    framework = job.spec.cell.framework
    if not job.image:
        return None if job.python else host_build(framework)
    return LOCKED[framework] if _is_locked(job.image) else None


def _allow_pinned_memory() -> None:
    """RDMA and TPUs pin their buffers, and SLURM hands a job the login node's low soft limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))


def tpu_plugin_settings(job: Job) -> dict[str, str]:
    """TensorFlow sees a local TPU only if these are set as it is imported. The user's own win."""
    if (job.spec.shape.kind, job.spec.cell.framework) != ("tpu", "tensorflow") or job.tpu_address:
        return {}
    if (library := _libtpu(job)) is None:
        return {}
    settings = {
        "NEXT_PLUGGABLE_DEVICE_USE_C_API": "true",
        "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": os.environ.get("TPU_LIBRARY_PATH") or str(library),
    }
    return {name: os.environ.get(name, value) for name, value in settings.items()}


def _libtpu(job: Job) -> Path | None:
    if not (job.image and (image := image_of(job))):
        return host_libtpu()
    if image.runtime == "host":
        return packages_of(Path(image.reference)) / "libtpu/libtpu.so"
    return _LOCKED_LIBTPU if _is_locked(job.image) else None


def _network_files(job: Job) -> list[Path]:
    """Not the folder around them, which may be the user's home."""
    top = [Path(job.source)] if job.source else []
    files = (Path(file) for file in job.files)
    return [*top, *(file for file in files if not any(map(file.is_relative_to, top)))]


def _shortfall(job: Job, cpus: int, driver: Driver) -> str | None:
    """Snakemake cuts oversized requests down without a word, and clusters are misconfigured."""
    if job.cpus and cpus < job.cpus:
        return f"The profile asks for {job.cpus} CPU cores, and the job was given {cpus}."
    if job.python and (problem := python_problem(job.python)):
        return problem
    shape = job.spec.shape
    if shape.kind != "gpu" or not (missing := gpu_lack(shape, driver)):
        return None
    if job.is_submitted and (devices := os.environ.get("CUDA_VISIBLE_DEVICES")):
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
