"""Setting up the process. Frameworks read these settings once, as they are imported."""

import ctypes
import gc
import importlib
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from trainmark.machine.limits import usable_cpus
from trainmark.spec.cell import Cell
from trainmark.spec.run import Shape
from trainmark.worker.memory_cap import share_of_gpu

FRAMEWORKS = ("tensorflow", "jax", "torch")
# Keras imports these if it finds them. No image has them, and they would double start-up.
_OPTIONAL_FOR_KERAS = ("pandas", "matplotlib", "sklearn", "IPython")
# mallopt's number and value for each, under the variable that would do the same at start-up.
_MALLOC = {
    "MALLOC_ARENA_MAX": (-8, 1),
    "MALLOC_MMAP_MAX_": (-4, 0),
    "MALLOC_TRIM_THRESHOLD_": (-1, -1),
}
# FSDP frees each block's weights in every step. Kept, their gaps outgrow a rank's share of the
# model, so tensors of 2 MB go back to the kernel, and come again in huge pages, with few faults.
_MALLOC_IF_SHARDED = {"MALLOC_MMAP_MAX_": (-4, 65536), "MALLOC_MMAP_THRESHOLD_": (-3, 2**21)}
# Snakemake sets these to the cores of the whole job, and their libraries would prefer them to
# OMP_NUM_THREADS. An idle pool that is too large also spins during another run's turn.
_OVERRIDING_OMP = tuple(f"{name}_NUM_THREADS" for name in ("OPENBLAS", "GOTO", "MKL", "NUMEXPR"))
RECORDED_SETTINGS = (
    *_MALLOC | _MALLOC_IF_SHARDED,
    "CUDA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
    "TF_ENABLE_ONEDNN_OPTS",
    "TF_NUM_INTEROP_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_XLA_FLAGS",
    "THP_MEM_ALLOC_ENABLE",
    "XLA_FLAGS",
)


def thread_count(asked: int | None) -> int:
    granted = os.environ.get("OMP_NUM_THREADS", "")
    limits = (len(usable_cpus()), asked, int(granted) if granted.isdigit() else None)
    return min(limit for limit in limits if limit)


def prepare(cell: Cell, shape: Shape, threads: int) -> None:
    """What holds for every workload."""
    os.environ["OMP_NUM_THREADS"] = os.environ["VECLIB_MAXIMUM_THREADS"] = str(threads)
    for name in _OVERRIDING_OMP:
        os.environ.pop(name, None)
    if shape.kind != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if shape.nodes == 1:
        _listen_on_loopback()
    os.environ.update(cell.environment)


def _listen_on_loopback() -> None:
    """Gloo, and NCCL under any framework, would listen on the network, and ask for no password.

    A site's choice of interface is meant for runs on several nodes.
    """
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["NCCL_SOCKET_IFNAME"] = "=lo"  # without the sign, a prefix
    os.environ["NCCL_OOB_NET_ENABLE"] = "0"
    for address in ("NCCL_COMM_ID", "NCCL_RAS_ADDR"):
        os.environ.pop(address, None)


def start_pytorch(cell: Cell, shape: Shape, threads: int) -> None:
    prepare(cell, shape, threads)
    if shape.kind == "cpu":
        _keep_freed_memory(cell)
    _hide({"keras", *FRAMEWORKS} - {"torch"})
    with _without_collecting():
        importlib.import_module("torch")


def start_framework(cell: Cell, shape: Shape, threads: int) -> None:
    """Keras, on the cell's back end."""
    framework, kind = cell.framework, shape.kind
    os.environ["KERAS_BACKEND"] = framework
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if kind == "cpu" and cell.loop == "tuned":
        _keep_freed_memory(cell)
    if framework == "tensorflow":
        os.environ["TF_NUM_INTRAOP_THREADS"] = str(threads)
        os.environ["TF_NUM_INTEROP_THREADS"] = str(max(shape.replicas or 1, threads))
        if shape.onednn is not None:
            os.environ["TF_ENABLE_ONEDNN_OPTS"] = str(int(shape.onednn))
    if framework == "jax":
        if kind == "cpu":
            os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(shape.replicas or 1))
        if share := share_of_gpu(shape):
            os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(share)
        if hasattr(os, "sched_setaffinity"):  # JAX has no other limit on its threads
            os.sched_setaffinity(0, usable_cpus()[:threads])
    if framework == "torch" and kind == "cpu":
        os.environ["KERAS_TORCH_DEVICE"] = "cpu"  # on a Mac, Keras would take the GPU
    prepare(cell, shape, threads)
    hidden = _hide({*FRAMEWORKS} - {framework})
    only_while_importing = {*_OPTIONAL_FOR_KERAS, *(() if framework == "jax" else ("scipy",))}
    hidden.names |= only_while_importing
    with _without_collecting():
        keras = importlib.import_module("keras")
    hidden.names -= only_while_importing
    keras.config.disable_traceback_filtering()
    keras.config.set_floatx("float32")  # whatever ~/.keras/keras.json says
    keras.config.set_epsilon(1e-7)
    keras.config.set_image_data_format("channels_last")


def _hide(names: set[str]) -> "_Hidden":
    """Two frameworks in one process clash over their copies of LLVM."""
    sys.meta_path[sys.meta_path.index(PathFinder)] = hidden = _Hidden(names)
    return hidden


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Importing makes millions of objects and no garbage."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def _keep_freed_memory(cell: Cell) -> None:
    """glibc hands each large tensor back to the kernel, and the next step faults it in again."""
    if platform.libc_ver()[0] == "glibc":
        if is_sharded := cell.strategy == "fsdp":
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        for name, (number, value) in (_MALLOC | (_MALLOC_IF_SHARDED if is_sharded else {})).items():
            if f"env.{name}" not in cell.levels and ctypes.CDLL(None).mallopt(number, value):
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
