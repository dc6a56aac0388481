"""Counters of disturbance, memory and energy. They are read between windows, never on the clock."""

import math
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainmark.machine.gpus import Gpus
from trainmark.machine.limits import usable_cpus
from trainmark.records.record import Disturbance
from trainmark.spec.run import Shape

# The kernel counts CPU time in ticks of 10 ms, so shares of less than this are noise.
_SHORTEST_CPU_READING_S = 0.5
# Holds the id of the process from which all those of a run descend, if it has several.
FAMILY = "TRAINMARK_FAMILY"
LONGEST_LAG_S = 0.1
# The lags at a stretch's two ends differ, by this standard deviation.
_ERROR_A_STRETCH_S = LONGEST_LAG_S / math.sqrt(6)
_LARGEST_ERROR = 0.05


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


class EnergyMeter:
    """The energy of a run's steps, from a counter that moves only every 20 to 100 ms.

    Just after a pause, NVML's counter still tells of what came before: an evaluation, or another
    run's turn. So energy is metered between readings that both lie well inside a stretch of the
    run's own steps, and the other steps are charged at the same rate.

    `totals` is plain JSON, so that a checkpoint carries it into the next attempt.
    """

    def __init__(
        self,
        counter_j: Callable[[], float | None],
        clock: Callable[[], float],
        totals: dict[str, Any],
    ) -> None:
        self._counter_j, self._clock, self._totals = counter_j, clock, totals
        self.begin_stretch()

    def begin_stretch(self) -> None:
        self._began = self._clock()
        self._last: tuple[float, float] | None = None
        self._is_counted = False

    def after(self, steps: int) -> None:
        now = self._clock()
        if now - self._began < LONGEST_LAG_S or (joules := self._counter_j()) is None:
            return
        if self._last:
            gains = {"joules": joules - self._last[1], "seconds": now - self._last[0]}
            for name, gain in (gains | {"steps": steps, "stretches": not self._is_counted}).items():
                self._totals[name] = self._totals.get(name, 0) + gain
            self._is_counted = True
        self._last = now, joules

    def energy_j(self, steps: int) -> float | None:
        """Of so many steps. None if the lag could have moved it by too much."""
        totals = self._totals
        if not totals.get("joules"):
            return None
        error = _ERROR_A_STRETCH_S * math.sqrt(totals["stretches"]) / totals["seconds"]
        return totals["joules"] / totals["steps"] * steps if error <= _LARGEST_ERROR else None
