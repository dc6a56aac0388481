"""Recording the batches, losses, gradients and updates of a PyTorch script's first steps."""

import gc
import re
import weakref
from collections import Counter
from functools import partial
from typing import Any

from trainmark.watcher.batches import Timed, arrays_in, samples_in
from trainmark.watcher.channel import settings
from trainmark.watcher.equal_terms import equalize_pytorch, generator_states
from trainmark.watcher.feeding import Feeding
from trainmark.watcher.first_steps import MOST_ROWS, SAMPLED, FirstSteps, stride_for
from trainmark.watcher.patching import around
from trainmark.watcher.stopwatch import Count

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|_\w+_wrapped_module|_forward_module)\.")
_MODAL = re.compile(r"Drop|BatchNorm|StochasticDepth")
_LOSSES = ("cross_entropy", "nll_loss", "mse_loss", "l1_loss", "binary_cross_entropy_with_logits")
_SETTINGS = ("lr", "betas", "eps", "weight_decay", "momentum", "nesterov", "amsgrad", "maximize")
_COARSEST_FIRST = ("bfloat16", "float16", "tf32", "float32")
# Where a gradient is below this share of its tensor's usual size, its sign is rounding.
_FAINT = 0.01
_SAFE_LOSS_SCALE = 1024.0  # a scaler skips the first updates while it finds its own


class Recorder:
    def __init__(self, torch: Any, feeding: Feeding) -> None:
        self._torch, self._feeding = torch, feeding
        self._steps = FirstSteps(partial(torch.tensor, dtype=torch.float64, device="cpu"))
        self._found = self._steps.found
        self._found |= {"unclipped": [], "draws_in_model": [], "draws_between": [], "modes": {}}
        self._weights: dict[int, Any] = {}
        self._pending: dict[int, tuple[Any, Any]] = {}  # by weight, its values and gradient
        self._loss_scale, self._in_model = 1.0, False
        self._generators: list[int] | None = None
        self._loaded: Any = weakref.WeakKeyDictionary()  # by iterator, its first batches
        self._last_loaded: list[Any] = []
        self._models: dict[int, int] = {}
        equalize_pytorch(torch)
        feeding.before.append(self._on_pass)
        around(torch.autograd, "backward")(self._on_backward)
        around(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__")(self._on_batch)
        around(torch.nn.utils, "clip_grad_norm_")(self._on_clipping)
        around(torch.amp.autocast, "__init__")(self._on_autocast)
        around(torch.amp.GradScaler, "scale")(self._on_scaling)
        for loss in _LOSSES:
            around(torch.nn.functional, loss)(self._on_loss)

    def before_update(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        """A closure makes the gradients only once the optimizer calls it."""
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if not callable(closure):
            return self._take_gradients(optimizer)

        def recorded() -> Any:
            loss = closure()
            if not self._pending:
                self._take_gradients(optimizer)
            return loss

        self._pending = {}
        return (
            (args, kwargs | {"closure": recorded})
            if "closure" in kwargs
            else ((args[0], recorded, *args[2:]), kwargs)
        )

    def after_update(self) -> None:
        for key, (before, gradient) in self._pending.items():
            weight, own = self._weights[key], self._steps.parameters[key]
            change, size = self._sample(weight) - before, gradient.abs()
            if size.any():
                change *= size / (size + _FAINT * size.square().mean().sqrt())
            own["updates"].append(self._steps.sketch(change, weight.numel()))
        self._pending = {}

    def end_step(self, count: Count) -> None:
        self._steps.end_step(count()[0])

    def _take_gradients(self, optimizer: Any) -> None:
        self._meet_the_models()
        scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer divides by it itself
        self._pending = {}
        for group in optimizer.param_groups:
            stated = {name: group[name] for name in _SETTINGS if name in group}
            betas = {f"beta{n}": b for n, b in enumerate(stated.pop("betas", ()), 1)}
            numbers = {k: float(v) for k, v in (stated | betas).items() if _is_number(v)}
            for weight in group["params"]:
                self._take_gradient(weight, 1.0 if scale is None else float(scale), numbers)

    def _take_gradient(self, weight: Any, scale: float, stated: dict[str, float]) -> None:
        key = id(weight)
        if key not in self._weights:
            self._add(weight, f"parameter {len(self._weights) + 1}")
        own = self._steps.parameters[key]
        for series in ("norms", "gradients", "settings"):
            del own[series][len(own["updates"]) :]
        whole = self._torch.zeros(()) if weight.grad is None else self._whole(weight.grad)
        values = self._sample(weight)
        gradient = self._sample(whole) / scale if whole.shape == weight.shape else values * 0
        own["norms"].append(float(self._torch.linalg.vector_norm(whole.float())) / scale)
        own["gradients"].append(self._steps.sketch(gradient, weight.numel()))
        own["settings"].append(stated)
        self._pending[key] = values, gradient

    def _meet_the_models(self) -> None:
        """Each weight is named by the largest module that holds it."""
        if self._weights:
            return
        torch = self._torch
        modules = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
        modules = [each for each in modules if "_modules" in vars(each)]
        inner = {id(child) for module in modules for child in module.children()}
        roots = [
            m for m in modules if id(m) not in inner and next(m.parameters(), None) is not None
        ]
        roots.sort(key=lambda root: -sum(w.numel() for w in root.parameters() if w.requires_grad))
        kinds: Counter[str] = Counter()
        for root in roots:
            named = [(n, w) for n, w in root.named_parameters() if id(w) not in self._weights]
            prefix = f"{type(root).__name__}{kinds[type(root).__name__] or ''}." if kinds else ""
            kinds[type(root).__name__] += 1
            for name, weight in named:
                if not (weight.is_meta or torch.nn.parameter.is_lazy(weight)):
                    self._add(weight, prefix + _WRAPPERS.sub("", name))
            for name, module in root.named_modules() if named else ():
                if getattr(module, "p", 1) != 0 and _MODAL.search(type(module).__name__):
                    self._found["modes"][prefix + _WRAPPERS.sub("", name)] = module.training
        if torch.cuda.is_initialized():
            convolves = any(weight.ndim > 2 for weight in self._weights.values())
            if torch.backends.cuda.matmul.allow_tf32 or convolves:
                self._note_precision("tf32")

    def _add(self, weight: Any, name: str) -> None:
        self._weights[id(weight)] = weight
        self._steps.add_parameter(id(weight), name, weight.shape, self._sample(weight))
        self._note_precision(weight.dtype)
        if (nudge := settings().nudge) and weight.is_floating_point() and weight.ndim:
            values = getattr(weight, "_local_tensor", weight).data
            values[..., ::2] *= 1 + nudge
            values[..., 1::2] *= 1 - nudge

    def _on_pass(self, model: Any, args: Any, kwargs: Any) -> None:
        if not self._weights:
            self._meet_the_models()
            for number, batch in enumerate(self._last_loaded[:1]):
                self._found["loaded"] = samples_in(batch) if number == 0 else None
        if not self._in_model:
            self._note_draws("draws_between")
            self._in_model = True
        for number, (name, tensor) in enumerate(arrays_in((*args, kwargs)), 1):
            if self._torch.is_tensor(tensor) and tensor.grad_fn is None:
                order = self._models.setdefault(id(model), len(self._models))
                self._add_rows("fed", (name or f"input {number}") + "'" * order, tensor)
        for batch in self._last_loaded:
            for number, (_, tensor) in enumerate(arrays_in(batch)):
                self._add_rows("seen", f"loaded {number}", tensor)
        self._last_loaded.clear()

    def _on_batch(self, original: Any, batches: Any) -> Any:
        batch = original(batches)
        self._last_loaded = self._loaded.setdefault(batches, [])
        if len(self._last_loaded) < 2:  # an evaluation's are never taken
            self._last_loaded.append(batch)
        return batch

    def _on_loss(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        torch = self._torch
        if not torch.compiler.is_compiling() and torch.is_grad_enabled() and len(args) > 1:
            self._add_rows("seen", "targets", args[1])
        return original(*args, **kwargs)

    def _on_backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if len(self._found["steps"]) == 1 and not self._steps.step["losses"]:
            kept = (w.grad for w in self._weights.values() if w.is_leaf and w.grad is not None)
            self._found["keeps_gradients"] = any(bool(self._whole(each).any()) for each in kept)
        if self._feeding.takes_the_least:  # each model's are cleared in its own time
            self._found["keeps_gradients"] = None
        if self._in_model and self._torch.is_tensor(tensors) and tensors.numel() == 1:
            self._steps.step["losses"].append(float(self._whole(tensors)) / self._loss_scale)
        if self._in_model:
            self._note_draws("draws_in_model")
        self._in_model = False
        result = original(tensors, *args, **kwargs)
        for weight in () if Timed.expects_updates else self._weights.values():
            self._take_gradient(weight, 1.0, {})
        return result

    def _on_clipping(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Clipping would hide that all gradients are too large."""
        norm = original(*args, **kwargs)
        if not self._torch.compiler.is_compiling():
            self._found["unclipped"].append(float(self._whole(norm)))
        return norm

    def _on_autocast(self, original: Any, autocast: Any, *args: Any, **kwargs: Any) -> None:
        original(autocast, *args, **kwargs)
        if autocast._enabled:
            self._note_precision(autocast.fast_dtype)

    def _on_scaling(self, original: Any, scaler: Any, outputs: Any) -> Any:
        scaler._init_scale = min(getattr(scaler, "_init_scale", 1.0), _SAFE_LOSS_SCALE)
        scaled = original(scaler, outputs)
        self._loss_scale = scaler.get_scale()
        return scaled

    def _note_precision(self, kind: object) -> None:
        if (name := str(kind).removeprefix("torch.")) in _COARSEST_FIRST:
            self._found["precision"] = min(
                name, self._found["precision"], key=_COARSEST_FIRST.index
            )

    def _note_draws(self, where: str) -> None:
        before, self._generators = self._generators, generator_states(self._torch)
        pairs = zip(before or (), self._generators, strict=False)
        self._found[where] += [hash(pair) for pair in pairs if pair[0] != pair[1]]

    def _add_rows(self, kind: str, name: str, tensor: Any) -> None:
        torch = self._torch
        if not torch.is_tensor(tensor) or tensor.layout != torch.strided or tensor.is_nested:
            return
        if tensor.ndim and tensor.numel() and not tensor.is_complex():
            rows = self._whole(tensor)[:MOST_ROWS].reshape(min(len(tensor), MOST_ROWS), -1).cpu()
            if rows.is_floating_point():
                if kind == "fed":
                    self._steps.step["sizes"][name] = float(rows.float().square().mean().sqrt())
                rows = rows.bfloat16().nan_to_num()  # so that a cast to it changes nothing
            self._steps.add_rows(kind, name, rows)

    def _whole(self, tensor: Any) -> Any:
        tensor = tensor.detach()
        tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        return tensor.to_dense() if tensor.is_sparse else tensor

    def _sample(self, tensor: Any) -> Any:
        flat = self._whole(tensor).reshape(-1)
        flat = flat[:: stride_for(len(flat), SAMPLED)].cpu()
        return (flat.real if flat.is_complex() else flat).to(self._torch.float64, copy=True)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0
