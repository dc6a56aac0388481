"""A hardware profile as the resources that Snakemake's SLURM plugin turns into an sbatch call."""

import re
import shlex
from collections.abc import Mapping

from trainmark.machine import slurm
from trainmark.spec.errors import UserError, suggestion
from trainmark.spec.run import Unit
from trainmark.study.config import Device

Request = dict[str, int | str]

# The plugin's three names for another cluster than the submitting host's own.
CLUSTER_RESOURCES = ("cluster", "clusters", "slurm_cluster")
# Those that a Snakemake profile's default-resources may set for a whole site.
SITE_RESOURCES = (
    *("slurm_partition", "slurm_account", "qos", "constraint"),
    *("runtime", "mem_mb", "cpus_per_task", "slurm_extra"),
    *CLUSTER_RESOURCES,
)
RESOURCES = (*SITE_RESOURCES, "nodes", "gres", "tasks", "tasks_per_gpu", "mpi")


def request_for(
    device: Device, site: Mapping[str, int | str], *, gres: bool = True, unit: Unit | None = None
) -> Request:
    """With no `gres`, the only way to have a node's GPUs is to have the whole node."""
    wish, replicas = device.slurm, device.replicas or 1
    own = {
        "slurm_partition": wish.partition,
        "slurm_account": wish.account,
        "qos": wish.qos,
        "constraint": wish.constraint,
        "runtime": wish.minutes,
        "mem_mb": wish.mem_mb,
        "cpus_per_task": wish.cpus or device.threads,
        "nodes": device.nodes,
    }
    # CPU profiles get the same cores whatever their replicas, so that they can be compared.
    request: Request = {"cpus_per_task": max(4, 2 * replicas) if device.kind == "gpu" else 4}
    request |= site
    request |= {name: value for name, value in own.items() if value is not None}
    exclusive = wish.exclusive or (device.kind == "gpu" and not gres)
    flags = [str(request.pop("slurm_extra", "")), "--exclusive" if exclusive else ""]
    if unit:
        flags.append(f"--nodelist={shlex.quote(','.join(unit.nodes))}")
        replicas = unit.among or replicas  # SLURM cannot be asked for one GPU in particular
    if device.kind == "gpu" and gres:
        cards = f"{wish.gpu_model}:{replicas}" if wish.gpu_model else str(replicas)
        if re.fullmatch(r"[\w.:]+", cards, re.ASCII):
            request["gres"] = f"gpu:{cards}"
        else:
            # The plugin refuses a hyphen in `gres`, and --gres in `slurm_extra`.
            flags.append(f"--gpus-per-node={shlex.quote(cards)}")
    if device.nodes > 1:
        # With `mpi` the plugin leaves srun to the launcher. Unless tasks_per_gpu is 0, it would
        # ask for `tasks` tasks on each GPU.
        request |= {"tasks": device.nodes, "tasks_per_gpu": 0, "mpi": "srun"}
    if extra := " ".join(filter(None, flags)):
        request["slurm_extra"] = extra
    return request


def check_partitions(requests: Mapping[str, Request]) -> None:
    """Before anything is built or queued. `requests` is by the name of the profile."""
    known = slurm.partitions()
    for device, request in requests.items():
        for name in str(request.get("slurm_partition", "")).split(","):
            if name and name not in known:
                raise UserError(
                    f"device '{device}', slurm.partition: this cluster has no partition "
                    f"'{name}'. {suggestion(name, known)}"
                )
