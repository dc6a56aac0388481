"""Which of the caller's variables reach a task. Any other could change a timing unseen."""

import os
from collections.abc import Iterable
from fnmatch import fnmatchcase

from trainmark.launch.runtimes.task import Task
from trainmark.machine.memory import GRANTED, host_memory_bytes

TPU_LIBRARIES = ("TPU_LIBRARY_PATH", "TF_PLUGGABLE_DEVICE_LIBRARY_PATH")
# Those that name a file, which a container has to be given too.
NAMING_FILES = (*TPU_LIBRARIES, "NCCL_CONF_FILE", "NCCL_TOPO_FILE", "NCCL_GRAPH_FILE")
_ALWAYS = (
    *("OMP_NUM_THREADS", "SLURMD_NODENAME", "GLOO_SOCKET_IFNAME"),
    # A user who has told the hub's libraries to stay off the network means the worker's too.
    *("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_DISABLE_*"),
    *("DISABLE_TELEMETRY", "DO_NOT_TRACK", "USE_HUB_KERNELS"),
)
# A site sets these so that its devices and interconnect work at all.
_BY_KIND = {
    "cpu": (),
    "gpu": ("CUDA_DEVICE_ORDER", "NCCL_*", "FI_*", "UCX_*"),
    "tpu": ("TPU_*", "LIBTPU_*", "NEXT_PLUGGABLE_DEVICE_USE_C_API", *TPU_LIBRARIES),
}


def inherited(patterns: Iterable[str]) -> dict[str, str]:
    return {
        name: value
        for pattern in patterns
        for name, value in os.environ.items()
        if fnmatchcase(name, pattern)
    }


def task_environment(task: Task) -> dict[str, str]:
    """What the task's Python gets under every runtime."""
    fixed = {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1", GRANTED: str(host_memory_bytes())}
    if task.visible_gpus is not None:
        fixed["CUDA_VISIBLE_DEVICES"] = task.visible_gpus
    return inherited((*_ALWAYS, *_BY_KIND[task.kind])) | fixed | dict(task.environment)
