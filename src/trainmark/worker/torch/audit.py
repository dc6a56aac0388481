"""What PyTorch can tell of how a module was trained, and the module's fingerprint."""

import importlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from trainmark.networks.native.parts import in_keras_layout
from trainmark.records.record import Evidence, Fingerprint, Nudged
from trainmark.worker.observe import fingerprint
from trainmark.worker.observe.evidence import GRAPHED
from trainmark.worker.torch.devices import Place
from trainmark.worker.torch.modes import dropout_rates, is_batch_norm, without_dropout
from trainmark.worker.torch.shards import is_sharded, local, own_rows
from trainmark.worker.torch.step import generators, held_here, restore, whole
from trainmark.worker.torch.techniques import blocks_of
from trainmark.worker.torch.trainer import Trainer
from trainmark.worker.workload import State


def trainable_weights(model: Any) -> dict[str, Any]:
    named = model.named_parameters()
    return {name: each.data.cpu() for name, each in named if each.requires_grad}


def before_rounding(initial: State, model: Any, unrounded: dict[str, Any]) -> State:
    """The same state, as restoring it rounds the weights again, but a better start for nudges.

    If rounding has flipped a ReLU, nudges of the rounded weights may all leave it flipped, and so
    hide what rounding did. Under batch norm, where the audit has few samples, one ReLU weighs much.
    """
    state = list(initial)
    trainable = (pair for pair in model.named_parameters() if pair[1].requires_grad)
    for number, (name, parameter) in enumerate(trainable):
        if (exact := unrounded.get(name)) is not None and exact.dtype == torch.float32:
            exact = exact[own_rows(parameter)].clone() if is_sharded(parameter) else exact
            # A lazy layer makes its weights later, and others may set them from the first batch.
            if exact.layout == torch.strided and np.array_equal(
                whole(exact.bfloat16()), state[number]
            ):
                state[number] = exact.numpy()
    return state


def take_fingerprint(trainer: Trainer, initial: State) -> Fingerprint | None:
    """None if the model draws random numbers that cannot be turned off."""
    place, model, step = trainer.place, trainer.objective.model, trainer.step
    spec = place.spec
    normalizes = any(map(is_batch_norm, model.modules()))
    shares = place.size * spec.cell.accumulate
    indices = fingerprint.audit_batch(spec.cell.batch, shares, normalizes)

    def laid_out(arrays: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        return arrays if spec.network.is_the_users else in_keras_layout(model, arrays)

    def passes(nudge_seed: int | None, random_seed: int = 0) -> Nudged:
        restore(trainer.objective, step, place, initial)
        random = np.random.default_rng(nudge_seed)
        for parameter, weights in zip(step.parameters, initial, strict=False):
            if nudge_seed is not None:
                nudged = fingerprint.nudged(weights, spec.cell.precision, random)
                local(parameter).copy_(torch.from_numpy(nudged))
        torch.manual_seed(random_seed)
        loss, gradients = _loss_and_gradients(trainer, indices[None])
        found = fingerprint.step_of(loss, laid_out(gradients))
        step.forget_gradients()
        return found

    with without_dropout(model):
        steps = [passes(seed) for seed in fingerprint.nudge_seeds(spec.cell.precision)]
        if _has_drawn(trainer) and not np.isclose(passes(None, 1).loss, steps[0].loss, 1e-6):
            return None
    restore(trainer.objective, step, place, initial)
    weights = fingerprint.sketch(laid_out(map(whole, step.parameters)))
    return fingerprint.fingerprint_of(spec, indices, weights, steps)


def _loss_and_gradients(trainer: Trainer, window: np.ndarray) -> tuple[float, Iterator[np.ndarray]]:
    """The gradients are gathered one at a time, as they are asked for."""
    step, weights = trainer.step, trainer.batches.weights(window)[0]
    [(chunk, _)] = trainer.batches.chunks([window])
    for _ in range(fingerprint.MOST_LOSS_SCALE_HALVINGS):
        kept: list[Any] = []
        step.forget_gradients()
        batches = trainer.micro_batches(chunk, trainer.batches.own_widths(window))
        step.passes(batches, weights.tolist(), kept)
        scale = step.scaler.get_scale() if step.scaler else 1.0
        own = (local(each.grad) for each in step.parameters if each.grad is not None)
        overflows = step.scaler and not all(np.isfinite(whole(each)).all() for each in own)
        if not (step.scaler and trainer.place.largest_on_any_rank([bool(overflows)])[0]):
            break
        step.scaler.update(scale / 2)
    gradients = (
        np.zeros(each.shape) if each.grad is None else whole(each.grad) / scale
        for each in step.parameters
    )
    loss = weights @ [float(loss) for loss, _ in kept]
    return float(trainer.place.gathered([loss]).mean()), gradients


def _has_drawn(trainer: Trainer) -> bool:
    after = [each.get_rng_state() for each in generators(trainer.place)]
    torch.manual_seed(0)
    before = [each.get_rng_state() for each in generators(trainer.place)]
    drew = not all(map(torch.equal, before, after))
    return bool(trainer.place.largest_on_any_rank([drew])[0])


def compiler_counts() -> tuple[int, int]:
    """The graphs that torch.compile has made in this process, and the breaks between them."""
    if not (utils := sys.modules.get("torch._dynamo.utils")):
        return 0, 0
    return utils.counters["stats"]["unique_graphs"], sum(utils.counters["graph_break"].values())


def cuda_graphs(place: Place) -> bool | None:
    """By the compiler's own count of the graphs that it gave up. The profile has the last word."""
    if not place.spec.cell.jit:
        return None
    is_asked = place.accelerator and place.spec.cell.compile_mode in GRAPHED
    counters = importlib.import_module("torch._dynamo.utils").counters
    return bool(is_asked) and not counters["inductor"]["cudagraph_skips"]


def of_the_ranks(trainer: Trainer, known: Evidence) -> Evidence:
    place, parameters = trainer.place, trainer.step.parameters
    held = sum(map(held_here, parameters)) / sum(each.numel() for each in parameters)
    types: Counter[str] = Counter()
    for each in trainer.objective.model.parameters():  # frozen ones too
        types[str(each.dtype).removeprefix("torch.")] += each.numel()
    known = replace(
        known,
        parameter_shares=[round(float(share), 3) for share in place.gathered([held])[:, 0]],
        parameter_type="+".join(name for name, _ in types.most_common()),
        replica_masks="none",
    )
    if place.size == 1:
        return known
    sums = place.gathered([whole(each).sum(dtype=np.float64) for each in parameters])
    randomness = place.gathered(generators(place)[-1].get_rng_state().numpy())
    masks = "different" if len(np.unique(randomness, axis=0)) == place.size else "same"
    return replace(
        known,
        replicas_agree=bool(np.allclose(sums, sums[0], rtol=1e-9, atol=0, equal_nan=True)),
        replica_masks=masks if dropout_rates(trainer.objective.model) else "none",
    )


def of_a_step(trainer: Trainer, known: Evidence, take_a_step: Callable[[], object]) -> Evidence:
    """Hooks would make a compiled model compile again, so its recomputation is not watched."""
    place, step, forward = trainer.place, trainer.step, trainer.step.forward
    rows: list[int] = []
    calls: Counter[Any] = Counter()
    blocks = [] if place.spec.cell.jit else blocks_of(trainer.objective.model)

    def counting(*batch: Any) -> Any:
        rows.append(len(batch[0]))
        outputs = forward(*batch)
        calls.clear()  # what remains is called by the backward pass
        return outputs

    hooks = [
        layer.register_forward_pre_hook(lambda *_, block=block: calls.update([block]))
        for block in blocks
        for layer in block.children()
    ]
    step.forward = counting
    try:
        take_a_step()
    finally:
        step.forward = forward
        for hook in hooks:
            hook.remove()
    return replace(
        known,
        cuda_graphs=cuda_graphs(place),
        micro_batches=len(rows),
        replica_batches=place.gathered([sum(rows)])[:, 0].tolist(),
        recomputed_blocks=None if place.spec.cell.jit else len(calls),
    )
