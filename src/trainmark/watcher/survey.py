"""Finding out a script's setup, and the lines at which it is chosen."""

import os
import sys
from collections import Counter
from functools import partial
from itertools import takewhile
from types import FrameType
from typing import Any

from trainmark.watcher.patching import after_import, around
from trainmark.watcher.setup import Place, Setup
from trainmark.watcher.stacks import outwards, place_of, users_file

_LOOPS = {"/transformers/trainer.py": "trainer", "/trainer/trainer.py": "lightning"}
_TRAINERS = {
    "transformers.training_args": ("TrainingArguments", "__post_init__"),
    "lightning.pytorch.trainer.trainer": ("Trainer", "__init__"),
    "pytorch_lightning.trainer.trainer": ("Trainer", "__init__"),
}
_FIRST_WITH_TF32 = 8  # of NVIDIA's compute capabilities. It has bfloat16 too
_MOST_BREAKS = 8


class Survey:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self.device: Any = None
        self._sites: dict[str, Place | None] = {}
        self._made_at: dict[int, Place | None] = {}  # by dataset, and by optimizer
        self._loaders: Counter[tuple[int, int, bool, bool]] = Counter()
        self._facts: dict[str, Any] = {}
        self._models: set[int] = set()
        self._ddp: Any = None  # that was called last
        self._all_reduces = [0]  # in each step
        around(torch.utils.data.DataLoader, "__init__")(self._on_loader)
        around(torch.optim.Optimizer, "__init__")(self._on_optimizer)
        around(torch.amp.autocast, "__init__")(self._on_autocast)
        around(torch.autograd.set_detect_anomaly, "__init__")(partial(self._note, "anomaly"))
        around(torch.autograd.detect_anomaly, "__init__")(partial(self._note, "anomaly"))
        around(torch, "set_num_threads")(partial(self._note, "threads"))
        for module, (kind, method) in _TRAINERS.items():
            after_import(module, partial(self._watch_trainer, kind, method))

    def _watch_trainer(self, kind: str, method: str, module: Any) -> None:
        around(getattr(module, kind), method)(partial(self._note, "trainer"))

    def _note(self, site: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._sites[site] = self._sites.get(site) or _chosen_at()
        return original(*args, **kwargs)

    def _on_loader(self, original: Any, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        self._made_at.setdefault(id(loader.dataset), _chosen_at())

    def _on_optimizer(self, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._made_at[id(optimizer)] = _chosen_at()

    def _on_autocast(self, original: Any, autocast: Any, /, *args: Any, **kwargs: Any) -> None:
        original(autocast, *args, **kwargs)
        if autocast._enabled:
            self._facts["is_float32"] = False

    def is_ddp(self, model: Any) -> bool:
        return isinstance(model, self._torch.nn.parallel.DistributedDataParallel)

    def see_batch(self, batches: Any) -> None:
        is_stream = isinstance(batches._dataset, self._torch.utils.data.IterableDataset)
        self._loaders[
            id(batches._dataset), batches._num_workers, bool(batches._pin_memory), is_stream
        ] += 1

    def see_pass(self, model: Any) -> None:
        torch = self._torch
        self._ddp = model if self.is_ddp(model) else self._ddp
        if id(model) in self._models or not hasattr(model, "parameters"):
            return
        self._models.add(id(model))
        self._sites.setdefault("forward", _chosen_at())
        weights = list(model.parameters())
        self.device = self.device or weights[0].device
        if self.is_ddp(model):
            self._facts["uses_ddp"] = True
        if any(each.is_floating_point() and each.dtype != torch.float32 for each in weights):
            self._facts["is_float32"] = False
        if kernels := [m.weight for m in model.modules() if isinstance(m, torch.nn.Conv2d)]:
            is_last = all(each.is_contiguous(memory_format=torch.channels_last) for each in kernels)
            self._facts |= {"convolves": True, "is_channels_last": is_last}

    def see_backward(self) -> None:
        if "backward" not in self._sites:
            self._sites["backward"] = _chosen_at()
        # DDP sets this in each forward pass whose gradients it will reduce.
        self._all_reduces[-1] += self._ddp is not None and self._ddp.require_forward_param_sync
        if self._torch.is_anomaly_enabled():
            self._facts["detects_anomalies"] = True

    def see_update(self, optimizer: Any) -> None:
        if "optimizer" not in self._facts:
            self._sites["optimizer"] = self._made_at.get(id(optimizer))
            is_fused = any(group.get("fused") for group in optimizer.param_groups)
            self._facts |= {"optimizer": type(optimizer).__name__, "is_fused": is_fused}
            self.device = self.device or optimizer.param_groups[0]["params"][0].device

    def end_step(self) -> None:
        self._all_reduces.append(0)

    def setup(self, frame: FrameType, ranks: int) -> Setup:
        torch, facts, sites = self._torch, dict(self._facts), dict(self._sites)
        for (dataset, workers, pins, is_stream), _ in self._loaders.most_common(1):
            facts |= {"workers": workers, "pins_memory": pins, "is_stream": is_stream}
            sites["loader"] = self._made_at.get(dataset)
        device = self.device.type if self.device else "cpu"
        if device == "cuda":
            is_recent = torch.cuda.get_device_capability(self.device)[0] >= _FIRST_WITH_TF32
            is_off = getattr(torch.backends.cuda.matmul, "fp32_precision", None) != "tf32"
            if not hasattr(torch.backends, "fp32_precision"):  # before PyTorch 2.9
                is_off = not torch.backends.cuda.matmul.allow_tf32
            facts |= {"has_bfloat16": is_recent, "lacks_tf32": is_recent and is_off}
        elif device == "cpu":
            facts["has_bfloat16"] = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
        compiler = sys.modules.get("torch._dynamo.utils")
        # An epoch's last step may have fewer, but no fix may count on more than most steps have.
        usual = Counter(self._all_reduces[:-1]).most_common(1)
        return Setup(
            loop=_loop_in(list(outwards(frame))) or "plain",
            device=device,
            ranks=ranks,
            cores=max(1, _cores() // int(os.environ.get("LOCAL_WORLD_SIZE", ranks))),
            threads=torch.get_num_threads(),
            tunes_cudnn=torch.backends.cudnn.benchmark,
            is_compiled=bool(compiler and compiler.counters["stats"]["unique_graphs"]),
            all_reduces=usual[0][0] if usual else 0,
            sites={name: place for name, place in sites.items() if place},
            graph_breaks=_graph_breaks(compiler),
            **facts,
        )


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _loop_in(frames: list[FrameType]) -> str | None:
    files = (each.f_code.co_filename for each in frames)
    libraries = [file for file in files if not users_file(file)]
    return next((name for end, name in _LOOPS.items() for f in libraries if f.endswith(end)), None)


def _chosen_at() -> Place | None:
    """None if it was a trainer that chose, in the user's stead."""
    frame = sys._getframe()
    between = takewhile(lambda each: not users_file(each.f_code.co_filename), outwards(frame))
    return None if _loop_in(list(between)) else place_of(frame)


def _graph_breaks(compiler: Any) -> list[Place]:
    found = []
    for reason in getattr(compiler, "graph_break_reasons", ()):
        own = [each for each in reason.user_stack if users_file(each.filename)]
        found += [Place(str(users_file(f.filename)), f.lineno, f.name) for f in own[-1:]]
    return list(dict.fromkeys(found))[:_MOST_BREAKS]
