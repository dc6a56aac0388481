"""The NVIDIA GPUs that this process may use, from the driver and without starting CUDA."""

import os
import re
from dataclasses import dataclass, replace
from typing import Any

from trainmark.machine import nvml
from trainmark.spec.cell import Framework

# CUDA 13, and cuDNN from 9.11 on, have no code for cards before Turing.
TURING = (7, 5)
_FIRST_DRIVER = {12: 525, 13: 580}  # by the major version of CUDA


@dataclass(frozen=True)
class Build:
    """What a framework, with its CUDA libraries, needs of the hardware."""

    name: str
    cuda: int
    first_card: tuple[int, int]  # the oldest compute capability that it has code for
    remedy: str = "Use a newer card."  # for an older one


LOCKED: dict[Framework, Build] = {
    "tensorflow": Build("the locked tensorflow", 12, (6, 0)),
    "jax": Build("the locked jax", 12, (5, 2)),
    "torch": Build(
        "the locked torch",
        13,
        TURING,
        "Give the profile an image with a PyTorch built for CUDA 12.6, or use another framework.",
    ),
}


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    capability: tuple[int, int] | None = None
    processes: int | None = None
    used_bytes: int | None = None


@dataclass(frozen=True)
class Driver:
    gpus: tuple[Gpu, ...] = ()
    version: str | None = None
    problem: str | None = None  # why the driver could not be asked


def find_gpus() -> Driver:
    if problem := nvml.start():
        return Driver(problem=problem)
    try:
        count = nvml.ask("DeviceGetCount") or 0
        handles = [nvml.ask("DeviceGetHandleByIndex", index) for index in range(count)]
        present = [gpu for handle in handles if handle and (gpu := _described(handle))]
        return Driver(granted(present), nvml.ask("SystemGetDriverVersion"))
    finally:
        nvml.ask("Shutdown")


def _described(handle: Any) -> Gpu | None:
    if not (uuid := nvml.ask("DeviceGetUUID", handle)):
        return None
    processes = nvml.ask("DeviceGetComputeRunningProcesses", handle)
    memory = nvml.ask("DeviceGetMemoryInfo", handle)
    return Gpu(
        uuid,
        nvml.ask("DeviceGetName", handle) or "NVIDIA GPU",
        nvml.ask("DeviceGetCudaComputeCapability", handle),
        None if processes is None else len(processes),
        None if memory is None else memory.used,
    )


def granted(present: list[Gpu]) -> tuple[Gpu, ...]:
    """Those that CUDA_VISIBLE_DEVICES names. As in CUDA, the list ends at its first bad entry."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        # SLURM sets the variable for every job that was given a GPU.
        return () if "SLURM_JOB_ID" in os.environ else tuple(present)
    chosen: list[Gpu] = []
    for entry in (part.strip() for part in visible.split(",")):
        if entry.isdecimal():
            matches = present[int(entry) : int(entry) + 1]
        elif entry.startswith("MIG-"):
            # A slice is not listed as a device, and its card's load is not its own.
            matches = [replace(gpu, uuid=entry, processes=None) for gpu in present[:1]]
        else:
            matches = [gpu for gpu in present if entry and gpu.uuid.startswith(entry)]
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen.append(matches[0])
    return tuple(chosen)


def is_model(gpu: Gpu, model: str | None) -> bool:
    """Sites name models freely (`a100-80gb`, `v100l`, `volta`), so only the number can be held."""
    words = [word for word in _words(model or "") if not re.fullmatch(r"\d+gb?", word)]
    number = next(filter(None, (re.search(r"[a-z]?\d+", word) for word in words)), None)
    if number is None:
        return True
    name = "".join(word + "-" * word[-1].isdigit() for word in _words(gpu.name))
    return re.search(rf"(?<!\d){number.group()}(?!\d)", name) is not None


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


def idlest(gpus: tuple[Gpu, ...], count: int, model: str | None) -> tuple[Gpu, ...]:
    """Up to `count` cards of one model. A cell's repeats are never spread over several models."""
    fitting = [gpu for gpu in gpus if is_model(gpu, model)]
    by_name = [[other for other in fitting if other.name == gpu.name] for gpu in fitting]
    alike = max(by_name, key=lambda cards: min(len(cards), count), default=[])
    # Processes of other containers are not listed, but the memory that they hold is.
    alike.sort(key=lambda gpu: (bool(gpu.processes), (gpu.used_bytes or 0) >> 28))
    return tuple(alike[:count])


def too_old(
    driver: str | None, gpus: tuple[Gpu, ...], framework: Framework, build: Build | None = None
) -> str | None:
    """For the locked build of the framework, unless another is given."""
    build = build or LOCKED[framework]
    if driver and int(driver.partition(".")[0]) < _FIRST_DRIVER[build.cuda]:
        return (
            f"The NVIDIA driver {driver} is too old: CUDA {build.cuda} needs driver "
            f"{_FIRST_DRIVER[build.cuda]} or later."
        )
    for gpu in gpus:
        if gpu.capability and gpu.capability < build.first_card:
            has, needed = (".".join(map(str, pair)) for pair in (gpu.capability, build.first_card))
            return (
                f"The {gpu.name} is too old for {build.name}: it has compute capability {has}, "
                f"and {needed} is needed. {build.remedy}"
            )
    return None
