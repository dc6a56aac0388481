"""Real training passes before the first step, which show what kind of model this is."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import mean
from typing import Any

import numpy as np
import torch

from trainmark.spec.errors import UserError, counted
from trainmark.worker.torch import flops, sequences, widths
from trainmark.worker.torch.answers import OWN_LOSS
from trainmark.worker.torch.calling import Calling, callings_of
from trainmark.worker.torch.libraries import countable_attention
from trainmark.worker.torch.modes import keeping_state, seed_all
from trainmark.worker.torch.objective import Objective
from trainmark.worker.torch.probing import Batch, Watch, awake, sparing_memory
from trainmark.worker.torch.reading import read
from trainmark.worker.torch.samples import Padding

# The passes over a model that branches on its data, one that branches at random, and one whose
# passes were seen to differ. No more are begun after so many seconds.
_IF_BRANCHING, _IF_RANDOM, _IF_UNEVEN, _PATIENCE_S = 2, 32, 64, 5.0


@dataclass(frozen=True)
class Trial:
    forward_flops: int | None  # a sample
    training_flops: int | None
    output_bytes: int  # that a sample leaves for the metric
    may_leave_unused: bool  # some parameter, in some step
    is_uneven: bool  # the parameters that it uses differ between steps, or chance may make them
    sparse: frozenset[str]  # the parameters that get sparse gradients
    warnings: tuple[str, ...]
    flops_of_terms: np.ndarray | None  # where the micro-batches are trimmed


@dataclass(frozen=True)
class _Pass:
    flops: tuple[int, int]
    is_sparse: dict[str, bool]  # for each parameter that got a gradient
    output_bytes: int
    branches: bool
    is_random: bool


def try_out(
    objective: Objective, batches: Callable[[int], Batch], padding: Padding | None
) -> Trial:
    """It completes the objective, and leaves the model's weights and statistics as they were."""
    spec, batch = objective.spec, batches(0)
    with torch.compiler.set_stance("force_eager"), countable_attention(objective.model):
        callings = working(objective, callings_of(objective.model, spec, padding), batch)
        if not any(parameter.requires_grad for parameter in objective.parameters()):
            raise UserError(f"Network '{spec.cell.network}' has no weights to train.")
        with awake(objective.model), _in_full_precision(objective):
            # The user's own may take only batches of its usual size.
            _experiment(
                objective, callings, [x[:2] for x in batch] if spec.network.library else batch
            )
        with keeping_state(objective) as objective.counters:
            passes, of_terms = _passes(objective, batches), None
            if widths.trims_padding(spec):
                full = [count // len(batch[0]) for count in passes[0].flops]
                of_terms = widths.flops_of_terms(spec, batch, partial(_flops, objective), full)
    seed_all(spec.run_seed)
    rows, used = len(batch[0]), [set(each.is_sparse) for each in passes]
    trainable = {name for name, each in objective.model.named_parameters() if each.requires_grad}
    forward, training = (round(mean(each.flops[at] for each in passes) / rows) for at in (0, 1))
    return Trial(
        forward or None,
        training or None,
        passes[0].output_bytes // rows,
        used[0] != trainable or passes[0].branches or _differ(passes),
        any(each != used[0] for each in used) or (passes[0].is_random and len(passes) < _IF_RANDOM),
        frozenset(name for each in passes for name, sparse in each.is_sparse.items() if sparse),
        tuple(_warnings(objective, trainable.difference(*used), passes[0].branches)),
        of_terms,
    )


def working(objective: Objective, callings: list[Calling], batch: Batch) -> list[Calling]:
    """From the first that the model accepts. This pass also makes any lazy weights."""
    errors = []
    objective.eval()
    # No label is a skipped one yet, as it is not known which the model skips.
    labels = batch[0] if objective.spec.network.task == "classification" else batch[1]
    for number, calling in enumerate(callings):
        objective.calling = replace(calling, settings=objective.network.settings)
        try:
            sparing_memory(partial(objective.answer, labels, *batch[1:]))
        except Exception as error:
            errors.append(error)
        else:
            return [objective.calling, *callings[number + 1 :]]
    raise errors[0]


@contextmanager
def _in_full_precision(objective: Objective) -> Iterator[None]:
    """Small effects would drown in rounding. Weights of a half type may need their autocast."""
    half_type = objective.half_type
    if all(each.element_size() >= 4 for each in objective.parameters()):
        objective.half_type = None
    try:
        yield
    finally:
        objective.half_type = half_type


def _experiment(objective: Objective, callings: list[Calling], batch: Batch) -> None:
    network = objective.spec.network
    objective.train()
    if network.task != "classification":
        batch = sequences.filled(batch, objective.calling.padding)
        if objective.calling.labels and not network.library:
            sequences.learn_the_ignored_label(objective, batch)
    if objective.calling.gives_mask and len(callings) > 1:
        objective.calling = sequences.best_masking(objective, callings, batch)
    read(objective, batch)
    if network.task == "causal-lm":
        is_ours = not objective.in_training.parts.has_own_loss
        objective.shifts_labels = sequences.sees_its_own_token(objective, batch) and (
            is_ours or not sequences.shifts_its_labels(objective, batch)
        )
    if objective.spec.data.layout == "packed":
        sequences.check_documents_stay_apart(objective, batch)
    if network.metric not in (None, "loss") and not (
        objective.in_training.metric or (objective.in_a_test and objective.in_a_test.metric)
    ):
        raise UserError(f"The metric '{network.metric}' needs the network to return its outputs.")


def _passes(objective: Objective, batches: Callable[[int], Batch]) -> list[_Pass]:
    seed_all(objective.spec.run_seed)
    passes = [first := _pass(objective, batches(0))]
    least = _IF_RANDOM if first.is_random else _IF_BRANCHING
    is_known = objective.spec.network.library or not objective.spec.network.is_the_users
    least, started = 1 if is_known and not first.branches else least, time.monotonic()
    while len(passes) < (_IF_UNEVEN if _differ(passes) else least):
        if time.monotonic() > started + _PATIENCE_S:
            break
        passes.append(_pass(objective, batches(len(passes))))
    return passes


def _flops(objective: Objective, batch: Batch) -> tuple[int, int]:
    return _pass(objective, batch).flops


def _differ(passes: list[_Pass]) -> bool:
    return any((p.flops, p.is_sparse) != (passes[0].flops, passes[0].is_sparse) for p in passes)


def _pass(objective: Objective, batch: Batch) -> _Pass:
    watch, kept, before = Watch(), list[int](), _python_randomness()

    def forward() -> Any:
        with watch:
            loss, outputs = objective(*batch)
        kept.append(0 if outputs is None else outputs.nbytes)
        watch.logits = None
        if not loss.requires_grad:
            name = objective.spec.cell.network
            raise UserError(
                f"The loss of network '{name}' depends on none of its trainable weights."
            )
        return loss

    counts, named = flops.counted(forward), objective.model.named_parameters()
    is_sparse = {name: each.grad.is_sparse for name, each in named if each.grad is not None}
    objective.zero_grad()
    draws_in_python = before != _python_randomness()
    is_random = draws_in_python or (bool(watch.coins) and watch.reads_values)
    return _Pass(counts, is_sparse, kept[0], watch.reads_values or draws_in_python, is_random)


def _python_randomness() -> Any:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), keys.tobytes(), rest  # type: ignore[attr-defined]


def _warnings(objective: Objective, unused: set[str], branches: bool) -> Iterator[str]:
    network, calling, reading = objective.spec.network, objective.calling, objective.in_training
    if calling.padding and not calling.gives_mask and network.task != "causal-lm":
        yield "Its forward takes no attention_mask, so it is not told which tokens are padding."
    if network.library:
        return
    if reading.parts.heads:
        yield f"Each auxiliary head gets {reading.head_weight} of the loss. For another: {OWN_LOSS}"
    if unused and not branches:
        yield f"The loss does not reach {counted(len(unused), 'parameter')}, such as {min(unused)}."
