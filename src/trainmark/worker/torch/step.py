"""One training step, and all the state that it changes."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainmark.spec.run import Optimizer
from trainmark.worker.torch.calling import Tensor
from trainmark.worker.torch.devices import Place
from trainmark.worker.torch.modes import statistics
from trainmark.worker.torch.objective import Objective
from trainmark.worker.torch.shards import is_sharded, load_shards, local, own_rows, save_shards
from trainmark.worker.workload import State

Batch = Sequence[Tensor]
_WAYS: dict[str | None, dict[str, Any]] = {
    "fused": {"fused": True},
    "foreach": {"foreach": True},
    "loop": {"foreach": False, "fused": False},
}


@dataclass(frozen=True)
class Trained:
    """A model's trainable parameters, by name."""

    parameters: dict[str, Any]
    sparse: Collection[str] = ()  # in their gradients
    undecayed: Collection[str] = ()


class Step:
    def __init__(self, place: Place, trained: Trained, reducer: Any, forward: Any) -> None:
        spec, parameters = place.spec, list(trained.parameters.values())
        self.parameters, self.reducer, self.forward = parameters, reducer, forward
        self.settings, self.total_steps = spec.training.optimizer, spec.total_steps
        self.optimizers, self.has_sparse = _optimizers(self.settings, trained), bool(trained.sparse)
        self.groups = [group for each in self.optimizers for group in each.param_groups]
        scales = spec.cell.precision == "mixed_float16"
        self.scaler = torch.amp.GradScaler(place.device.type) if scales else None
        # A CUDA graph writes each step's results over the last.
        self.is_graphed = spec.cell.compile_mode in ("reduce-overhead", "max-autotune")
        self.number = 0
        self.set_rate(self.settings.learning_rate)

    def set_rate(self, rate: float) -> None:
        self.rate = rate
        for group in self.groups:
            group["lr"] = rate

    def passes(
        self, batches: Sequence[Batch], weights: Sequence[float], kept: list[tuple[Tensor, Tensor]]
    ) -> None:
        """Add up the gradients, and keep each micro-batch's loss and outputs."""
        if self.is_graphed:
            torch.compiler.cudagraph_mark_step_begin()
        for number, (batch, weight) in enumerate(zip(batches, weights, strict=True), start=1):
            with self._reducing(number == len(batches)):
                loss, outputs = self.forward(*batch)
                share = loss if weight == 1 else loss * weight
                (self.scaler.scale(share) if self.scaler else share).backward()
            if self.is_graphed:
                loss, outputs = loss.clone(), None if outputs is None else outputs.clone()
            kept.append((loss.detach(), outputs))

    def _reducing(self, is_last: bool) -> Any:
        """DDP waits for the last micro-batch. FSDP reduces each, to keep its gradients sharded."""
        can_wait = not is_last and hasattr(self.reducer, "no_sync")
        return self.reducer.no_sync() if can_wait else nullcontext()

    def update(self) -> None:
        settings, scaler = self.settings, self.scaler
        if settings.changes_by_step:
            for group in self.groups:
                group["lr"] = self.rate * settings.factor(self.number, self.total_steps)
        if settings.clip_norm and self.optimizers:
            self._clip(settings.clip_norm)
        for optimizer in self.optimizers:
            if scaler:
                scaler.step(optimizer)
            else:
                optimizer.step()
        if scaler and self.optimizers:
            scaler.update()
        self.forget_gradients()
        self.number += 1

    def _clip(self, most: float) -> None:
        for optimizer in self.optimizers if self.scaler else ():
            self.scaler.unscale_(optimizer)  # type: ignore[union-attr]
        if not self.has_sparse:
            torch.nn.utils.clip_grad_norm_(self.parameters, most)
            return
        gradients = [each.grad for each in self.parameters if each.grad is not None]
        values = [each.coalesce().values() if each.is_sparse else each for each in gradients]
        factor = (most / (torch.nn.utils.get_total_norm(values) + 1e-6)).clamp(max=1.0)
        for gradient in gradients:
            gradient.mul_(factor)

    def forget_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


def _optimizers(settings: Optimizer, trained: Trained) -> list[Any]:
    """Sparse gradients need one of their own, and cannot take weight decay."""
    if settings.name == "none":
        return []
    dense: dict[float, list[Any]] = {}
    for name, parameter in trained.parameters.items():
        if name not in trained.sparse:
            decay = 0.0 if name in trained.undecayed else settings.weight_decay
            dense.setdefault(decay, []).append(parameter)
    sparse = [each for name, each in trained.parameters.items() if name in trained.sparse]
    kinds = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
    is_sgd, optimizers = settings.name == "sgd", []
    momentum = {"momentum": settings.momentum} if is_sgd else {}
    if dense:
        every = [each for group in dense.values() for each in group]
        # The fused SGD does not take sharded tensors.
        is_sharded_sgd = is_sgd and hasattr(every[0], "placements")
        fused = (all(each.is_floating_point() for each in every) and not is_sharded_sgd) or None
        way = _WAYS.get(settings.implementation, {"fused": fused})
        groups = [{"params": group, "weight_decay": decay} for decay, group in dense.items()]
        optimizers.append(_with_state(kinds[settings.name](groups, **way, **momentum)))
    if sparse:
        kind = torch.optim.SGD if is_sgd else torch.optim.SparseAdam
        optimizers.append(_with_state(kind(sparse, **momentum), is_sparse=not is_sgd))
    return optimizers


def _with_state(optimizer: Any, is_sparse: bool = False) -> Any:
    """It has its state from the start, so that every checkpoint holds the same arrays."""
    for group in optimizer.param_groups:
        group["lr"] = 0.0
        for parameter in group["params"]:
            zeros = torch.zeros_like(parameter)
            parameter.grad = zeros.to_sparse(1) if is_sparse else zeros
    optimizer.step()
    optimizer.zero_grad()
    for state in optimizer.state.values():
        for name, value in state.items():
            state[name] = value.zero_() if torch.is_tensor(value) else 0
    return optimizer


def whole(tensor: Tensor) -> np.ndarray:
    """Every rank must ask, if the tensor is sharded."""
    tensor = (tensor.full_tensor() if is_sharded(tensor) else tensor).detach()
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype  # NumPy has none
    return np.asarray(tensor.to("cpu", dtype, copy=True).numpy())


def held_here(tensor: Tensor) -> int:
    return int(local(tensor).numel())


def _tensors(model: Any, step: Step) -> list[Tensor]:
    """The trainable parameters come first."""
    of_optimizer = (each for state in _states(step) for each in state.values())
    return [*step.parameters, *statistics(model).values(), *filter(torch.is_tensor, of_optimizer)]


def _states(step: Step) -> list[dict[str, Any]]:
    states = {p: state for each in step.optimizers for p, state in each.state.items()}
    return [states.get(parameter, {}) for parameter in step.parameters]


def _counters(objective: Objective, step: Step) -> list[tuple[dict[str, Any], str]]:
    """Where steps are counted in Python, as SparseAdam and some models do."""
    of_optimizer = [(s, "step") for s in _states(step) if isinstance(s.get("step"), int)]
    return [*of_optimizer, *((vars(part), name) for part, name in objective.counters)]


def generators(place: Place) -> list[Any]:
    return [torch, torch.cuda] if place.accelerator else [torch]


def snapshot(objective: Objective, step: Step, place: Place) -> State:
    """Of a sharded tensor, it holds this rank's part."""
    return [
        *map(_own_copy, _tensors(objective.model, step)),
        *_rest(objective, step, place),
    ]


def _own_copy(tensor: Tensor) -> np.ndarray:
    """An optimizer's first state is zeros, and twice the size of the weights."""
    own = local(tensor)
    if is_sharded(tensor) and not own.any():
        return np.lib.stride_tricks.as_strided(np.zeros(1, np.float32), own.shape, [0] * own.ndim)
    return whole(own)


def to_checkpoint(objective: Objective, step: Step, place: Place, shards: Path) -> State:
    if any(map(is_sharded, tensors := _tensors(objective.model, step))):
        save_shards(tensors, shards)
    arrays = (np.zeros(0) if is_sharded(each) else whole(each) for each in tensors)
    return [*arrays, *_rest(objective, step, place)]


def from_checkpoint(objective: Objective, step: Step, state: State, shards: Path) -> State:
    """Earlier versions stored sharded tensors whole."""
    tensors, state = _tensors(objective.model, step), list(state)
    sharded = {number: each for number, each in enumerate(tensors) if is_sharded(each)}
    if is_in_shards := bool(sharded) and not any(state[number].size for number in sharded):
        load_shards(tensors, shards)
    for number, tensor in sharded.items():
        if is_in_shards:
            state[number] = whole(local(tensor))
        elif state[number].shape == tensor.shape:
            state[number] = state[number][own_rows(tensor)].copy()
    return state


def _rest(objective: Objective, step: Step, place: Place) -> State:
    scaler = step.scaler.state_dict() if step.scaler else {}
    counts = [step.number, scaler.get("scale", 0), scaler.get("_growth_tracker", 0)]
    counters = np.array([*counts, *(held[name] for held, name in _counters(objective, step))])
    randomness = [place.gathered(each.get_rng_state().numpy()) for each in generators(place)]
    return [counters, *randomness]


def restore(objective: Objective, step: Step, place: Place, state: State) -> None:
    tensors = _tensors(objective.model, step)
    for tensor, array in zip(tensors, state, strict=False):
        local(tensor).copy_(torch.from_numpy(array))
    (number, scale, since_growth, *steps), *randomness = state[len(tensors) :]
    step.number = int(number)
    for (held, name), count in zip(_counters(objective, step), steps, strict=True):
        held[name] = int(count) if isinstance(held[name], int) and count % 1 == 0 else float(count)
    if step.scaler:
        counts = {"scale": float(scale), "_growth_tracker": int(since_growth)}
        step.scaler.load_state_dict(step.scaler.state_dict() | counts)
    for generator, of_ranks in zip(generators(place), randomness, strict=True):
        generator.set_rng_state(torch.tensor(of_ranks[place.world.rank]))
