"""The GPU sensors, with NVML's own constants and errors but stand-in readings."""

import itertools
from contextlib import nullcontext

import pynvml
import pytest
from support.records import make_spec

from trainmark.job import Job
from trainmark.spec.errors import UserError
from trainmark.spec.run import Shape
from trainmark.worker.observe.sensors import Sensors
from trainmark.worker.pacer import leaving_a_crowded_gpu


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
    energy = Sensors(Shape("gpu", replicas=2), {}, itertools.count().__next__).energy
    for _ in range(2):
        energy.begin_stretch()
        for _ in range(3):
            energy.after(steps=10)
        next(counters[0])  # an evaluation
    assert energy.energy_j(steps=60) == 30.0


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
    sensors = Sensors(Shape("gpu"), {}, itertools.count().__next__)
    for _ in range(3):
        sensors.energy.after(steps=1)
    seen, energy_j = sensors.disturbance(), sensors.energy.energy_j(3)
    assert (energy_j, seen.other_gpu_processes, seen.throttling) == (None, None, None)


@pytest.mark.parametrize(
    ("others", "own", "takes_turns", "stays"),
    [(2, 90, True, True), (20, 20, True, True), (20, 40, True, False), (60, 0, True, False),
     (20, 40, False, True)],
)  # fmt: skip
def test_a_run_that_chose_its_kernels_on_a_crowded_gpu_leaves(
    answer, others, own, takes_turns, stays
):
    memory = pynvml.c_nvmlMemory_t(total=100, used=others)
    answer(MemoryInfo=lambda gpu: memory)
    job = Job(make_spec(device="gpu"), "", "", takes_turns=takes_turns)
    leaving = pytest.raises(UserError, match="too much of the GPU's memory")
    with nullcontext() if stays else leaving, leaving_a_crowded_gpu(job):
        memory.used += own
