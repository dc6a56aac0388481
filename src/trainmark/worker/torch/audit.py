"""The fingerprint of a PyTorch module, taken through the very passes that were timed."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from trainmark.networks.native.parts import in_keras_layout
from trainmark.records.record import Fingerprint, Nudged
from trainmark.worker.observe import fingerprint
from trainmark.worker.torch import state
from trainmark.worker.torch.modes import without_dropout
from trainmark.worker.torch.trainer import Trainer
from trainmark.worker.workload import State


def take_fingerprint(trainer: Trainer, initial: State) -> Fingerprint | None:
    """None if the model draws random numbers that cannot be turned off."""
    place, model, step = trainer.place, trainer.objective.model, trainer.step
    spec, trainable = place.spec, len(step.parameters)
    normalizes = any("BatchNorm" in type(layer).__name__ for layer in model.modules())
    shares = place.size * spec.cell.accumulate
    indices = fingerprint.audit_batch(spec.cell.batch, shares, normalizes)

    def laid_out(arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
        return list(arrays if spec.network.is_the_users else in_keras_layout(model, iter(arrays)))

    def passes(nudge_seed: int | None, random_seed: int = 0) -> Nudged:
        weights, random = initial[:trainable], np.random.default_rng(nudge_seed)
        if nudge_seed is not None:
            weights = [fingerprint.nudged(each, spec.cell.precision, random) for each in weights]
        state.restore(trainer.objective, step, place, [*weights, *initial[trainable:]])
        torch.manual_seed(random_seed)
        loss, gradients = _loss_and_gradients(trainer, indices[None])
        return fingerprint.step_of(loss, laid_out(gradients))

    with without_dropout(model):
        steps = [passes(seed) for seed in fingerprint.nudge_seeds(spec.cell.precision)]
        if _has_drawn(trainer) and not np.isclose(passes(None, 1).loss, steps[0].loss, 1e-6):
            return None
    weights = fingerprint.sketch(laid_out(initial[:trainable]))
    return fingerprint.fingerprint_of(spec, indices, weights, steps)


def _loss_and_gradients(trainer: Trainer, window: np.ndarray) -> tuple[float, list[np.ndarray]]:
    step, weights = trainer.step, trainer.batches.weights(window)[0]
    [(chunk, _)] = trainer.batches.chunks([window])
    for _ in range(fingerprint.MOST_LOSS_SCALE_HALVINGS):
        kept: list[Any] = []
        step.passes(trainer.micro_batches(chunk), weights.tolist(), kept)
        scale = step.scaler.get_scale() if step.scaler else 1.0
        gradients = [
            np.zeros(each.shape) if each.grad is None else state.whole(each.grad) / scale
            for each in step.parameters
        ]
        step.forget_gradients()
        if not step.scaler or all(np.isfinite(gradient).all() for gradient in gradients):
            break
        step.scaler.update(scale / 2)
    loss = weights @ [float(loss) for loss, _ in kept]
    return float(trainer.place.gathered([loss]).mean()), gradients


def _has_drawn(trainer: Trainer) -> bool:
    after = [each.get_rng_state() for each in state.generators(trainer.place)]
    torch.manual_seed(0)
    before = [each.get_rng_state() for each in state.generators(trainer.place)]
    drew = not all(map(torch.equal, before, after))
    return bool(trainer.place.largest_on_any_rank([drew])[0])
