"""Real container engines for the `cluster` tests, with no image registry.

All that is slow to make is kept in KEPT between runs. Podman gets a store of its own there, so
the tests change nothing that `runtime: auto` would find outside them.
"""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from trainmark.launch.images.plan import RECIPES
from trainmark.machine.environments import LOCKS
from trainmark.spec.files import file_digest

KEPT = Path(os.environ.get("TRAINMARK_TEST_CACHE", "/var/cache/trainmark-tests"))
APPTAINER = Path("/opt/trainmark-apptainer/bin")  # from .ci/install-cluster
BASE = KEPT / "base"
BASE_TAG = "localhost/trainmark-test-base:bookworm"
BUILT = KEPT / "built"

# A sandboxed root may not raise its limits, and has neither systemd nor a journal.
_CONTAINERS_CONF = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
log_driver = "k8s-file"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
"""
_REGISTRIES_CONF = """
[[registry]]
location = "127.0.0.1"
insecure = true
"""
_STORAGE_CONF = f"""
[storage]
driver = "overlay"
graphroot = "{BUILT}/podman"
runroot = "/run/{KEPT.name}/podman"
"""


def settings(engine: str) -> dict[str, Any]:
    """The config keys that make a study use `engine` and the images that the tests share."""
    base = BASE_TAG if engine == "podman" else str(BASE)
    return {"runtime": engine, "cache": str(BUILT / "cache"), "images": {"base": base}}


def engine_environment() -> dict[str, str]:
    (KEPT / "containers.conf").write_text(_CONTAINERS_CONF)
    (KEPT / "storage.conf").write_text(_STORAGE_CONF)
    (KEPT / "registries.conf").write_text(_REGISTRIES_CONF)
    return {
        "PATH": f"{os.environ['PATH']}:{APPTAINER}",
        "APPTAINER_DROP_CAPS": "CAP_SYS_RESOURCE",
        "APPTAINER_MKSQUASHFS_ARGS": "-comp lz4",
        "CONTAINERS_CONF": str(KEPT / "containers.conf"),
        "CONTAINERS_REGISTRIES_CONF": str(KEPT / "registries.conf"),
        "CONTAINERS_STORAGE_CONF": str(KEPT / "storage.conf"),
        # No test may reach a Docker daemon that happens to be there.
        "DOCKER_HOST": f"unix://{KEPT}/no-daemon.sock",
    }


def drop_outdated_images() -> None:
    """Each change to a recipe or the lock would otherwise leave gigabytes behind."""
    inputs = [LOCKS / "cpu.txt", *sorted(RECIPES.iterdir())]
    current, stamp = " ".join(map(file_digest, inputs)), BUILT / "inputs"
    if stamp.exists() and stamp.read_text() != current:
        subprocess.run(["podman", "rmi", "--all", "--force"], check=True, capture_output=True)
        for folder in ("cache", "unprivileged"):
            shutil.rmtree(BUILT / folder, ignore_errors=True)
    BUILT.mkdir(exist_ok=True)
    stamp.write_text(current)


def make_base() -> None:
    """Debian with Python: a sandbox folder for Apptainer, and a tag in Podman's store."""
    if not BASE.exists():
        partial = KEPT / "base.partial"
        shutil.rmtree(partial, ignore_errors=True)
        include = "--include=python3,python3-venv,ca-certificates"
        debootstrap = shutil.which("debootstrap") or "/usr/sbin/debootstrap"
        subprocess.run([debootstrap, "--variant=minbase", include, "bookworm", partial], check=True)
        for folder in ("dev", "var/cache/apt/archives", "var/lib/apt/lists"):
            shutil.rmtree(partial / folder)
            (partial / folder).mkdir()
        # Adds the files that make a plain folder an Apptainer sandbox.
        subprocess.run(["apptainer", "build", "--sandbox", BASE, partial], check=True)
        shutil.rmtree(partial)
    if subprocess.run(["podman", "image", "exists", BASE_TAG]).returncode:
        archive = subprocess.run(["tar", "-cC", BASE, "."], check=True, stdout=subprocess.PIPE)
        path = "--change=ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        subprocess.run(["podman", "import", path, "-", BASE_TAG], input=archive.stdout, check=True)


def containers() -> list[str]:
    """Every container in the tests' Podman store, running or not."""
    listing = ["podman", "ps", "--all", "--external", "--format={{.Names}}"]
    return subprocess.run(listing, check=True, capture_output=True, text=True).stdout.split()
