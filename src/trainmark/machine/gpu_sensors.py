"""What NVML says of the GPUs that this run uses. Whatever it cannot say is None."""

import os
from typing import Any

from trainmark.machine import nvml

# nvmlClocksEventReasons. Being idle or held at an application clock is not throttling.
_THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x60: "heat", 0x80: "power brake"}
_SM_CLOCK, _CORE_SENSOR = 1, 0  # NVML_CLOCK_SM and NVML_TEMPERATURE_GPU


def driver_version() -> dict[str, str]:
    version = None if nvml.start() else nvml.ask("SystemGetDriverVersion")
    return {"nvidia-driver": str(version)} if version else {}


class Gpus:
    """The first `count` GPUs that CUDA shows to this process."""

    def __init__(self, count: int) -> None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        # CUDA and NVML count alike under CUDA_DEVICE_ORDER=PCI_BUS_ID, or with equal cards.
        names = visible.split(",")[:count] if visible else [str(n) for n in range(count)]
        handles = [
            nvml.ask("DeviceGetHandleByIndex", int(name))
            if name.isdigit()
            else nvml.ask("DeviceGetHandleByUUID", name)
            for name in (names if names and not nvml.start() else [])
        ]
        self._handles = [] if None in handles else handles

    def _each(self, query: str, *arguments: int) -> list[Any] | None:
        answers = [nvml.ask(f"DeviceGet{query}", handle, *arguments) for handle in self._handles]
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
