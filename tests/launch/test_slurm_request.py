"""Each profile's request, as the installed SLURM plugin turns it into an sbatch call."""

import os
import shlex
from types import SimpleNamespace

import pytest
from snakemake.iocontainers import ResourceList
from snakemake_executor_plugin_slurm.submit_string import get_submit_command
from snakemake_executor_plugin_slurm.utils import set_gres_string
from snakemake_executor_plugin_slurm.validation import validate_slurm_extra

from trainmark.machine import hardware
from trainmark.machine.gpus import Driver, Gpu, granted
from trainmark.machine.slurm import memory_request_mb, seconds
from trainmark.study.config import Device
from trainmark.workflow.slurm_request import RESOURCES, request_for


def sbatch_options(device, site=None, gres=True):
    request = request_for(Device.model_validate(device), site or {}, gres=gres)
    assert set(request) <= set(RESOURCES)
    job = SimpleNamespace(resources=ResourceList(fromdict=request), threads=1)
    validate_slurm_extra(job)
    names = ("run_uuid", "slurm_logfile", "comment_str", "account", "partition", "workdir")
    call = get_submit_command(job, dict.fromkeys(names, "")) + set_gres_string(job)
    return " ".join(shlex.split(call.partition("--comment ''")[2]))


@pytest.mark.parametrize(
    ("device", "options"),
    [
        ({"kind": "cpu", "replicas": 2}, "--nodes=1 --ntasks=1 --cpus-per-task=4"),
        ({"kind": "cpu", "threads": 3, "nodes": 2}, "--nodes=2 --ntasks=2 --cpus-per-task=3"),
        ({"kind": "gpu", "replicas": 2}, "--nodes=1 --cpus-per-task=4 --gres=gpu:2"),
        (
            {"kind": "gpu", "replicas": 4, "nodes": 2, "slurm": {"gpu_model": "a100"}},
            "--nodes=2 --ntasks=2 --cpus-per-task=8 --gres=gpu:a100:4",
        ),
        (
            {"kind": "gpu", "slurm": {"gpu_model": "v100-32g", "exclusive": True}},
            "--nodes=1 --ntasks=1 --cpus-per-task=4 --exclusive --gpus-per-node=v100-32g:1",
        ),
        (
            {
                "kind": "cpu",
                "slurm": {"minutes": 90, "constraint": "a&b", "qos": "long", "mem_mb": 8},
            },
            "-t 90 -C a&b --qos=long --mem 8 --nodes=1 --ntasks=1 --cpus-per-task=4",
        ),
    ],
)
def test_a_profile_becomes_the_right_request(device, options):
    assert sbatch_options(device) == options


def test_a_profile_overrides_the_sites_defaults_and_keeps_the_rest():
    site = {"runtime": 240, "mem_mb": 1000, "slurm_extra": "--nice=5"}
    assert sbatch_options({"kind": "cpu", "slurm": {"minutes": 5, "exclusive": True}}, site) == (
        "-t 5 --mem 1000 --nodes=1 --ntasks=1 --cpus-per-task=4 --nice=5 --exclusive"
    )


def test_with_no_gres_only_a_gpu_profile_takes_its_whole_node():
    plain = "--nodes=1 --ntasks=1 --cpus-per-task=4"
    gpu = {"kind": "gpu", "replicas": 2, "slurm": {"gpu_model": "a100"}}
    assert sbatch_options(gpu, gres=False) == f"{plain} --exclusive"
    assert sbatch_options({"kind": "cpu"}, gres=False) == plain


@pytest.mark.parametrize(("visible", "taken"), [(None, "GPU-a,GPU-b"), ("1", "1")])
def test_with_no_gres_a_job_takes_its_nodes_gpus_unless_the_site_names_some(
    monkeypatch, visible, taken
):
    cards = [Gpu("GPU-a", "T4"), Gpu("GPU-b", "T4")]
    environment = {"SLURM_JOB_ID": "7"} | ({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(hardware, "find_gpus", lambda: Driver(granted(cards)))
    hardware.take_every_gpu()
    assert environment["CUDA_VISIBLE_DEVICES"] == taken


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_MEM_PER_NODE": "600"},
        {"SLURM_MEM_PER_CPU": "200", "SLURM_CPUS_ON_NODE": "3"},
        {"SLURM_MEM_PER_GPU": "300", "SLURM_GPUS_ON_NODE": "2"},
    ],
)
def test_an_allocations_memory_counts_however_it_was_asked_for(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", {"SLURM_JOB_ID": "7", **variables})
    assert memory_request_mb(50, submitted=False) == 600
    assert memory_request_mb(50, submitted=True) == 50


@pytest.mark.parametrize(
    ("text", "value"),
    [("0:59", 59), ("1:00:00", 3600), ("2-00:00:01", 172801), ("UNLIMITED", None)],
)
def test_squeues_durations_are_read(text, value):
    assert seconds(text) == value
