"""Naming images, choosing a runtime and reading an engine's errors, without a real engine."""

import re
import shutil
import sys
import tomllib

import psutil
import pytest

from trainmark.launch.images import plan as images
from trainmark.launch.images.build import build_image, forget_if_gone
from trainmark.launch.images.choice import choose_runtime
from trainmark.launch.images.plan import plan_image
from trainmark.launch.images.steps import ask, build_context, cause
from trainmark.launch.runtimes.task import Image
from trainmark.machine.environments import LOCKS
from trainmark.paths import ASSETS
from trainmark.spec.errors import UserError
from trainmark.study.config import Config, Device

CPU = Device(kind="cpu")
NEEDS = [(CPU, "tensorflow")]
NO_DAEMON = "Cannot connect to the Docker daemon. Is the docker daemon running?"


@pytest.fixture(autouse=True)
def install(tmp_path, monkeypatch):
    """A machine whose only programs are those that the test installs."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    def installed(name: str, script: str) -> None:
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return installed


def name_of(device: Device = CPU, runtime: str = "podman", **settings) -> str:
    return plan_image(runtime, device, "tensorflow", Config(**settings)).name


@pytest.mark.parametrize(
    ("kind", "framework", "package"),
    [
        ("cpu", "tensorflow", "tensorflow-cpu"),
        ("gpu", "tensorflow", "nvidia-cudnn-cu12"),
        ("tpu", "tensorflow", "tensorflow-tpu"),
        ("cpu", "jax", "jaxlib"),
        ("gpu", "jax", "jax-cuda12-plugin"),
        ("tpu", "jax", "requests"),
        ("cpu", "torch", "torch"),
        ("gpu", "torch", "torch"),
    ],
)
def test_each_image_has_a_hashed_lock_of_its_framework_and_the_workers_needs(
    kind, framework, package
):
    plan = plan_image("podman", Device(kind=kind), framework, Config())
    text = (LOCKS / f"{plan.flavour}.txt").read_text()
    pins = [pin for pin in text.replace("\\\n", "").splitlines() if not pin.startswith("#")]
    assert all(re.match(r"[\w.-]+==\S+ .*--hash=sha256:", pin) for pin in pins)
    assert "://" not in text
    names = {pin.partition("==")[0] for pin in pins}
    assert {package, "keras", "numpy", "psutil"} <= names
    assert not {"snakemake", "pandas", "pydantic"} & names


@pytest.mark.parametrize("flavour", ["cuda", "jax-cuda"])
def test_the_locked_cudnn_is_the_last_that_has_code_for_the_v100_and_the_p100(flavour):
    assert "\nnvidia-cudnn-cu12==9.10." in (LOCKS / f"{flavour}.txt").read_text()


def test_the_jax_tpu_image_installs_libtpu_beside_the_users_packages(tmp_path):
    (tmp_path / "mine.txt").write_text("einops==0.8.1\n")
    config = Config(images={"requirements": "mine.txt"})
    with build_context(plan_image("podman", Device(kind="tpu"), "jax", config)) as context:
        assert (context / "extra.txt").read_text().split() == ["jax[tpu]", "einops==0.8.1"]


def test_the_tpu_source_repeats_the_workers_needs():
    groups = tomllib.loads((ASSETS / "pyproject.toml").read_text())["dependency-groups"]
    assert set(groups["worker"]) <= set((LOCKS / "tpu.in").read_text().splitlines())


def test_the_name_changes_with_all_that_goes_into_the_image(tmp_path, monkeypatch):
    for folder in ("LOCKS", "RECIPES"):
        copy = shutil.copytree(getattr(images, folder), tmp_path / folder)
        monkeypatch.setattr(images, folder, copy)
    extra = {"requirements": "extra.txt"}
    names = [name_of(), name_of(runtime="docker"), name_of(images={"base": "mirror/python:3.12"})]
    for changed in ("extra.txt", "extra.txt", "LOCKS/cpu.txt", "RECIPES/install.sh"):
        with (tmp_path / changed).open("a") as file:
            file.write("einops\n")
        names.append(name_of(images=extra))
    assert len(set(names)) == len(names)


def test_the_name_stays_when_the_image_would_be_the_same():
    other_profile = Device(kind="cpu", replicas=2, threads=1)
    assert name_of(other_profile, cache="elsewhere") == name_of()
    assert name_of(images={"base": f"docker://{images.DEFAULT_BASE}"}) == name_of()


def test_requirements_as_windows_saves_them_name_the_same_image(tmp_path):
    names = set()
    for encoding, ending in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]:
        (tmp_path / "extra.txt").write_bytes(f"einops{ending}".encode(encoding))
        names.add(name_of(images={"requirements": "extra.txt"}))
    assert len(names) == 1


def test_a_ready_sif_is_used_in_place_and_noticed_when_replaced(tmp_path, install):
    install("apptainer", "exit 1")
    sif, device = tmp_path / "my image.sif", Device(kind="gpu", image="my image.sif")
    sif.write_bytes(b"abc")
    plan = plan_image("apptainer", device, "tensorflow", Config())
    image = build_image(plan, tmp_path / "log")
    assert image == Image.read(plan.description)
    assert image.reference == str(sif)
    assert image.digest.startswith("sha256:ba7816bf8f01cfea")
    sif.write_bytes(b"abcd")
    assert name_of(device, "apptainer") != plan.name


def test_a_damaged_description_is_forgotten():
    plan = plan_image("apptainer", CPU, "tensorflow", Config())
    plan.folder.mkdir(parents=True)
    plan.description.write_text("{")
    forget_if_gone(plan)
    assert not plan.description.exists()


def test_missing_files_are_named():
    with pytest.raises(UserError, match=r"gone\.sif does not exist"):
        name_of(Device(kind="cpu", image="gone.sif"))
    with pytest.raises(UserError, match=r"images\.requirements: there is no file .*gone\.txt"):
        name_of(images={"requirements": "gone.txt"})


def test_a_build_is_given_the_hosts_index_and_certificates_in_private(tmp_path, monkeypatch):
    (tmp_path / "site.pem").write_text("certificate")
    monkeypatch.setenv("PIP_CERT", str(tmp_path / "site.pem"))
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:pa$s@mirror.invalid/simple")
    monkeypatch.setenv("PIP_FIND_LINKS", "/only/on/the/host")
    with build_context(plan_image("podman", CPU, "tensorflow", Config())) as context:
        settings = (context / "pip.env").read_text()
        assert (context / "ca.pem").read_text() == "certificate"
        assert context.stat().st_mode & 0o077 == 0
    assert "export PIP_INDEX_URL='https://me:pa$s@mirror.invalid/simple'\n" in settings
    assert "PIP_FIND_LINKS" not in settings
    assert not context.exists()


def test_auto_takes_the_host_if_no_engine_is_installed():
    choice = choose_runtime(Config(), NEEDS)
    assert (choice.runtime, choice.why) == ("host", "host, since no container engine is installed.")


def test_a_docker_client_without_a_daemon_is_passed_over_or_refused(install):
    install("docker", f"echo '{NO_DAEMON}' >&2; exit 1")
    choice = choose_runtime(Config(), NEEDS)
    assert choice.runtime == "host"
    assert f"docker: {NO_DAEMON}" in choice.why
    with pytest.raises(UserError, match="runtime: docker does not work here: Cannot connect"):
        choose_runtime(Config(runtime="docker"), NEEDS)


def test_auto_passes_over_a_docker_that_cannot_pass_gpus(install):
    refusal = "could not select device driver"
    install("nvidia-container-runtime-hook", "")
    install("docker", f"case $* in run*--gpus*) echo {refusal} >&2; exit 125;; esac; echo 1")
    assert choose_runtime(Config(), NEEDS).runtime == "docker"
    gpu = [(Device(kind="gpu"), "tensorflow")]
    why = choose_runtime(Config(), gpu).why
    assert f"cannot pass a GPU ({refusal}); it needs the NVIDIA Container Toolkit" in why
    install("docker", "echo sha256:1")
    assert choose_runtime(Config(), gpu).runtime == "docker"


@pytest.mark.parametrize(("release", "runtime"), [("20.10.24", "docker"), ("23.0.1", "host")])
def test_an_older_docker_builds_without_buildx(install, release, runtime):
    version = f"--version) echo Docker version {release}, build 1;;"
    install("docker", f"case $1 in ps|manifest) ;; {version} *) exit 1;; esac")
    assert choose_runtime(Config(), NEEDS).runtime == runtime


def test_auto_passes_over_a_docker_that_cannot_build_or_read_the_image(install, tmp_path):
    install("docker", '[ "$1" = ps ]')
    assert "buildx" in choose_runtime(Config(), NEEDS).why
    (tmp_path / "ready.sif").touch()
    ready = [(Device(kind="cpu", image="ready.sif"), "tensorflow")]
    assert "only Apptainer can use" in choose_runtime(Config(), ready).why


def test_a_cluster_does_not_use_an_engine_whose_images_stay_on_one_node(install):
    install("docker", "echo sha256:1")
    assert choose_runtime(Config(), NEEDS, cluster=True).runtime == "host"
    with pytest.raises(UserError, match="compute nodes cannot read"):
        choose_runtime(Config(runtime="docker"), NEEDS, cluster=True)


@pytest.mark.parametrize("engine", ["apptainer", "singularity", "podman", "docker"])
def test_an_engine_asked_for_by_name_never_falls_back(engine):
    with pytest.raises(UserError, match=f"runtime: {engine} is not installed.*runtime: host"):
        choose_runtime(Config(runtime=engine), NEEDS)


def test_an_engine_that_hangs_is_given_up_and_ended():
    answer = ask([sys.executable, "-c", "import time; time.sleep(60) # hangs"], seconds=0.2)
    assert answer.problem == "no answer within 0.2 s"
    assert not any("# hangs" in " ".join(child.cmdline()) for child in psutil.Process().children())


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("ERROR: No pip-x.\nERROR: Later\nError: building at STEP: exit status 1", "No pip-x"),
        ("#9 1.52 ERROR: No pip-x\nERROR: failed to solve: exit code: 1", "No pip-x"),
        ("INFO:    Starting\nERROR:   a detail\nFATAL:   no space left\n", "no space left"),
        ("Killed\n", "Killed"),
        ("", "it gave no reason"),
    ],
)
def test_the_cause_is_picked_from_an_engines_output(output, expected):
    assert cause(output) == expected
