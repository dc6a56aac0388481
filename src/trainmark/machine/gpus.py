"""This process's NVIDIA GPUs, as the driver tells of them without CUDA. None is "not known"."""

import os
import re
from dataclasses import dataclass, replace
from typing import Any

from trainmark.spec.cell import Framework

# CUDA 13, and cuDNN from 9.11 on, have no code for cards before Turing.
TURING = (7, 5)
_FIRST_DRIVER = {12: 525, 13: 580}  # by the major version of CUDA
# nvmlClocksEventReasons. Being idle or held at an application clock is not throttling.
_THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x60: "heat", 0x80: "power brake"}
_SM_CLOCK, _CORE_SENSOR = 1, 0  # NVML_CLOCK_SM and NVML_TEMPERATURE_GPU


def _start_nvml() -> str | None:
    """Why the driver cannot be asked, or None if it now can."""
    try:
        import pynvml
    except ImportError:
        return "nvidia-ml-py is not installed"
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        return "no NVIDIA driver" if absent else f"the driver says: {error}"
    return None


def _nvml(query: str, *arguments: Any) -> Any:
    """The answer of `nvml<query>`, or None. Containers, MIG and consumer cards refuse some."""
    import pynvml

    try:
        return getattr(pynvml, f"nvml{query}")(*arguments)
    except (pynvml.NVMLError, AttributeError):  # not in this driver, or in these bindings
        return None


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
    if problem := _start_nvml():
        return Driver(problem=problem)
    try:
        count = _nvml("DeviceGetCount") or 0
        handles = [_nvml("DeviceGetHandleByIndex", index) for index in range(count)]
        present = [gpu for handle in handles if handle and (gpu := _described(handle))]
        return Driver(granted(present), _nvml("SystemGetDriverVersion"))
    finally:
        _nvml("Shutdown")


def _described(handle: Any) -> Gpu | None:
    if not (uuid := _nvml("DeviceGetUUID", handle)):
        return None
    processes = _nvml("DeviceGetComputeRunningProcesses", handle)
    memory = _nvml("DeviceGetMemoryInfo", handle)
    return Gpu(
        uuid,
        _nvml("DeviceGetName", handle) or "NVIDIA GPU",
        _nvml("DeviceGetCudaComputeCapability", handle),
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


def driver_version() -> dict[str, str]:
    version = None if _start_nvml() else _nvml("SystemGetDriverVersion")
    return {"nvidia-driver": str(version)} if version else {}


class Gpus:
    """The first `count` GPUs that CUDA shows to this process."""

    def __init__(self, count: int) -> None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        # CUDA and NVML count alike under CUDA_DEVICE_ORDER=PCI_BUS_ID, or with equal cards.
        names = visible.split(",")[:count] if visible else [str(n) for n in range(count)]
        handles = [
            _nvml("DeviceGetHandleByIndex", int(name))
            if name.isdigit()
            else _nvml("DeviceGetHandleByUUID", name)
            for name in (names if names and not _start_nvml() else [])
        ]
        self._handles = [] if None in handles else handles

    def _each(self, query: str, *arguments: int) -> list[Any] | None:
        answers = [_nvml(f"DeviceGet{query}", handle, *arguments) for handle in self._handles]
        return answers if answers and None not in answers else None

    def model(self) -> str | None:
        return " + ".join(sorted(set(self._each("Name") or []))) or None

    def uuids(self) -> str | None:
        return " ".join(self._each("UUID") or []) or None

    def conditions(self) -> dict[str, float]:
        """By the record's name for it, each reading of the GPU that is worst off."""
        readings = {
            "gpu_clock_mhz": (min, self._each("ClockInfo", _SM_CLOCK), 1),
            "gpu_power_limit_w": (min, self._each("EnforcedPowerLimit"), 1000),
            "gpu_temperature_c": (max, self._each("Temperature", _CORE_SENSOR), 1),
            "gpu_link_width": (min, self._each("CurrPcieLinkWidth"), 1),
        }
        return {name: worst(each) / unit for name, (worst, each, unit) in readings.items() if each}

    def memory_bytes(self) -> int | None:
        memories = self._each("MemoryInfo")
        return min(int(memory.total) for memory in memories) if memories else None

    def used_share(self) -> float:
        """Of the fullest one's memory, by all processes. 0 if the driver does not say."""
        memories = self._each("MemoryInfo") or []
        return max((float(memory.used / memory.total) for memory in memories), default=0.0)

    def energy_j(self) -> float | None:
        """Since the driver was loaded."""
        millijoules = self._each("TotalEnergyConsumption")
        return None if millijoules is None else sum(millijoules) / 1000

    def other_processes(self) -> int | None:
        """By count, since a container's process ids are not those that NVML reports."""
        users = self._each("ComputeRunningProcesses")
        if users is None or not any(users):  # not even this process: the list is hidden
            return None
        return max(len(processes) for processes in users) - 1

    def throttling(self) -> list[str] | None:
        # Drivers before 535 have only the older name, which CUDA 14 removes.
        masks = self._each("CurrentClocksEventReasons")
        if (masks := masks or self._each("CurrentClocksThrottleReasons")) is None:
            return None
        return [name for bits, name in _THROTTLES.items() if any(mask & bits for mask in masks)]
