"""One training step: the passes over its micro-batches, and the update."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from trainmark.spec.run import Optimizer
from trainmark.worker.torch.calling import Tensor
from trainmark.worker.torch.devices import Place

Batch = Sequence[Tensor]


class Step:
    def __init__(self, place: Place, parameters: list[Any], reducer: Any, forward: Any) -> None:
        spec = place.spec
        self.parameters, self.reducer, self.forward = parameters, reducer, forward
        self.settings, self.total_steps = spec.training.optimizer, spec.total_steps
        self.optimizer = _optimizer(self.settings, parameters)
        scales = spec.cell.precision == "mixed_float16"
        self.scaler = torch.amp.GradScaler(place.device.type) if scales else None
        # A CUDA graph writes each step's results over the last.
        self.is_graphed = spec.cell.compile_mode in ("reduce-overhead", "max-autotune")
        self.number = 0
        self.set_rate(self.settings.learning_rate)

    def set_rate(self, rate: float) -> None:
        self.rate = rate
        if self.optimizer:
            self.optimizer.param_groups[0]["lr"] = rate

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
        optimizer, settings, scaler = self.optimizer, self.settings, self.scaler
        if optimizer:
            if settings.changes_by_step:
                factor = settings.factor(self.number, self.total_steps)
                optimizer.param_groups[0]["lr"] = self.rate * factor
            if settings.clip_norm:
                if scaler:
                    scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(self.parameters, settings.clip_norm)
            if scaler:
                scaler.step(optimizer)
                scaler.update()
            else:
                optimizer.step()
        self.forget_gradients()
        self.number += 1

    def forget_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


def _optimizer(settings: Optimizer, parameters: list[Any]) -> Any:
    """It has its state from the start, so that every checkpoint holds the same arrays."""
    if settings.name == "none":
        return None
    kinds = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
    # The fused SGD does not take sharded tensors.
    is_sharded_sgd = settings.name == "sgd" and hasattr(parameters[0], "placements")
    optimizer = kinds[settings.name](
        parameters,
        lr=0.0,
        weight_decay=settings.weight_decay,
        fused=(all(each.is_floating_point() for each in parameters) and not is_sharded_sgd) or None,
        **{"momentum": settings.momentum} if settings.name == "sgd" else {},
    )
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.zero_()
    return optimizer
