"""Experiments on a model of sequences: what its mask means, and what each position can see."""

from contextlib import nullcontext, suppress

import torch

from trainmark.spec.errors import UserError
from trainmark.worker.torch.calling import Calling, Tensor
from trainmark.worker.torch.modes import on_training_paths
from trainmark.worker.torch.objective import Objective
from trainmark.worker.torch.probing import Batch, Watch, answered, distance
from trainmark.worker.torch.samples import IGNORED, Padding

# Of the change at the changed tokens. Experts that get other tokens round otherwise.
_ROUNDING, _COARSE_ROUNDING = 1e-4, 0.03


def best_masking(objective: Objective, callings: list[Calling], batch: Batch) -> Calling:
    """The form of mask under which the padding matters least. Libraries disagree on it."""
    labels, x, *_ = batch = [each.clone() for each in batch]
    padding, half = callings[0].padding, x.shape[1] // 2
    if not (padding and half):
        return callings[0]
    # A causal model would not see padding at the end under any mask.
    is_causal = objective.spec.network.task == "causal-lm"
    halves = slice(half), slice(half, None)
    padded, real = halves if is_causal else reversed(halves)
    mask = batch[1 + padding.array]
    mask[:, padded], mask[:, real] = padding.marked_by, 1 - padding.marked_by

    def outputs(changed: slice) -> Tensor:
        inputs = _changed(x, slice(None), changed)
        found = max(answered(objective, [labels, inputs, *batch[2:]]).values(), key=torch.numel)
        return found[:, real] if found.shape[:2] == x.shape[:2] and found.ndim > 2 else found

    best, least = callings[0], torch.inf
    for objective.calling in callings:
        with suppress(Exception):  # of a model that does not take this form
            plain = outputs(slice(0))
            share = distance(outputs(padded), plain) / distance(outputs(real), plain)
            if share < 0.9 * least:
                best, least = objective.calling, share
        if least < _ROUNDING:
            break
    return best


def filled(batch: Batch, padding: Padding | None) -> Batch:
    """Of a language model, with every token labelled, however short its first texts are."""
    _, x, *_ = batch = [each.clone() for each in batch]
    if padding:
        batch[1 + padding.array][:] = 1 - padding.marked_by
        if x.shape[1] > 4:  # a mask without any padding may be passed over
            batch[1 + padding.array][:, -1] = padding.marked_by
    return [x, *batch[1:]]


def learn_the_ignored_label(objective: Objective, batch: Batch) -> None:
    """nanoGPT's loss, for one, skips -1."""
    with Watch() as watch:
        answered(objective, batch)
    objective.ignored = IGNORED if watch.ignored is None else watch.ignored


def shifts_its_labels(objective: Objective, batch: Batch) -> bool:
    """Then nothing predicts the first token, and its label cannot matter."""
    x = batch[1]

    def loss(labels: Tensor) -> Tensor:
        found = answered(objective, [labels, *batch[1:]])
        return sum(term.double().sum() for term in objective.in_training.parts.terms_in(found))

    if not objective.calling.labels:
        return True
    plain, first = loss(x), loss(_changed(x, slice(None), slice(1)))
    later = loss(_changed(x, slice(None), slice(1, 2)))
    return bool(abs(first - plain) <= 1e-3 * abs(later - plain))


def sees_its_own_token(objective: Objective, batch: Batch) -> bool:
    """False if the model moves its input by itself. One that sees further is refused."""
    length = batch[1].shape[1]
    starts = range(max(1, length // 2), min(length // 2 + 2, length))
    tests = objective.in_a_test and objective.in_a_test.parts.outputs is not None
    modes = [True] if tests and objective.spec.network.library else [False, True][: 1 + bool(tests)]
    sees = not starts
    for is_a_test in modes:
        objective.eval()
        with nullcontext() if is_a_test else on_training_paths(objective.model):
            for start in starts:
                sees |= _sees_token(objective, batch, start, is_a_test)
    objective.train()
    return sees


def _sees_token(objective: Objective, batch: Batch, start: int, is_a_test: bool) -> bool:
    labels, x, *more = batch
    reading = objective.in_a_test if is_a_test else objective.in_training
    path, watch = reading and reading.parts.outputs, Watch()

    def logits(ids: Tensor) -> Tensor:
        watch.logits = None
        with watch:
            found = answered(objective, [labels, ids, *more])
        if path is None and watch.logits is None:
            raise UserError(
                f"Network '{objective.spec.cell.network}' must return its logits beside its loss, "
                "so that it can be tested to see no later token."
            )
        given = watch.logits.movedim(1, -1) if path is None else found[path]  # type: ignore[index]
        return given.reshape(len(x), -1, given.shape[-1])[0].detach().clone()

    plain, changed = logits(x), logits(_changed(x, slice(1), slice(start, None)))
    if len(plain) <= start:
        return True
    is_coarse = (
        objective.spec.cell.precision in ("tf32", "bfloat16") or objective.half_type is not None
    )
    rounding = _COARSE_ROUNDING if is_coarse and watch.reads_values else _ROUNDING
    least = rounding * distance(changed[start:], plain[start:])
    leak = distance(changed[:start], plain[:start])
    if leak > least and leak > 10 * distance(logits(x)[:start], plain[:start]):
        raise UserError(
            f"Network '{objective.spec.cell.network}' sees later tokens, so as a causal-lm it "
            "would learn to copy them. Make it causal, or give it `task: masked-lm`."
        )
    return not least or distance(changed[start], plain[start]) > least


def check_documents_stay_apart(objective: Objective, batch: Batch) -> None:
    """Some models, and some attention kernels, take a packed row for one long text."""
    labels, x, mask, _ = batch
    half, places = x.shape[1] // 2, torch.arange(x.shape[1], device=x.device)
    positions = places.where(places < half, places - half).expand_as(x)

    def logits(ids: Tensor) -> Tensor:
        with on_training_paths(objective.model):
            return answered(objective, [labels, ids, mask, positions])["logits",].detach()

    plain, changed = logits(x), logits(_changed(x, slice(None), slice(half)))
    leak = distance(changed[:, half:], plain[:, half:])
    least = 10 * distance(logits(x), plain)
    if any("expert" in name for name, _ in objective.model.named_parameters()):
        is_coarse = objective.spec.cell.precision in ("tf32", "bfloat16")
        least += (_COARSE_ROUNDING if is_coarse else _ROUNDING) * distance(changed, plain)
    if leak > least:
        raise UserError(
            f"Network '{objective.spec.cell.network}' lets a packed document see the one before "
            "it. Turn `packing` off."
        )


def _changed(x: Tensor, rows: slice, columns: slice) -> Tensor:
    """With other values there. Tokens stay within the range of those that the batch has."""
    x, low, high = x.clone(), x.min(), x.max()
    if x.is_floating_point():
        x[rows, columns] = low + high - x[rows, columns]
    else:
        low = low if low < high else (high - 1).clamp(min=0)
        x[rows, columns] = low + (x[rows, columns] - low + 1) % (high - low + 1).clamp(min=2)
    return x
