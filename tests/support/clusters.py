"""A real SLURM cluster of two nodes, which both are this machine."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from filelock import FileLock
from support.workflows import Workdir, eventually

from trainmark.paths import ASSETS

SCRIPTS = Path(__file__).parents[1] / "cluster" / "slurm"
ON_SLURM = (
    *("--profile", str(ASSETS / "profiles/slurm")),
    *("--slurm-init-seconds-before-status-checks", "1", "--seconds-between-status-checks", "1"),
)


@contextmanager
def running_cluster(*options: str) -> Iterator[None]:
    """SLURM's commands find it only through SLURM_CONF, as on many sites."""
    # Its ports are fixed, and munge refuses pytest's private folders.
    with FileLock(Path(tempfile.gettempdir()) / "trainmark-test-cluster.lock"):
        folder = Path(tempfile.mkdtemp(prefix="trainmark-slurm-"))
        folder.chmod(0o755)
        try:
            subprocess.run([SCRIPTS / "slurm-start.sh", folder, *options], check=True)
            with patch.dict(os.environ, SLURM_CONF=str(folder / "slurm.conf")):
                yield
        finally:
            subprocess.run([SCRIPTS / "slurm-stop.sh", folder], check=False)
            shutil.rmtree(folder)


def slurm(*command: str) -> str:
    return subprocess.check_output(command, text=True, timeout=300).strip()


def queued(*options: str) -> list[str]:
    return slurm("squeue", "--noheader", "--sort=i", "--format=%i", *options).split()


def empty_queue() -> None:
    if left := queued():
        slurm("scancel", *left)
        eventually(lambda: not queued())


def jobs_of(here: Workdir) -> list[str]:
    """Every job that was ever submitted from this folder, as scontrol describes it."""
    jobs = slurm("scontrol", "--oneliner", "--details", "show", "job").splitlines()
    return [job for job in jobs if f"WorkDir={here.root} " in job]
