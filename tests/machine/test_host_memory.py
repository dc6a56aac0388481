import os
import subprocess

import pytest

from trainmark.launch.runtimes import runtime_named
from trainmark.launch.runtimes.task import Task
from trainmark.machine.limits import host_memory_bytes

MB = 2**20
PHYSICAL = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@pytest.fixture(autouse=True)
def outside_a_job(monkeypatch):
    for name in os.environ:
        if name.startswith("SLURM_"):
            monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("variables", "granted"),
    [
        ({}, PHYSICAL),
        ({"MEM_PER_NODE": 300, "CPUS_ON_NODE": 4}, 300 * MB),
        ({"MEM_PER_NODE": 0}, PHYSICAL),
        ({"MEM_PER_NODE": 10**9}, PHYSICAL),
        ({"MEM_PER_CPU": 100, "CPUS_ON_NODE": 4}, 400 * MB),
        ({"MEM_PER_GPU": 250, "GPUS_ON_NODE": 2, "CPUS_ON_NODE": 4}, 500 * MB),
    ],
)
def test_slurms_grant_counts_however_it_was_asked_for(variables, granted, tmp_path, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert host_memory_bytes(tmp_path) == granted


@pytest.mark.parametrize(
    ("membership", "files", "granted"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 5 * MB}, 5 * MB),
        ("0::/job", {"job/memory.max": 5 * MB, "job/memory.high": 3 * MB}, 3 * MB),
        ("0::/job", {"job/memory.max": "max", "other/memory.max": MB}, PHYSICAL),
        ("4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": 7 * MB}, 7 * MB),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": 2**63 - 4096}, PHYSICAL),
        ("4:memory:/docker/1a2b", {"memory/memory.limit_in_bytes": 2 * MB}, 2 * MB),
    ],
)
def test_the_tightest_cgroup_around_the_process_counts(membership, files, granted, tmp_path):
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert host_memory_bytes(tmp_path) == granted


def test_a_task_learns_the_grant_though_it_gets_none_of_slurms_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "300")
    script = tmp_path / "ask.py"
    script.write_text("from trainmark.machine.limits import *; print(host_memory_bytes())")
    command = runtime_named("host").command(Task(script), None)
    assert "SLURM_MEM_PER_NODE" not in command.environment
    assert int(subprocess.check_output(command.argv, env=command.environment)) == 300 * MB
