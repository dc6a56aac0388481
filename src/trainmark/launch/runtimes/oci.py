"""Podman and Docker, which take nearly the same options."""

import os
import re
import resource
import shutil
import signal
from dataclasses import dataclass

from trainmark.launch.runtimes.container import (
    engine_program,
    rdma_devices,
    start_of,
)
from trainmark.launch.runtimes.task import Command, Image, Task, inherited
from trainmark.machine.limits import host_memory_bytes, usable_cpus
from trainmark.machine.programs import ask, signal_group

_ENGINE_SETTINGS = (
    *("PATH", "HOME", "USER", "TMPDIR", "XDG_*", "DBUS_SESSION_BUS_ADDRESS", "SSH_AUTH_SOCK"),
    *("DOCKER_*", "CONTAINER_*", "CONTAINERS_*", "STORAGE_DRIVER", "STORAGE_OPTS"),
)
# The host's process ids let the worker tell itself among a GPU's processes. They also keep it
# from being process 1, which ignores SIGTERM until it has a handler.
SHARED_WITH_HOST = ("--network=host", "--uts=host", "--pid=host", "--security-opt=label=disable")


@dataclass(frozen=True)
class Oci:
    name: str

    def command(self, task: Task, image: Image | None) -> Command:
        assert image is not None
        start = start_of(task)
        environment = dict(start.environment)
        if task.visible_gpus:
            # The engine passes only these GPUs, and numbers them from 0 again.
            environment.pop("CUDA_VISIBLE_DEVICES", None)
        inside = [*_pinning(), *start.argv]
        argv = [
            *(engine_program(self.name), "run", "--rm", "--pull=never", f"--name={task.name}"),
            *SHARED_WITH_HOST,
            *("--stop-timeout=0", "--workdir=/", f"--user={self._user()}"),
            # For NCCL, and for the batches of a loader's workers. Only what is used takes memory.
            f"--shm-size={max(host_memory_bytes() // 2, 2**30)}",
            *self._hardware_options(task),
            *(mount.option for mount in start.mounts),
            *(f"--env={name}={value}" for name, value in environment.items()),
            *(f"--entrypoint={inside[0]}", image.reference, *inside[1:]),
        ]
        return Command(argv, self.environment())

    def environment(self) -> dict[str, str]:
        return inherited(_ENGINE_SETTINGS)

    def signal(self, task: Task, pid: int, number: int) -> None:
        # The container is no child of the client, and outlives it. While it is still being
        # made, there is only the client to stop.
        delivered = self._ask("kill", f"--signal={int(number)}", task.name) is not None
        if not delivered or number == signal.SIGKILL:
            signal_group(pid, number)

    def clean_up(self, task: Task) -> None:
        self._ask("rm", "--force", task.name)
        shutil.rmtree(task.scratch, ignore_errors=True)

    def _user(self) -> str:
        """Who to be inside, so that files belong to the caller: a rootless engine's root does."""
        if self.name == "podman" or is_rootless(self._ask("info") or ""):
            return "0:0"
        return f"{os.getuid()}:{os.getgid()}"

    def _hardware_options(self, task: Task) -> list[str]:
        if task.kind == "tpu":
            return ["--privileged"]
        gpus = task.visible_gpus
        if gpus == "":
            # An image built on NVIDIA's own asks for all GPUs through this variable.
            return ["--env=NVIDIA_VISIBLE_DEVICES=void"]
        rdma = [f"--device={path}" for path in rdma_devices(task)]
        # RDMA pins its buffers. Podman's containers inherit our limit, and Docker's the daemon's.
        if rdma and self.name == "docker":
            rdma.append(f"--ulimit=memlock={resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]}")
        return [*self.gpu_options(gpus), *rdma]

    def gpu_options(self, gpus: str | None) -> list[str]:
        """`gpus` reads like CUDA_VISIBLE_DEVICES, and None is all of them."""
        if self.name == "podman":
            return [f"--device=nvidia.com/gpu={gpu}" for gpu in (gpus or "all").split(",")]
        return [f'--gpus="device={gpus}"' if gpus else "--gpus=all"]

    def _ask(self, *arguments: str) -> str | None:
        """The engine's output, or None if it failed."""
        reply = ask([self.name, *arguments], environment=self.environment())
        return reply.output if reply.ok else None


def is_rootless(info: str) -> bool:
    """From `docker info`, which may be Podman's answer under Docker's name."""
    return bool(re.search(r"^\s*rootless(: true)?$", info, re.MULTILINE))


def _pinning() -> list[str]:
    """A container does not inherit the affinity mask, and --cpuset-cpus needs root."""
    cpus = usable_cpus()
    return [] if len(cpus) == os.cpu_count() else ["taskset", "-c", ",".join(map(str, cpus))]
