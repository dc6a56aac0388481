"""PyTorch's hooks: a step ends with an update of the weights."""

import math
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from time import perf_counter
from types import CodeType, FunctionType
from typing import Any

from trainmark.watcher.batches import Timed, samples_in
from trainmark.watcher.channel import Report, note, settings
from trainmark.watcher.feeding import Feeding
from trainmark.watcher.files import unlink_from_checkout
from trainmark.watcher.fixes import apply_all
from trainmark.watcher.patching import after_import, around
from trainmark.watcher.ports import use_own_ports
from trainmark.watcher.split import Splitter
from trainmark.watcher.stopwatch import Count, stopwatch

_MOST_WITHOUT_THE_FIRST = 50  # updates of another optimizer, which then takes its place
_MOST_WITHOUT_UPDATE = 256  # passes, which is more than anyone accumulates


def watch(torch: Any) -> None:
    feeding = Feeding(torch)
    updates = Updates(torch, feeding, Loaders(torch, feeding))
    if settings().seed is not None:
        from trainmark.watcher.pytorch_audit import Recorder

        updates.recorder = Recorder(torch, feeding)
    apply_all(settings().fixes, torch, feeding)
    if settings().split and settings().seed is None:
        Splitter(torch, feeding)
    feeding.watch()
    updates.watch()
    if settings().own_ports and torch.distributed.is_available():
        use_own_ports(torch.distributed)
    if settings().tree:

        @around(torch.serialization, "_open_zipfile_writer")  # which opens its file in C++
        def _(original: Any, file: Any) -> Any:
            with suppress(TypeError):
                unlink_from_checkout(file)
            return original(file)

    after_import("torch._dynamo", _keep_from_compiler)


def _keep_from_compiler(dynamo: Any) -> None:
    """It would compile our wrappers too, and count them against its limit of recompilations."""

    def with_inner(code: CodeType) -> Iterator[CodeType]:
        yield code
        for constant in code.co_consts:
            yield from with_inner(constant) if isinstance(constant, CodeType) else ()

    for name, module in list(sys.modules.items()):
        parts = list(vars(module).values()) if name.startswith(f"{__package__}.") else []
        parts += [each for part in parts if isinstance(part, type) for each in vars(part).values()]
        for part in parts:
            if isinstance(part, FunctionType) and part.__module__ == name:
                for code in with_inner(part.__code__):
                    dynamo.eval_frame.skip_code(code)


class Loaders:
    """The wait for a DataLoader's batches, and how far ahead its workers may be."""

    def __init__(self, torch: Any, feeding: Feeding) -> None:
        self._samples = 0  # since the last step
        self._last: Any = None
        self._training: Any = None
        self._of = weakref.WeakKeyDictionary[Any, Any]()
        self._feeding = feeding
        feeding.before.append(self._note_training)
        loaders = torch.utils.data.dataloader
        around(loaders.DataLoader, "__iter__")(self._start)
        around(loaders._BaseDataLoaderIter, "__next__")(self._take)

    def samples_of_step(self) -> int | None:
        samples, self._samples = self._samples, 0
        return samples or None

    def _note_training(self, *_: object) -> None:
        if self._last is not self._training and (loader := self._last()) is not None:
            self._training = self._last
            stopwatch.workers = loader.num_workers
            stopwatch.batches_ahead = loader.num_workers * (loader.prefetch_factor or 0)

    def _start(self, original: Any, loader: Any) -> Any:
        if self._training and self._training() is loader and not self._feeding.passes:
            stopwatch.resume()  # so that starting its workers is timed, after an evaluation too
        asked_at = perf_counter()
        batches = original(loader)
        with suppress(TypeError):
            self._of[batches] = weakref.ref(loader)
        _note_wait(asked_at)
        return batches

    def _take(self, original: Any, batches: Any) -> Any:
        asked_at = perf_counter()
        try:
            batch = original(batches)
        finally:
            _note_wait(asked_at)
        self._last = self._of.get(batches, self._last)
        if not self._training:  # no module has been fed, so nothing else counts the samples
            self._samples += samples_in(batch) or 0
            if stopwatch.steps and self._last:
                stopwatch.workers = getattr(self._last(), "num_workers", 0)
        return batch


def _note_wait(since: float) -> None:
    """A thread that reads ahead keeps nobody waiting."""
    if threading.current_thread() is threading.main_thread():
        stopwatch.waited_s = (stopwatch.waited_s or 0.0) + perf_counter() - since


class Updates:
    """Of several optimizers, the first one ends the steps. Any would give the same period."""

    def __init__(self, torch: Any, feeding: Feeding, loaders: Loaders) -> None:
        self._torch, self._feeding, self._loaders = torch, feeding, loaders
        self.recorder: Any = None
        self._first: Any = lambda: None
        self._others: Counter[int] = Counter()  # their updates since the first one's
        self._is_entered = False
        self._weights: list[Any] = []  # a few, to look at
        self._by_hand: tuple[int, Any, Any] | None = None  # a model, a weight, and its copy
        self._passes_a_step = 0
        self._has_complained = self._has_gradients = False
        self._first_sums: list[float] | None = None

    def watch(self) -> None:
        torch, optimizers = self._torch, import_module("torch.optim.optimizer")
        # Or torch.compile would trace them once, and never call them again.
        uncompiled = torch._disable_dynamo
        optimizers.register_optimizer_step_pre_hook(uncompiled(lambda *a: self._before(*a)))
        optimizers.register_optimizer_step_post_hook(uncompiled(lambda *a: self._after(*a)))
        self._feeding.before.insert(0, self._before_a_pass)
        stopwatch.additions.append(self._add_to)
        Timed.is_between_steps = staticmethod(lambda: not self._feeding.passes)

        @around(optimizers.Optimizer, "__init__")
        def _(original: Any, *args: Any, **kwargs: Any) -> None:
            Timed.expects_updates = True
            original(*args, **kwargs)

    def _before(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        self._is_entered = True
        return self.recorder and self.recorder.before_update(optimizer, args, kwargs)

    def _after(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self._is_entered or stopwatch.source not in ("", "updates"):
            return  # it wraps the one that has just been counted
        self._is_entered = False
        if not self._has_gradients:
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            self._has_gradients = any(weight.grad is not None for weight in weights)
        if self.recorder:
            self.recorder.after_update()
        if (first := self._first()) is not optimizer:
            if first is not None and not self._replaces(optimizer):
                self._feeding.takes_the_least = True
                return
            self._first, self._weights = weakref.ref(optimizer), _some_weights(optimizer)
            kinds = {weight.device for weight in self._weights}
            stopwatch.devices.others = {kind for kind in kinds if kind.type in ("mps", "xpu")}
        self._others.clear()
        self._end_step()

    def _replaces(self, optimizer: Any) -> bool:
        self._others[id(optimizer)] += 1
        shares = {*map(id, self._weights)} & {*map(id, _some_weights(optimizer))}
        return bool(shares) or self._others[id(optimizer)] >= _MOST_WITHOUT_THE_FIRST

    def _end_step(self) -> None:
        stopwatch.source, stopwatch.devices.only_pytorch = "updates", True
        count = self._feeding.count_of_step()
        if self.recorder:
            self.recorder.end_step(count)
        stopwatch.end_step(partial(_or_else, count, self._loaders.samples_of_step()))

    def _before_a_pass(self, model: Any, *_: object) -> None:
        passes = self._feeding.passes
        if stopwatch.source == "batches":
            passes.clear()
        elif not (Timed.expects_updates or Timed.in_use) and hasattr(model, "parameters"):
            self._look_for_update_by_hand(model, passes)
        if stopwatch.source or Timed.in_use or self._has_complained:
            return
        waited_s = perf_counter() - (stopwatch.first_began or 0)
        if len(passes) > _MOST_WITHOUT_UPDATE and waited_s > settings().patience_s:
            self._has_complained = True
            note("no update", str(len(passes)))

    def _look_for_update_by_hand(self, model: Any, passes: list[Any]) -> None:
        """With no optimizer, a weight shows it. Later updates are taken to come as often."""
        if not self._by_hand:
            if weights := [weight for weight in model.parameters() if weight.requires_grad]:
                self._by_hand = id(model), weights[-1], weights[-1].detach().clone()
            return
        key, weight, before = self._by_hand
        if key != id(model) or not (used := sum(p.is_used and p.model == key for p in passes)):
            return
        if not self._passes_a_step and not self._torch.equal(weight.detach().to(before), before):
            self._passes_a_step, self._weights = used, [weight]
        if 0 < self._passes_a_step <= used:
            if self.recorder:
                self.recorder.after_update()
            self._end_step()

    def _add_to(self, report: Report) -> None:
        with suppress(RuntimeError):  # FSDP may have freed it
            weights = (getattr(w, "_local_tensor", w).detach() for w in self._weights)
            sums = [float(weight.sum(dtype=self._torch.float32)) for weight in weights]
            report.is_finite = all(map(math.isfinite, sums))
            has_moved = self._has_gradients or sums != self._first_sums
            report.is_idle = bool(sums) and not has_moved and stopwatch.steps > 3
            self._first_sums = self._first_sums or sums
        if compiler := sys.modules.get("torch._dynamo.utils"):
            report.graphs = compiler.counters["stats"]["unique_graphs"]
        if report.ended and not report.gave_up and self._feeding.has_an_unfinished_pass():
            report.gave_up = "a forward pass, with no backward pass after it"


def _some_weights(optimizer: Any) -> list[Any]:
    """The smallest of those near the output, which are quick to read."""
    last = [weight for group in optimizer.param_groups for weight in group["params"][-4:]]
    return sorted(last, key=lambda weight: weight.numel())[:2]


def _or_else(count: Count, loaded: int | None) -> tuple[float | None, float | None]:
    samples, tokens = count()
    return samples or loaded, tokens
