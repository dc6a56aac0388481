"""The GPU sensors, with NVML's own constants and errors but stand-in readings."""

import itertools

import pynvml
import pytest

from trainmark.spec.run import Shape
from trainmark.worker.observe.sensors import Sensors


def refuse(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.fixture
def answer(monkeypatch):
    def with_answers(**queries):
        for name, query in queries.items():
            monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", query)

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b,0,7")
    with_answers(
        HandleByUUID=str,
        HandleByIndex=int,
        TotalEnergyConsumption=refuse,
        ComputeRunningProcesses=refuse,
        CurrentClocksEventReasons=refuse,
        CurrentClocksThrottleReasons=refuse,
    )
    return with_answers


def test_energy_is_summed_over_the_runs_gpus_during_training_alone(answer):
    counters = {"GPU-b": itertools.count(0, 2000), 0: itertools.count(10**6, 3000)}
    answer(TotalEnergyConsumption=lambda gpu: next(counters[gpu]))
    sensors = Sensors(Shape("gpu", replicas=2), {})
    for _ in range(2):
        with sensors.metering_energy():
            sensors.read()
        next(counters[0])  # an evaluation
        sensors.read()
    assert sensors.energy_j() == 10.0


@pytest.mark.parametrize("query", ["CurrentClocksEventReasons", "CurrentClocksThrottleReasons"])
def test_other_processes_and_throttling_are_seen_on_any_of_them(answer, query):
    reasons = {
        "GPU-b": pynvml.nvmlClocksEventReasonGpuIdle,
        0: pynvml.nvmlClocksEventReasonSwThermalSlowdown | pynvml.nvmlClocksEventReasonSwPowerCap,
    }
    answer(ComputeRunningProcesses={"GPU-b": ["us"], 0: ["us", "them"]}.get, **{query: reasons.get})
    seen = Sensors(Shape("gpu", replicas=2), {}).disturbance()
    assert (seen.other_gpu_processes, seen.throttling) == (1, ["heat", "power cap"])


def test_what_the_driver_will_not_say_is_unknown(answer):
    sensors = Sensors(Shape("gpu"), {})
    with sensors.metering_energy():
        seen = sensors.disturbance()
    assert (sensors.energy_j(), seen.other_gpu_processes, seen.throttling) == (None, None, None)
