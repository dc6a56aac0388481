"""The accelerators on which a script has work, under any framework that it has imported."""

import sys
from time import perf_counter
from typing import Any


class Devices:
    def __init__(self) -> None:
        self._gpus: list[int] = []
        self._torch: Any = None
        self._began: Any = None
        self._marked: Any = None
        self._began_at = self._marked_at = 0.0
        self.others: set[Any] = set()  # PyTorch's devices that are not CUDA's
        self.only_pytorch = False  # asking another framework would make it claim the GPU

    def find(self) -> None:
        """Off the clock. A model may lie on several GPUs, and not on the current one."""
        self._torch = torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            every = range(torch.cuda.device_count())
            self._gpus = [gpu for gpu in every if torch.cuda.memory_reserved(gpu)]

    def wait(self) -> None:
        for gpu in self._gpus:
            self._torch.cuda.synchronize(gpu)
        for device in self.others:
            getattr(self._torch, device.type).synchronize()
        if self.only_pytorch:
            return
        context = sys.modules.get("tensorflow.python.eager.context")
        if context and context.context_safe():
            sys.modules["tensorflow"].test.experimental.sync_devices()
        bridge = sys.modules.get("jax._src.xla_bridge")
        if bridge and bridge.backends_are_initialized():
            jax = sys.modules["jax"]
            jax.block_until_ready(jax.live_arrays())

    def begin(self) -> None:
        """A stretch of timed steps, while no device has work."""
        self._began, self._marked = self._event(), None
        self._began_at = self._marked_at = perf_counter()

    def mark(self) -> None:
        """The end of a step. A GPU gets there later than the host, and notes the time itself."""
        self._marked_at = perf_counter()
        if self._began:
            self._marked = self._event(self._marked)

    def seconds(self) -> float:
        self.wait()
        return perf_counter() - self._began_at

    def seconds_to_mark(self) -> float:
        seconds = self._marked_at - self._began_at
        if self._marked:
            self._marked.synchronize()
            return float(max(seconds, self._began.elapsed_time(self._marked) / 1000))
        return seconds

    def is_capturing(self) -> bool:
        """A step that is recorded as a CUDA graph does not run, and must not be waited for."""
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        return bool(cuda and cuda.is_initialized() and cuda.is_current_stream_capturing())

    def model(self) -> str | None:
        return str(self._torch.cuda.get_device_name(self._gpus[0])) if self._gpus else None

    def peak_mb(self) -> float | None:
        peaks = (self._torch.cuda.max_memory_allocated(gpu) / 2**20 for gpu in self._gpus)
        return max(peaks, default=None)

    def _event(self, used: Any = None) -> Any:
        if not self._gpus:
            return None
        cuda = self._torch.cuda
        event = used or cuda.Event(enable_timing=True)
        event.record(cuda.current_stream(self._gpus[0]))
        return event
