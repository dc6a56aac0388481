"""The nodes on which a profile with `each` can run: this host, or those of a SLURM partition."""

import os
import platform
import re
from dataclasses import dataclass

from trainmark.machine import slurm
from trainmark.machine.gpus import Driver, is_model

# Also by the marks that sinfo appends: not responding, and in a reservation for maintenance.
_OUT_OF_SERVICE = re.compile(r"down|drain|fail|future|maint|reboot|inval|unknown|[*$]")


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
