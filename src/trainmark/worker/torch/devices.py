"""This process's device, and the other ranks of its run."""

import socket
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import distributed

from trainmark.machine.limits import host_memory_bytes
from trainmark.spec.run import RunSpec
from trainmark.spec.world import LOOPBACK, World
from trainmark.worker.memory_cap import share_of_gpu
from trainmark.worker.observe.evidence import GRAPHED
from trainmark.worker.observe.kineto import read_kineto
from trainmark.worker.observe.profile import Profile
from trainmark.worker.outcomes import cause_in, require_capability, require_devices

# The launcher ends a run that stalls, and a rank may rightly wait long for its turn.
_PATIENCE = timedelta(days=7)


class Place:
    accelerator: str | None = None

    def __init__(self, spec: RunSpec, threads: int, world: World) -> None:
        self.spec, self.world, self.size = spec, world, world.size
        torch.set_num_threads(threads)
        self.device = torch.device("cpu")
        if spec.shape.kind == "gpu":
            self._claim_gpu()
        self.in_a_group = self.size > 1 or spec.cell.strategy != "auto"
        if self.in_a_group and not distributed.is_initialized():
            # Gloo carries the loop's own few numbers, so that a waiting rank keeps no GPU busy.
            backend = "cpu:gloo,cuda:nccl" if self.accelerator else "gloo"
            store = _store(world) if world.peers else distributed.HashStore()
            distributed.init_process_group(
                backend, rank=world.rank, world_size=self.size, timeout=_PATIENCE, store=store
            )

    def _claim_gpu(self) -> None:
        cell, shape = self.spec.cell, self.spec.shape
        found = torch.cuda.is_available() and torch.cuda.device_count()
        require_devices(cell, shape, found, _why_no_gpu)
        self.device = torch.device("cuda", self.world.local_rank)
        torch.cuda.set_device(self.device)
        self.accelerator = torch.cuda.get_device_name()
        require_capability(cell, self.accelerator, torch.cuda.get_device_capability()[0])
        if share := share_of_gpu(shape):
            torch.cuda.set_per_process_memory_fraction(share)
        torch.backends.cudnn.benchmark = True  # TensorFlow and XLA tune their kernels too
        tf32 = cell.precision == "tf32"  # the default for convolutions
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32

    def gathered(self, values: Any) -> np.ndarray:
        """An array of one shape from each rank, stacked."""
        if self.size == 1:
            return np.asarray(values)[None]
        own = torch.tensor(np.asarray(values))
        every = [torch.empty_like(own) for _ in range(self.size)]
        distributed.all_gather(every, own)
        return np.asarray(torch.stack(every).numpy())

    def largest_on_any_rank(self, values: list[float]) -> list[float]:
        return list(self.gathered(np.array(values, float)).max(axis=0).tolist())

    def wait(self) -> None:
        if self.accelerator:
            torch.cuda.synchronize()

    def bookmark(self) -> Callable[[], None]:
        """A function that waits for the work that is queued now, and for none that follows."""
        if not self.accelerator:
            return lambda: None
        return torch.cuda.current_stream().record_event().synchronize  # type: ignore[no-any-return]

    def memory_bytes(self) -> float:
        if self.accelerator:
            return float(torch.cuda.mem_get_info()[1])
        return host_memory_bytes() / (self.spec.shape.replicas or 1)

    def reset_peak_memory(self) -> None:
        if self.accelerator:
            torch.cuda.reset_peak_memory_stats()

    def peak_memory_mb(self) -> float | None:
        if not self.accelerator:
            return None
        peak = torch.cuda.max_memory_allocated()
        if (
            self.spec.cell.compile_mode in GRAPHED
            and torch.cuda.get_allocator_backend() == "native"
        ):
            peak += hidden_in_graphs(torch.cuda.memory_snapshot(), self.device.index)
        return self.largest_on_any_rank([peak / 2**20])[0]

    def matmul(self, size: int, dtype: str) -> Callable[[], object]:
        matrix = torch.rand(size, size, dtype=getattr(torch, dtype), device=self.device)
        return lambda: self.largest_on_any_rank([(matrix @ matrix)[0, 0].item()])

    def profile(self, work: Callable[[], object]) -> Profile:
        """This rank's trace, with the devices on which any rank of its node did heavy work."""
        with torch.profiler.profile(record_shapes=True) as profiler:
            work()
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(f"{folder}/trace.json")
            trace = read_kineto(Path(folder, "trace.json"))
        # PyTorch never moves an op to the CPU, so a trace without kernels says nothing of where.
        if self.accelerator and not trace.on_accelerator:
            trace = replace(trace, devices=[])
        if self.size == 1:
            return trace
        used = self.gathered([self.world.local_rank, bool(trace.devices)])
        kind = self.spec.shape.kind.upper()
        return replace(trace, devices=[f"{kind}:{index}" for index, seen in used if seen])


def _store(world: World) -> Any:
    """Whatever host it is given, a TCPStore listens on every interface, unless handed a socket."""
    host, _, port = world.peers[0].rpartition(":")
    is_server, listener = world.rank == 0, None
    if is_server and host == LOOPBACK:
        listener = socket.create_server((host, int(port))).detach()
    return distributed.TCPStore(
        host, int(port), world.size, is_server, _PATIENCE, master_listen_fd=listener
    )


def hidden_in_graphs(segments: list[dict[str, Any]], device: int) -> int:
    """The bytes that CUDA graphs work in. A replay passes the allocator by, which calls them free.

    Only graphs have pools of their own, and nothing else may use what is free in them.
    """
    return sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in segments
        if segment["device"] == device and any(segment["segment_pool_id"])
    )


def queued_copy(array: np.ndarray, device: Any) -> Any:
    """A copy that waits its turn on the device. From pageable memory, the host would wait too."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if _is_gpu(device) else tensor


def copies_beside_training(arrays: Iterable[np.ndarray], device: Any) -> list[Any]:
    """For a reader's thread, which alone waits for them. Training goes on in its own stream."""
    if not _is_gpu(device):
        return list(map(torch.from_numpy, arrays))
    with torch.cuda.stream(stream := _copying_stream(device)):
        copies = [queued_copy(array, device) for array in arrays]
    stream.synchronize()
    for copy in copies:  # or its memory would go to the next copy while steps still read it
        copy.record_stream(torch.cuda.default_stream(device))
    return copies


def _is_gpu(device: Any) -> bool:
    return bool(torch.device(device).type == "cuda")


@cache
def _copying_stream(device: Any) -> Any:
    return torch.cuda.Stream(device)


def _why_no_gpu() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return cause_in(str(error))
    return ""
