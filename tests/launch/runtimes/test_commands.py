"""The commands that the runtimes make. tests/cluster runs them in real containers."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from trainmark.launch.runtimes import container, runtime_named
from trainmark.launch.runtimes.oci import is_rootless
from trainmark.launch.runtimes.task import Image, Task
from trainmark.paths import PACKAGE
from trainmark.spec.errors import UserError

ENGINES = ["apptainer", "singularity", "podman", "docker"]


@pytest.fixture
def argv(tmp_path, monkeypatch):
    """Engines that do nothing are enough to have their command written."""
    for engine in ENGINES:
        (tmp_path / engine).write_text("#!/bin/sh\n")
        (tmp_path / engine).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(container, "RDMA", tmp_path / "infiniband")

    def written(engine: str, **settings) -> list[str]:
        task, runtime = Task("trainmark.worker", **settings), runtime_named(engine)
        try:
            return runtime.command(task, Image(engine, "image", "sha256:0")).argv
        finally:
            runtime.clean_up(task)

    return written


def about_devices(argv: list[str]) -> list[str]:
    words = ("--nv", "--gpus", "--device", "--privileged", "CUDA_VISIBLE_DEVICES")
    return [part.removeprefix("--env=") for part in argv if any(word in part for word in words)]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_cpu_task_gets_no_gpu_even_where_some_were_granted(argv, engine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert about_devices(argv(engine)) == ["CUDA_VISIBLE_DEVICES="]


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ("apptainer", ["--nv", "CUDA_VISIBLE_DEVICES=2,GPU-a1"]),
        ("podman", ["--device=nvidia.com/gpu=2", "--device=nvidia.com/gpu=GPU-a1"]),
        ("docker", ['--gpus="device=2,GPU-a1"']),
    ],
)
def test_a_gpu_task_gets_just_the_granted_gpus(argv, engine, expected, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert about_devices(argv(engine, kind="gpu", gpus=("2", "GPU-a1"))) == expected
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,GPU-a1")
    assert about_devices(argv(engine, kind="gpu")) == expected


@pytest.mark.parametrize(
    ("engine", "expected"),
    [("apptainer", "--nv"), ("podman", "--device=nvidia.com/gpu=all"), ("docker", "--gpus=all")],
)
def test_a_gpu_task_gets_all_gpus_if_nothing_narrows_them(argv, engine, expected):
    assert about_devices(argv(engine, kind="gpu")) == [expected]


@pytest.mark.parametrize("engine", ["podman", "docker"])
def test_an_empty_grant_passes_no_gpu(argv, engine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert about_devices(argv(engine, kind="gpu")) == ["CUDA_VISIBLE_DEVICES="]


@pytest.mark.parametrize("engine", ENGINES)
def test_only_a_gpu_task_gets_the_rdma_devices_and_nccls_files(argv, engine, tmp_path, monkeypatch):
    rdma, topology = container.RDMA, tmp_path / "topology.xml"
    wanted = {f"--mount=type=bind,source={rdma},destination={rdma}"}
    if engine in ("podman", "docker"):
        wanted = {f"--device={rdma}"}
    if engine == "docker":
        wanted.add(f"--ulimit=memlock={resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]}")
    rdma.mkdir()
    assert not wanted & set(argv(engine, kind="gpu"))  # an engine refuses a folder of no devices
    (rdma / "uverbs0").touch()
    topology.touch()
    monkeypatch.setenv("NCCL_TOPO_FILE", str(topology))
    wanted.add(f"--mount=type=bind,source={topology},destination={topology},ro")
    assert wanted <= set(argv(engine, kind="gpu"))
    assert not wanted & set(argv(engine))


def test_only_a_tpu_task_is_privileged_and_gets_the_tpu_settings(argv, tmp_path, monkeypatch):
    (library := tmp_path / "libtpu.so").touch()
    monkeypatch.setenv("TPU_NAME", "local")
    monkeypatch.setenv("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", str(library))
    wanted = {
        "--privileged",
        "--env=TPU_NAME=local",
        f"--env=TF_PLUGGABLE_DEVICE_LIBRARY_PATH={library}",
        f"--mount=type=bind,source={library},destination={library},ro",
    }
    assert wanted <= set(argv("docker", kind="tpu"))
    assert not wanted & set(argv("docker", kind="gpu"))


@pytest.mark.parametrize("engine", ENGINES)
def test_the_package_is_mounted_without_what_is_around_it(argv, engine):
    mounts = [part for part in argv(engine) if part.startswith("--mount")]
    assert mounts == [
        f"--mount=type=bind,source={PACKAGE},destination=/opt/trainmark/code/trainmark,ro"
    ]


def test_docker_runs_as_the_caller_unless_it_is_rootless(argv, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: 1000)
    monkeypatch.setattr(os, "getgid", lambda: 100)
    assert "--user=1000:100" in argv("docker")
    (tmp_path / "docker").write_text("#!/bin/sh\necho ' Security Options:'; echo '  rootless'\n")
    assert "--user=0:0" in argv("docker")


def test_podman_under_dockers_name_says_whether_it_is_rootless():
    assert is_rootless("  security:\n    rootless: true\n")
    assert not is_rootless("  security:\n    rootless: false\n")


@pytest.mark.parametrize("engine", ENGINES)
def test_a_node_without_the_engine_says_so(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=f"{engine} is not installed"):
        runtime_named(engine).command(Task("trainmark.worker"), Image(engine, "image", "sha256:0"))


def test_the_host_passes_on_only_listed_variables(tmp_path, monkeypatch):
    script = tmp_path / "show.py"
    script.write_text("import json, os, trainmark; print(json.dumps(dict(os.environ)))")
    (tmp_path / "json.py").write_text("raise SystemExit('the script folder shadows a module')")
    for name in ("TF_XLA_FLAGS", "AWS_SECRET_ACCESS_KEY", "NCCL_DEBUG", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("SLURMD_NODENAME", "node7")
    task = Task(script, environment={"TF_CONFIG": "{}"})
    command = runtime_named("host").command(task, None)
    seen = json.loads(subprocess.check_output(command.argv, env=command.environment))
    runtime_named("host").clean_up(task)
    assert not {"TF_XLA_FLAGS", "AWS_SECRET_ACCESS_KEY", "NCCL_DEBUG"} & set(seen)
    assert (seen["OMP_NUM_THREADS"], seen["TF_CONFIG"]) == ("1", "{}")
    assert (seen["CUDA_VISIBLE_DEVICES"], seen["SLURMD_NODENAME"]) == ("", "node7")


@pytest.mark.parametrize("engine", ENGINES)
def test_the_hubs_switches_reach_a_container_and_its_token_does_not(argv, engine, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_TOKEN", "hidden")
    assert "HF_HUB_OFFLINE=1" in " ".join(argv(engine))
    assert "hidden" not in " ".join(argv(engine))


@pytest.mark.parametrize("engine", ENGINES)
def test_no_secret_is_on_an_engines_command_line(argv, engine):
    secrets = {"WITHHELD_0123abcd": "pw7", "STORE": "me:pw7@there", "MY_API_KEY": "k-19xkqz8e2"}
    line = " ".join(argv(engine, environment=secrets | {"PLAIN": "shown"}))
    assert ("pw7" in line, "k-19xkqz8e2" in line, "PLAIN=shown" in line) == (False, False, True)


def test_on_the_host_no_two_tasks_share_a_compilers_cache(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "/shared")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    host, tasks = runtime_named("host"), [Task("trainmark.worker") for _ in range(2)]
    first, second = (host.command(task, None).environment for task in tasks)
    assert ("TORCHINDUCTOR_CACHE_DIR" in first, first["HF_HUB_OFFLINE"]) == (False, "1")
    for name in ("TMPDIR", "TRITON_HOME", "CUDA_CACHE_PATH"):
        assert first[name] != second[name]
        assert list(Path(first[name]).iterdir()) == []
    Path(first["TMPDIR"], "kernel.so").touch()
    for task in tasks:
        host.clean_up(task)
    assert not Path(first["TMPDIR"]).exists()


def test_the_host_signals_a_task_and_forgives_one_that_has_ended(tmp_path):
    script, host = Path(tmp_path, "wait.py"), runtime_named("host")
    script.write_text("import time; time.sleep(60)")
    command = host.command(task := Task(script), None)
    process = subprocess.Popen(command.argv, env=command.environment, start_new_session=True)
    host.signal(task, process.pid, signal.SIGTERM)
    assert process.wait() == -signal.SIGTERM
    host.signal(task, process.pid, signal.SIGKILL)
    host.clean_up(task)


def test_the_runtimes_need_only_the_standard_library():
    code = (
        f"import sys; sys.path.insert(0, {str(PACKAGE.parent)!r}); import trainmark.launch.runtimes"
    )
    assert subprocess.run([sys.executable, "-I", "-S", "-c", code]).returncode == 0
