"""Old cards and TPU libraries: what is refused before a run, and what a worker is given."""

import sys
from types import SimpleNamespace

import pytest
from support.workflows import Workdir

from trainmark.launch import node
from trainmark.launch.images.choice import Choice
from trainmark.launch.process import Ending
from trainmark.launch.runtimes.task import Image
from trainmark.machine import software
from trainmark.machine.gpus import Driver, Gpu
from trainmark.machine.hardware import Hardware
from trainmark.spec.errors import UserError
from trainmark.study.load import load_config
from trainmark.workflow import planning
from trainmark.workflow.queue import Queue

P100, V100 = Gpu("GPU-1", "Tesla P100", (6, 0)), Gpu("GPU-1", "Tesla V100", (7, 0))
K80, T4 = Gpu("GPU-1", "Tesla K80", (3, 7)), Gpu("GPU-1", "Tesla T4", (7, 5))
NEW_CUDNN, OLD_CUDNN = {"nvidia_cudnn_cu12": "9.29.0.40"}, {"nvidia_cudnn_cu12": "9.10.2.21"}
CUDA_13_TORCH = {"torch": "2.16.0\nRequires-Dist: nvidia-cudnn-cu13==9.28.1.4"}
CUDA_12_TORCH = {"torch": "2.11.0\nRequires-Dist: nvidia-cudnn-cu12==9.10.2.21", **OLD_CUDNN}


def forget_the_host():
    for remembering in (software.host_build, software.is_installed):
        remembering.cache_clear()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up a host with one card and some packages, and a study of one cell for it."""

    def set_up(runtime, framework, card=T4, packages=None, **profile):
        for name, version in {framework: "1", **(packages or {})}.items():
            (info := tmp_path / f"site/{name}-1.dist-info").mkdir(parents=True)
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
            (tmp_path / "site" / name).mkdir()
            (tmp_path / "site" / name / "__init__.py").touch()
        monkeypatch.syspath_prepend(tmp_path / "site")
        driver = Driver((card,), "580.1")
        monkeypatch.setattr(planning, "probe", lambda: Hardware(2, driver, tpu_chips=4))
        monkeypatch.setattr(node, "find_gpus", lambda: driver)
        monkeypatch.setattr(planning, "choose_runtime", lambda *_, **__: Choice(runtime, ""))
        grid = {"network": "mlp", "device": "it", "batch": 96, "framework": framework}
        Workdir(tmp_path).configure({"grid": grid}, devices={"it": {"kind": "gpu", **profile}})

    monkeypatch.chdir(tmp_path)
    for name in ("LD_LIBRARY_PATH", "SLURM_JOB_ID", "TPU_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    forget_the_host()
    yield set_up
    forget_the_host()


def planned_cell():
    return planning.make_plan(load_config()).studies[0].cells[0]


def on_a_node(monkeypatch, tmp_path, runtime):
    """The outcome of a submitted run whose worker fails, and its task if one was started."""
    (planned,) = planning.make_plan(load_config(), cluster=True).studies
    queue, started = Queue(tmp_path / "queue", load_config(), runtime, None), []
    queue.add_wave(planned, 1)
    monkeypatch.setattr(Image, "read", lambda _: Image(runtime, "image", "sha256:0"))
    supervisor = SimpleNamespace(start=lambda _, task, *__: started.append(task))
    try:
        return node.start_worker(*queue.jobs, 1, supervisor, None).outcome(Ending(1)), started[0]
    except UserError as error:
        return node.Outcome(reason=str(error)), None


@pytest.mark.parametrize(
    ("runtime", "framework", "card", "packages", "image", "remedy"),
    [
        ("apptainer", "tensorflow", P100, NEW_CUDNN, None, None),
        ("apptainer", "jax", V100, {}, None, None),
        ("apptainer", "tensorflow", K80, {}, None, "Use a newer card"),
        ("apptainer", "torch", V100, {}, None, "an image with a PyTorch built for CUDA 12.6"),
        ("apptainer", "torch", T4, {}, None, None),
        ("apptainer", "torch", V100, CUDA_13_TORCH, "mine:1", None),
        ("host", "tensorflow", V100, NEW_CUDNN, None, "pip install 'nvidia-cudnn-cu12<9.11'"),
        ("host", "tensorflow", T4, NEW_CUDNN, None, None),
        ("host", "tensorflow", P100, OLD_CUDNN, None, None),
        ("host", "jax", V100, {"jax_cuda13_plugin": "0.11.2"}, None, "Install jax[cuda12]"),
        ("host", "torch", V100, CUDA_13_TORCH, None, "Install a PyTorch built for CUDA 12.6"),
        ("host", "torch", V100, CUDA_12_TORCH, None, None),
    ],
)
def test_a_card_that_the_software_has_no_code_for_is_refused_before_any_worker_starts(
    machine, monkeypatch, tmp_path, runtime, framework, card, packages, image, remedy
):
    machine(runtime, framework, card, packages, image=image)
    cell, (outcome, task) = planned_cell(), on_a_node(monkeypatch, tmp_path, runtime)
    if remedy is None:
        assert (cell.action, task.gpus) == ("run", (card.uuid,))
        return
    assert (cell.action, outcome.status, task) == ("skip", "failed", None)
    assert cell.reason == outcome.reason
    assert f"{card.name} is too old" in cell.reason
    assert remedy in cell.reason


def test_a_sites_own_cudnn_is_not_refused_for_the_package_that_it_replaces(
    machine, monkeypatch, tmp_path
):
    machine("host", "tensorflow", V100, NEW_CUDNN)
    (tmp_path / "libcudnn.so.9").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", f"/nowhere:{tmp_path}")
    assert planned_cell().action == "run"


def test_a_ready_image_that_fails_on_an_old_card_gets_a_likely_cause(
    machine, monkeypatch, tmp_path
):
    machine("apptainer", "tensorflow", V100, image="mine:1")
    assert "cuDNN 9.11 and later" in on_a_node(monkeypatch, tmp_path, "apptainer")[0].diagnosis


@pytest.mark.parametrize(
    ("runtime", "profile", "own", "library"),
    [
        ("podman", {}, None, "/opt/trainmark/venv/lib/python3.11/site-packages/libtpu/libtpu.so"),
        ("podman", {}, "/lib/libtpu.so", "/lib/libtpu.so"),
        ("host", {}, None, "site/libtpu/libtpu.so"),
        ("podman", {"image": "mine:1"}, None, None),
        ("podman", {"address": "tpu.invalid:8470"}, None, None),
    ],
)
def test_tensorflow_is_told_to_load_the_plugin_of_a_local_tpu(
    machine, monkeypatch, tmp_path, runtime, profile, own, library
):
    machine(runtime, "tensorflow", packages={"libtpu": "0.0.14"}, kind="tpu", **profile)
    if own:
        monkeypatch.setenv("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", own)
    environment = on_a_node(monkeypatch, tmp_path, runtime)[1].environment
    assert environment.get("TF_PLUGGABLE_DEVICE_LIBRARY_PATH") == (
        library and str(tmp_path / library)
    )
    assert environment.get("NEXT_PLUGGABLE_DEVICE_USE_C_API") == (library and "true")


def test_jax_without_libtpu_is_told_how_to_get_it(machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    assert software.missing_tpu_library("jax").endswith("pip install 'jax[tpu]'")
    monkeypatch.setenv("TPU_LIBRARY_PATH", "/lib/libtpu.so")
    assert software.missing_tpu_library("jax") is None
