"""What a PyTorch model is fed. Only a pass that the gradients flow back through counts."""

import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from itertools import islice
from typing import Any

from trainmark.watcher.batches import arrays_in, listed_samples
from trainmark.watcher.patching import around
from trainmark.watcher.stopwatch import Count, stopwatch

_MOST_OUTPUTS = 4
_MOST_PASSES = 20_000  # that are kept for one step


class Pass:
    """One call of a model from outside any other."""

    def __init__(self, model: int, site: object, given: Any, inputs: dict[str, Any]) -> None:
        self.model, self.site, self.is_used = model, site, False
        first = inputs.get("input_ids", next(iter(inputs.values())))
        self.input = weakref.ref(first)
        self.shape, self.listed = tuple(first.shape), listed_samples(given)
        is_ids = not first.is_floating_point()
        self.tokens = first.numel() if is_ids and first.ndim == 2 else None
        mask = inputs.get("attention_mask") if self.tokens else None
        self.mask = mask if mask is not None and mask.shape == first.shape else None
        self.may_be_positions = is_ids and first.ndim == 1

    def use(self, *_: object) -> None:
        self.is_used = True


class Feeding:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self.passes: list[Pass] = []  # of the step under way
        self.last_count: Count = lambda: (None, None)
        self.takes_the_least = False  # where models feed each other, as a GAN's do
        self.before: list[Callable[[Any, Any, Any], None]] = []  # each pass that may train
        self.wrappers: list[Callable[..., Any]] = []  # of each pass, which they are given first
        self._inside = threading.local()
        self._time_first: set[int] = set()  # the models whose batch is their input's second axis
        self._sites: set[object] = set()
        self._trains: set[int] = set()  # the models that have been seen in training mode
        self._evaluated_in: dict[int, int] = {}  # by model, the step
        self._made: dict[int, Any] = {}  # by model, the memory of its last output

    def watch(self) -> None:
        """A global hook would slow every layer, and make torch.compile trace it."""
        torch, inside = self._torch, self._inside
        is_compiling, plain_call = torch.compiler.is_compiling, torch.nn.Module.__call__
        outermost, learn, trains = self._outermost, self._learn_layout, self._trains

        @wraps(plain_call)
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return plain_call(module, *args, **kwargs)
            if getattr(inside, "model", None) is None:
                if id(module) in trains or next(module.parameters(), None) is not None:
                    return outermost(module, partial(plain_call, module), args, kwargs)
            elif not stopwatch.steps:
                learn(module, args)
            return plain_call(module, *args, **kwargs)

        torch.nn.Module.__call__ = call

        @around(torch, "compile")
        def _(original: Any, model: Any = None, **options: Any) -> Any:
            compiled = original(model, **options)
            if model is None or isinstance(compiled, torch.nn.Module | type):
                return compiled

            @wraps(compiled)
            def function(*args: Any, **kwargs: Any) -> Any:
                if is_compiling() or getattr(inside, "model", None) is not None:
                    return compiled(*args, **kwargs)
                return outermost(compiled, compiled, args, kwargs)

            return function

    def count_of_step(self) -> Count:
        passes, self.passes = self.passes, []
        self._sites.update(each.site for each in passes if each.is_used)
        self.last_count = partial(self._count, passes)
        return self.last_count

    def has_an_unfinished_pass(self) -> bool:
        return any(not each.is_used and each.site in self._sites for each in self.passes[-1:])

    def _outermost(self, model: Any, call: Any, args: Any, kwargs: Any) -> Any:
        key, learns = id(model), self._torch.is_grad_enabled()
        if is_training := getattr(model, "training", True):
            self._trains.add(key)
        if not learns or (not is_training and key in self._trains):
            # A teacher, or a metric of every batch, is a part of the step.
            if self._evaluated_in.get(key, -2) < stopwatch.steps - 1:
                stopwatch.suspend()
            self._evaluated_in[key] = stopwatch.steps
        fed = None
        if learns:
            stopwatch.begin_first_step()
            for observe in self.before:
                observe(model, args, kwargs)
            fed = self._fed(key, args, kwargs)
        for wrapper in self.wrappers:
            call = partial(wrapper, call)
        self._inside.model, self._inside.shape = key, fed and fed.shape
        try:
            result = call(*args, **kwargs)
        finally:
            self._inside.model = None
        if fed or self.takes_the_least:
            self._follow(key, fed, result)
        return result

    def _fed(self, model: int, args: Any, kwargs: Any) -> Pass | None:
        found = (
            pair
            for pair in arrays_in((*args, kwargs) if kwargs else args)
            if self._torch.is_tensor(pair[1])
        )
        inputs: dict[str, Any] = {}
        for name, tensor in found:
            if tensor.ndim and not tensor.is_nested:
                inputs.setdefault(name, tensor)
        if not inputs or len(self.passes) >= _MOST_PASSES:
            graphs = args and listed_samples(args[0])
            if not graphs or len(self.passes) >= _MOST_PASSES:
                return None
            inputs = {"": self._torch.empty(graphs)}
        caller = sys._getframe(3)
        fed = Pass(model, (caller.f_code, caller.f_lasti), args[0] if args else None, inputs)
        first = fed.input()
        if first is None or first.grad_fn is not None or self._is_made(first):
            return None
        earlier = next((each for each in self.passes[:-9:-1] if each.model == model), None)
        if earlier and not earlier.is_used and earlier.input() is first:
            return earlier  # a second look at the same batch
        self.passes.append(fed)
        return fed

    def _follow(self, model: int, fed: Pass | None, result: Any) -> None:
        tensors = (each for _, each in arrays_in(result) if self._torch.is_tensor(each))
        outputs = list(islice(tensors, _MOST_OUTPUTS))
        for output in outputs if fed else ():
            if fed and output.grad_fn is not None:
                output.grad_fn.register_prehook(fed.use)
        if self.takes_the_least and outputs:
            with suppress(RuntimeError):  # it has no storage of its own
                self._made[model] = weakref.ref(outputs[0].untyped_storage())

    def _is_made(self, tensor: Any) -> bool:
        with suppress(RuntimeError):
            return any(made() is tensor.untyped_storage() for made in self._made.values())
        return False

    def _learn_layout(self, module: Any, args: Any) -> None:
        """From a layer that says which of its axes is the batch."""
        shape, first = self._inside.shape, getattr(module, "batch_first", None)
        if not (shape and len(shape) > 1 and isinstance(first, bool) and args):
            return
        inner = getattr(args[0], "shape", ())
        if len(inner) == 3 and shape[0] != inner[0 if first else 1] == shape[1]:
            self._time_first.add(self._inside.model)

    def _count(self, passes: list[Pass]) -> tuple[float | None, float | None]:
        passes = [each for each in passes if each.is_used] or passes
        passes = [each for each in passes if not each.may_be_positions] or passes
        samples: Counter[int] = Counter()
        for each in passes:
            axis = each.model in self._time_first and len(each.shape) > 1
            samples[each.model] += each.listed or each.shape[axis]
        if not samples:
            return None, None
        model = min(samples, key=samples.__getitem__) if self.takes_the_least else passes[0].model
        own = [each for each in passes if each.model == model]
        tokens = [each.tokens if each.mask is None else each.mask.count_nonzero() for each in own]
        return samples[model], sum(map(int, tokens)) if own[0].tokens else None  # type: ignore[arg-type]
