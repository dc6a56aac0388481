"""All that training changes, as whole arrays, however the ranks share them."""

from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from trainmark.worker.torch.calling import Tensor
from trainmark.worker.torch.devices import Place
from trainmark.worker.torch.modes import statistics
from trainmark.worker.torch.objective import Objective
from trainmark.worker.torch.step import Step
from trainmark.worker.workload import State


def whole(tensor: Tensor) -> np.ndarray:
    """Every rank must ask, if the tensor is sharded."""
    tensor = (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype  # NumPy has none
    return np.asarray(tensor.to("cpu", dtype, copy=True).numpy())


def held_here(tensor: Tensor) -> int:
    return int((tensor.to_local() if isinstance(tensor, DTensor) else tensor).numel())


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
    scaler = step.scaler.state_dict() if step.scaler else {}
    counts = [step.number, scaler.get("scale", 0), scaler.get("_growth_tracker", 0)]
    counters = np.array([*counts, *(held[name] for held, name in _counters(objective, step))])
    randomness = [place.gathered(each.get_rng_state().numpy()) for each in generators(place)]
    return [*map(whole, _tensors(objective.model, step)), counters, *randomness]


def restore(objective: Objective, step: Step, place: Place, state: State) -> None:
    tensors = _tensors(objective.model, step)
    with torch.no_grad():
        for tensor, array in zip(tensors, state, strict=False):
            value = torch.from_numpy(array)
            if isinstance(tensor, DTensor):
                layout = tensor.device_mesh, tensor.placements
                value = distribute_tensor(value, *layout, src_data_rank=None)
            tensor.copy_(value)
    (number, scale, since_growth, *steps), *randomness = state[len(tensors) :]
    step.number = int(number)
    for (held, name), count in zip(_counters(objective, step), steps, strict=True):
        held[name] = int(count) if isinstance(held[name], int) and count % 1 == 0 else float(count)
    if step.scaler:
        counts = {"scale": float(scale), "_growth_tracker": int(since_growth)}
        step.scaler.load_state_dict(step.scaler.state_dict() | counts)
    for generator, of_ranks in zip(generators(place), randomness, strict=True):
        generator.set_rng_state(torch.tensor(of_ranks[place.world.rank]))
