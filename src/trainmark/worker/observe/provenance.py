"""Provenance: the hardware, versions and settings around a run."""

import os
import platform
import sys
from pathlib import Path

from trainmark import __version__
from trainmark.machine.gpus import Gpus, driver_version
from trainmark.machine.programs import ask
from trainmark.records.record import Machine
from trainmark.spec.run import RunSpec
from trainmark.worker import process
from trainmark.worker.observe import nccl

_PACKAGES = (
    "keras",
    "numpy",
    *process.FRAMEWORKS,
    "jaxlib",
    "transformers",
    "timm",
    "torchvision",
    "peft",
)


def describe_machine(threads: int, accelerator: str | None, spec: RunSpec | None = None) -> Machine:
    gpus = (spec.shape.replicas or 1) if spec and spec.shape.kind == "gpu" else 0
    recorded = (*process.RECORDED_SETTINGS, *(spec.cell.environment if spec else ()))
    settings = {key: os.environ[key] for key in recorded if key in os.environ}
    if spec and gpus and spec.shape.nodes > 1:
        settings["infiniband"] = nccl.infiniband()
    cpu = _cpu_model()
    return Machine(
        hardware=accelerator or cpu,
        cpu=cpu,
        host=os.environ.get("SLURMD_NODENAME") or platform.node(),
        threads=threads,
        software=software_versions() | (driver_version() if accelerator else {}),
        settings=settings,
        gpu_uuid=Gpus(gpus).uuids(),
    )


def software_versions() -> dict[str, str]:
    versions = {
        "trainmark": __version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()}",
    }
    for name in _PACKAGES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    return versions


def _cpu_model() -> str:
    if platform.system() == "Darwin":
        return ask(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]).output
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    pairs = (line.partition(":") for line in first.splitlines())
    info = {key.strip(): value.strip() for key, _, value in pairs}
    name = info.get("model name") or f"{platform.machine()} part {info.get('CPU part', 'unknown')}"
    # Hypervisors give several generations one name, with no model number in it.
    if "model" in info and not any(character.isdigit() for character in name):
        return f"{name} (family {info.get('cpu family')}, model {info['model']})"
    return name
