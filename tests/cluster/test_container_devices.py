"""Passing devices through real engines. Copies of /dev/null stand in for the hardware."""

import json
import os
import stat
import subprocess
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

import pytest
from support import engines

from trainmark.launch.images import build_oci
from trainmark.launch.runtimes import container, runtime_named
from trainmark.launch.runtimes.task import Image, Task
from trainmark.machine.gpus import Driver, Gpu

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("container_engines")]

GPU = "GPU-trainmark-test"
NODE = {"path": "/dev/nvidiactl", "type": "c", "major": 1, "minor": 3}
STALE = {"hostPath": "/lib/libcuda.so.1.2.3", "containerPath": "/lib/x", "options": ["bind"]}
OPEN_RDMA = """
import resource, sys
open(sys.argv[1], "r+b").close()
print(resource.getrlimit(resource.RLIMIT_MEMLOCK)[0])
"""


@pytest.fixture
def describe_gpu():
    """Writes a CDI file, in the only kind of place where Podman looks for one."""
    Path("/var/run/cdi").mkdir(exist_ok=True)
    with NamedTemporaryFile(dir="/var/run/cdi", prefix="nvidia-test-", suffix=".json") as file:

        def write(edits, name=GPU):
            devices = [{"name": name, "containerEdits": edits}]
            spec = {"cdiVersion": "0.3.0", "kind": "nvidia.com/gpu", "devices": devices}
            Path(file.name).write_text(json.dumps(spec))

        yield write


@pytest.mark.parametrize(
    ("name", "edits", "cause"),
    [
        (GPU, {"deviceNodes": [NODE]}, None),
        ("GPU-since-removed", {"deviceNodes": [NODE]}, GPU),
        (GPU, {"deviceNodes": [NODE], "mounts": [STALE]}, "libcuda.so.1.2.3"),
        (GPU, {"env": ["NOTHING=passed"]}, "/dev/nvidiactl"),
    ],
)
def test_a_cdi_file_counts_only_if_podman_really_passes_the_gpu(
    describe_gpu, monkeypatch, name, edits, cause
):
    monkeypatch.setattr(build_oci, "find_gpus", lambda: Driver((Gpu(GPU, "stand-in"),)))
    describe_gpu(edits, name)
    problem = build_oci.gpu_problem("podman")
    assert problem is None if cause is None else cause in problem
    assert b"trainmark-trial" not in subprocess.check_output(["podman", "images"])


@pytest.mark.parametrize(
    ("engine", "base"), [("apptainer", str(engines.BASE)), ("podman", engines.BASE_TAG)]
)
def test_a_gpu_task_can_open_the_rdma_devices(engine, base, describe_gpu, tmp_path, monkeypatch):
    describe_gpu({"deviceNodes": [NODE]})
    (script := tmp_path / "open.py").write_text(OPEN_RDMA)
    with TemporaryDirectory(dir="/dev", prefix="trainmark-test-") as folder:
        os.mknod(f"{folder}/uverbs0", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        monkeypatch.setattr(container, "RDMA", Path(folder))
        task = Task(script, (f"{folder}/uverbs0",), kind="gpu", gpus=(GPU,))
        runtime = runtime_named(engine)
        try:
            command = runtime.command(task, Image(engine, base, "sha256:0"))
            limited = ["prlimit", "--memlock=61440", *command.argv]
            limit = subprocess.check_output(limited, env=command.environment)
        finally:
            runtime.clean_up(task)
    assert int(limit) == 61440
