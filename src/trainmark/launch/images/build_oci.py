"""Podman's and Docker's images, which live in the engine's own store."""

import re
import sys
import uuid
from pathlib import Path

from trainmark.launch.images.plan import ImagePlan
from trainmark.launch.images.steps import (
    StepFailed,
    ask,
    build_context,
    shell_archive,
    step,
    trial_root,
)
from trainmark.launch.runtimes.container import Mount
from trainmark.launch.runtimes.oci import SHARED_WITH_HOST, Oci
from trainmark.launch.runtimes.task import Image
from trainmark.machine.gpus import find_gpus

# Under WSL the GPUs are behind /dev/dxg.
_OPEN_A_GPU = "[ -c /dev/dxg ] || true </dev/nvidiactl"


def start_problem(engine: str) -> str | None:
    if engine == "docker" or sys.platform != "linux":
        return ask([engine, "ps", "--quiet"], seconds=10).problem
    with trial_root() as (root, borrowed):
        mounts = [Mount(folder, folder).option for folder in borrowed]
        options = ["--rm", *SHARED_WITH_HOST, *mounts, "--rootfs", str(root)]
        return ask([engine, "run", *options, "/bin/sh", "-c", ":"]).problem


def plan_problem(plan: ImagePlan) -> str | None:
    if plan.source_is_path or "://" in plan.source:
        return f"only Apptainer can use {plan.source}"
    lacking = plan.runtime == "docker" and not _id("docker", _name(plan))
    if lacking and not (_has_buildx() or _has_buildkit_built_in()):
        return "it needs the buildx plugin"
    return None


def _has_buildx() -> bool:
    return ask(["docker", "buildx", "version"]).ok


def _has_buildkit_built_in() -> bool:
    """Until release 23, as in Debian 12, which has no buildx."""
    release = re.search(r"^Docker version (\d+)", ask(["docker", "--version"]).text)
    return release is not None and 19 <= int(release[1]) < 23


def gpu_problem(engine: str) -> str | None:
    """Only a trial shows it: a CDI file may be stale, or one that this engine cannot read."""
    gpus = Oci(engine).gpu_options(",".join(gpu.uuid for gpu in find_gpus().gpus) or None)
    name = f"localhost/trainmark-trial:{uuid.uuid4().hex[:12]}"
    trial = [engine, "run", "--rm", "--pull=never", *SHARED_WITH_HOST, *gpus, name]
    try:
        with shell_archive() as archive:
            problem = ask([engine, "import", str(archive), name]).problem
        problem = problem or ask([*trial, "/bin/sh", "-c", _OPEN_A_GPU]).problem
    finally:
        ask([engine, "rmi", "--force", name])
    cdi = ", and a fresh `nvidia-ctk cdi generate`" if engine == "podman" else ""
    remedy = f"it needs the NVIDIA Container Toolkit{cdi}"
    return problem and f"it cannot pass a GPU ({problem}); {remedy}"


def exists(image: Image) -> bool:
    return _id(image.runtime, image.reference) is not None


def is_at_hand(plan: ImagePlan) -> bool:
    return any(_id(plan.runtime, name) for name in (_name(plan), plan.source))


def fetch_problem(plan: ImagePlan, seconds: float) -> str | None:
    if plan.runtime == "docker":
        # Its `manifest inspect` fetches every platform's manifest, which takes many seconds.
        quick = ["buildx", "imagetools", "inspect", "--raw"]
        inspect = quick if _has_buildx() else ["manifest", "inspect"]
        return ask(["docker", *inspect, plan.source], seconds=seconds).problem
    answer = ask(["podman", "manifest", "inspect", plan.source], seconds=seconds)
    # Podman fetches the manifest of a one-platform image, and then declines to show it.
    return None if "manifest list" in answer.text else answer.problem


def build(plan: ImagePlan, log: Path) -> Image:
    engine, name = plan.runtime, _name(plan)
    if not _id(engine, name):
        if not _id(engine, plan.source):
            step([engine, "pull", plan.source], log)
        if plan.flavour:
            _build_from_recipe(plan, log)
    if not (image_id := _id(engine, name)):
        raise StepFailed(f"{engine} does not list {name} after making it")
    return Image(engine, image_id, f"sha256:{image_id}")


def _build_from_recipe(plan: ImagePlan, log: Path) -> None:
    with build_context(plan) as context:
        argv = [
            *(plan.runtime, "build", "--network=host", "--force-rm", "--file=Containerfile"),
            *(f"--build-arg=BASE={plan.source}", f"--tag={_name(plan)}"),
            *(f"--secret=id={name},src={name}" for name in ("pip.env", "ca.pem")),
            ".",
        ]
        step(argv, log, cwd=context, settings={"DOCKER_BUILDKIT": "1"})


def _name(plan: ImagePlan) -> str:
    return f"localhost/trainmark:{plan.name}" if plan.flavour else plan.source


def _id(engine: str, name: str) -> str | None:
    answer = ask([engine, "image", "inspect", "--format={{.Id}}", name])
    return answer.text.removeprefix("sha256:") if answer.ok else None
