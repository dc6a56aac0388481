"""What this host, an allocation or a partition's nodes have for a profile."""

import os
import platform
import re
import sys
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from trainmark.machine import limits, slurm
from trainmark.machine.gpus import Driver, find_gpus, idlest, is_model
from trainmark.spec.errors import counted
from trainmark.spec.run import Shape

_MOST_GPUS = 64
_GOOGLE = "0x1ae0"
# Google's vendor id is also on its virtual network and disk devices.
_TPU_CHIPS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
# Also by the marks that sinfo appends: not responding, and in a reservation for maintenance.
_OUT_OF_SERVICE = re.compile(r"down|drain|fail|future|maint|reboot|inval|unknown|[*$]")


@dataclass(frozen=True)
class Hardware:
    cpus: int
    driver: Driver
    tpu_chips: int = 0
    nodes: int = 1

    def __str__(self) -> str:
        cards = Counter(gpu.name for gpu in self.driver.gpus)
        parts = [
            counted(self.cpus, "CPU core"),
            *([f"{count} x {name}" for name, count in cards.items()] or ["no GPU"]),
            counted(self.tpu_chips, "TPU chip") if self.tpu_chips else "no TPU",
        ]
        return ", ".join(parts) + (f", on each of {self.nodes} nodes" if self.nodes > 1 else "")


def probe() -> Hardware:
    nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
    if not slurm.outside_allocation():
        return Hardware(usable_cpus(), find_gpus(), tpu_chips(), nodes)
    step = ["--nodes=1", "--ntasks=1", f"--cpus-per-task={slurm.granted_cpus() or 1}"]
    answer = slurm.ask("srun", *step, "--overlap", sys.executable, "-P", "-m", __name__)
    return replace(msgspec.json.decode(answer.splitlines()[-1], type=Hardware), nodes=nodes)


def usable_cpus() -> int:
    """Not every cluster confines a job to the CPUs that it was granted."""
    count = len(limits.usable_cpus())
    return min(count, slurm.granted_cpus() or count)


def take_every_gpu() -> None:
    """For a job that has its node to itself, on a cluster that names no GPUs to its jobs."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        # The list ends at the first number that has no card.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(_MOST_GPUS)))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in find_gpus().gpus)


def tpu_chips(root: Path = Path("/")) -> int:
    """From local device files alone: a TPU resolver would ask a metadata server."""
    files = [path for path in root.glob("dev/accel*") if re.fullmatch(r"accel\d+", path.name)]
    on_bus = [
        device
        for device in root.glob("sys/bus/pci/devices/*")
        if _id(device / "vendor") == _GOOGLE and _id(device / "device") in _TPU_CHIPS
    ]
    return len(files) or len(on_bus)


def _id(path: Path) -> str | None:
    try:
        return path.read_text().strip()
    except OSError:
        return None


def lack(shape: Shape, address: str | None, here: Hardware) -> str | None:
    """Why a profile cannot run here."""
    if shape.nodes > here.nodes:
        return f"Needs {shape.nodes} nodes: run it with --profile profiles/slurm."
    if shape.threads and shape.threads > here.cpus:
        return f"Needs {shape.threads} CPU cores, and found {here.cpus}."
    if shape.kind == "tpu" and not (address or here.tpu_chips):
        return "No TPU found: run on a TPU VM, or give the profile an address."
    return gpu_lack(shape, here.driver) if shape.kind == "gpu" else None


def gpu_lack(shape: Shape, driver: Driver) -> str | None:
    wanted = shape.replicas or 1
    if len(idlest(driver.gpus, wanted, shape.gpu_model)) == wanted:
        return None
    needs = counted(wanted, f"{shape.gpu_model} GPU" if shape.gpu_model else "GPU")
    if driver.gpus:
        alike = " of one model" if wanted > 1 else ""
        return f"Needs {needs}{alike}, and found {', '.join(gpu.name for gpu in driver.gpus)}."
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    hidden = None if visible is None else f"CUDA_VISIBLE_DEVICES is '{visible}'"
    why = driver.problem or hidden
    return f"Needs {needs}, and found none{f' ({why})' if why else ''}."


if __name__ == "__main__":
    print(msgspec.json.encode(probe()).decode())


@dataclass(frozen=True)
class Node:
    name: str
    gpus: int = 0
    problem: str | None = None  # why nothing can run there


def this_host(driver: Driver, gpu_model: str | None) -> Node:
    name = os.environ.get("SLURMD_NODENAME") or platform.node()
    return Node(name, sum(is_model(gpu, gpu_model) for gpu in driver.gpus))


def nodes_of(partition: str | None, constraint: str | None, gpu_model: str | None) -> list[Node]:
    """Without a partition, those of the default one."""
    listing = slurm.ask("sinfo", "--noheader", "--all", "--Node", "--format", "%N|%P|%T|%G|%f|%E")
    nodes = {}
    for name, within, state, resources, features, why in (
        row.split("|", 5) for row in listing.splitlines()
    ):
        is_in = within.rstrip("*") in partition.split(",") if partition else within.endswith("*")
        if is_in and _has(features.split(","), constraint):
            cause = "" if why == "none" else f" ({why})"
            problem = f"Node {name} is {state}{cause}." if _OUT_OF_SERVICE.search(state) else None
            nodes[name] = Node(name, _gpus_in(resources, gpu_model), problem)
    return list(nodes.values())


def _has(features: list[str], constraint: str | None) -> bool:
    alternatives = (constraint or "").split("|")
    return any(set(re.findall(r"[\w.-]+", each)) <= set(features) for each in alternatives)


def _gpus_in(resources: str, model: str | None) -> int:
    """From such as `gpu:a100:4(S:0-1),mps:400`."""
    found = re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)(?=$|[,(])", resources)
    return sum(int(count) for kind, count in found if model in (None, kind))
