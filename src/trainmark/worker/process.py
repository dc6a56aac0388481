"""Setting up the process. Frameworks read these settings once, as they are imported."""

import ctypes
import gc
import importlib
import os
import platform
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from trainmark.machine.cpus import usable_cpus
from trainmark.spec.cell import Cell
from trainmark.spec.run import Shape

FRAMEWORKS = ("tensorflow", "jax", "torch")
# Keras imports these if it finds them. No image has them, and they would double start-up.
_OPTIONAL_FOR_KERAS = ("pandas", "matplotlib", "sklearn", "IPython")
# mallopt's number and value for each, under the variable that would do the same at start-up.
_MALLOC = {
    "MALLOC_ARENA_MAX": (-8, 1),
    "MALLOC_MMAP_MAX_": (-4, 0),
    "MALLOC_TRIM_THRESHOLD_": (-1, -1),
}
RECORDED_SETTINGS = (
    *_MALLOC,
    "CUDA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
    "TF_ENABLE_ONEDNN_OPTS",
    "TF_NUM_INTEROP_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_XLA_FLAGS",
    "XLA_FLAGS",
)


def thread_count(asked: int | None) -> int:
    granted = os.environ.get("OMP_NUM_THREADS", "")
    limits = (len(usable_cpus()), asked, int(granted) if granted.isdigit() else None)
    return min(limit for limit in limits if limit)


def start_framework(cell: Cell, shape: Shape, threads: int, chain: bool = False) -> None:
    """`chain` has no effect; it stays for callers that pass it."""
    framework, kind = cell.framework, shape.kind
    os.environ["KERAS_BACKEND"] = framework
    os.environ["OMP_NUM_THREADS"] = str(threads)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if kind != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if kind == "cpu" and cell.loop == "tuned":
        _keep_freed_memory()
    if framework == "tensorflow":
        os.environ["TF_NUM_INTRAOP_THREADS"] = str(threads)
        os.environ["TF_NUM_INTEROP_THREADS"] = str(max(shape.replicas or 1, threads))
        if shape.onednn is not None:
            os.environ["TF_ENABLE_ONEDNN_OPTS"] = str(int(shape.onednn))
    if framework == "jax":
        if kind == "cpu":
            os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(shape.replicas or 1))
        if hasattr(os, "sched_setaffinity"):  # JAX has no other limit on its threads
            os.sched_setaffinity(0, usable_cpus()[:threads])
    if framework == "torch" and kind == "cpu":
        os.environ["KERAS_TORCH_DEVICE"] = "cpu"  # on a Mac, Keras would take the GPU
    # Two frameworks in one process clash over their copies of LLVM, so the others stay hidden.
    hidden = _Hidden({*FRAMEWORKS} - {framework})
    only_while_importing = {*_OPTIONAL_FOR_KERAS, *(() if framework == "jax" else ("scipy",))}
    hidden.names |= only_while_importing
    sys.meta_path[sys.meta_path.index(PathFinder)] = hidden
    gc.disable()  # importing makes millions of objects and no garbage
    keras = importlib.import_module("keras")
    hidden.names -= only_while_importing
    gc.freeze()
    gc.enable()
    keras.config.disable_traceback_filtering()
    keras.config.set_floatx("float32")  # whatever ~/.keras/keras.json says
    keras.config.set_epsilon(1e-7)
    keras.config.set_image_data_format("channels_last")


def _keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and the next step faults it in again."""
    if platform.libc_ver()[0] == "glibc":
        for name, (number, value) in _MALLOC.items():
            if ctypes.CDLL(None).mallopt(number, value):
                os.environ[name] = str(value)


class _Hidden:
    """The usual finder of modules, except that some seem not to be installed."""

    def __init__(self, names: set[str]) -> None:
        self.names = names

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return None if name in self.names else PathFinder.find_spec(name, path, target)

    def __getattr__(self, name: str) -> Any:
        return getattr(PathFinder, name)


def leave(status: int) -> None:
    """Exit without the interpreter's teardown, which takes a second and can hang on a dead peer."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
