"""Apptainer, and Singularity, which takes the same options."""

import os
import shutil
import signal
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainmark.launch.runtimes.container import (
    VENV,
    Mount,
    engine_program,
    rdma_devices,
    start_of,
)
from trainmark.launch.runtimes.task import Command, Image, Task, inherited
from trainmark.machine.programs import signal_group

# Not APPTAINER_BIND, APPTAINERENV_* and their kin, which would let the host in again.
_ENGINE_SETTINGS = (
    *("PATH", "HOME", "USER", "TMPDIR", "XDG_RUNTIME_DIR", "LD_LIBRARY_PATH"),
    *(
        f"{engine}_{setting}"
        for engine in ("APPTAINER", "SINGULARITY")
        for setting in ("CACHEDIR", "CONFIGDIR", "TMPDIR", "DROP_CAPS", "USERNS", "UNSQUASH")
    ),
)
# Not --containall: in a PID namespace the worker could not tell itself among a GPU's processes.
ISOLATION = ("--contain", "--cleanenv", "--no-home", "--pwd=/")
_WITH_RDMA = "bin/with-rdma"  # from install.sh, where it could not add InfiniBand to the base


@dataclass(frozen=True)
class Apptainer:
    name: str

    def command(self, task: Task, image: Image | None) -> Command:
        assert image is not None
        program = engine_program(self.name)
        start = start_of(task, str(VENV / "bin/python3") if image.packages else "python3")
        mounts, inside = [*start.mounts], [*start.argv]
        if image.packages:
            mounts.append(Mount(Path(image.packages), VENV))
            if rdma_devices(task) and Path(image.packages, _WITH_RDMA).exists():
                inside.insert(0, str(VENV / _WITH_RDMA))
        # Without a work folder, /tmp is a few megabytes of memory: too little for a compiler.
        task.scratch.mkdir(mode=0o700, exist_ok=True)
        argv = [
            *(program, "exec", *ISOLATION, f"--workdir={task.scratch}"),
            *_hardware_options(task),
            *(mount.option for mount in mounts),
            image.reference,
            # Apptainer's --env splits values at commas and lets a shell evaluate them.
            *("env", *(f"{name}={value}" for name, value in start.environment.items())),
            *inside,
        ]
        return Command(argv, self.environment())

    def environment(self) -> dict[str, str]:
        return inherited(_ENGINE_SETTINGS)

    def signal(self, task: Task, pid: int, number: int) -> None:
        if number == signal.SIGKILL:
            signal_group(pid, number)
            return
        # The engine passes it on. Its helpers must live: they serve the image's files.
        with suppress(ProcessLookupError):
            os.kill(pid, number)

    def clean_up(self, task: Task) -> None:
        shutil.rmtree(task.scratch, ignore_errors=True)


def _hardware_options(task: Task) -> list[str]:
    devices = rdma_devices(task)
    if task.kind == "tpu":
        devices = [*sorted(Path("/dev").glob("accel*")), *Path("/dev").glob("vfio")]
    mounts = [Mount(device, device, writable=True).option for device in devices]
    return ["--nv", *mounts] if task.kind == "gpu" else mounts
