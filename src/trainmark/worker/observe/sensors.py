"""Counters of disturbance and cost. They are read between windows, never on the clock."""

import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainmark.machine.cpus import usable_cpus
from trainmark.machine.gpu_sensors import Gpus
from trainmark.records.record import Disturbance
from trainmark.spec.run import Shape
from trainmark.worker.observe.energy import EnergyMeter

# The kernel counts CPU time in ticks of 10 ms, so shares of less than this are noise.
_SHORTEST_CPU_READING_S = 0.5
# Holds the id of the process from which all those of a run descend, if it has several.
FAMILY = "TRAINMARK_FAMILY"


class Sensors:
    """`totals` is plain JSON, so that a checkpoint carries it into the next attempt."""

    def __init__(
        self, shape: Shape, totals: dict[str, Any], clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._gpus = Gpus((shape.replicas or 1) if shape.kind == "gpu" else 0)
        self._totals = totals
        self._cpu = _cpu_seconds()
        counter_j = self._gpus.energy_j if shape.nodes == 1 else lambda: None
        self.energy = EnergyMeter(counter_j, clock, totals.setdefault("energy", {}))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """What happens meanwhile is another run's turn."""
        yield
        self._cpu = _cpu_seconds()
        self.energy.begin_stretch()

    def read(self, device_mb: float | None = None) -> None:
        totals, cpu = self._totals, _cpu_seconds()
        if device_mb:
            totals["device_mb"] = max(device_mb, totals.get("device_mb", 0.0))
        for name in cpu:
            totals[name] = totals.get(name, 0.0) + cpu[name] - self._cpu[name]
        self._cpu = cpu
        if (others := self._gpus.other_processes()) is not None:
            totals["gpu_processes"] = max(others, totals.get("gpu_processes", 0))
        if (throttling := self._gpus.throttling()) is not None:
            totals["throttling"] = sorted({*throttling, *totals.get("throttling", [])})
        for name, value in self._gpus.conditions().items():
            total, count = totals.setdefault("conditions", {}).get(name, (0.0, 0))
            totals["conditions"][name] = total + value, count + 1

    def device_memory_mb(self) -> float | None:
        return self._totals.get("device_mb")

    def disturbance(self) -> Disturbance:
        conditions = self._totals.get("conditions", {}).items()  # before the GPUs fall idle
        means = {name: round(total / count, 1) for name, (total, count) in conditions}
        self.read()
        totals = self._totals
        long_enough = totals["wall"] >= _SHORTEST_CPU_READING_S

        def share(name: str) -> float | None:
            if name not in totals or not long_enough:
                return None
            return round(max(0.0, float(totals[name] / totals["all"])), 4)

        gpus = totals.get("gpu_processes"), totals.get("throttling")
        return Disturbance(share("steal"), share("others"), *gpus, **means)


def _cpu_seconds() -> dict[str, float]:
    seconds = {"wall": time.monotonic()}
    try:
        import psutil
    except ImportError:
        return seconds
    every = psutil.cpu_times(percpu=True)
    ours = [every[cpu]._asdict() for cpu in usable_cpus() if cpu < len(every)]

    def total(*states: str) -> float:
        return float(sum(cpu.get(state, 0.0) for cpu in ours for state in states))

    busy = total("user", "nice", "system")
    seconds["all"] = busy + total("idle", "iowait", "irq", "softirq", "steal")
    own = _of_the_family(lambda process: sum(process.cpu_times()[:4]))
    seconds["others"] = busy - (own or time.process_time())
    if ours and "steal" in ours[0]:
        seconds["steal"] = total("steal")
    return seconds


def _of_the_family(read: Callable[[Any], float]) -> float:
    """The sum over the run's processes, or 0 if it has only this one."""
    total = 0.0
    with suppress(ImportError, KeyError):
        import psutil

        first = psutil.Process(int(os.environ[FAMILY]))
        for process in (first, *first.children(recursive=True)):
            with suppress(psutil.Error):
                total += read(process)
    return total


def family_memory_mb() -> float:
    """Pages that a loader's processes share with the script count once for each."""
    return _of_the_family(lambda process: process.memory_info().rss) / 2**20


def peak_host_memory_mb() -> float:
    if sys.platform == "linux":  # where getrusage would also count the process that forked us
        status = Path("/proc/self/status").read_text()
        if "VmHWM:" in status:
            return int(status.partition("VmHWM:")[2].split()[0]) / 1024
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
