"""The losses and metrics that a module gets without defining them."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch.nn import functional

from trainmark.spec.metrics import ACCURACY
from trainmark.worker.torch.calling import Tensor

Score = Callable[[Tensor, Tensor], Tensor]  # of (targets, outputs)
# Logits include a log-softmax, which a second one leaves as it is.
# Sigmoids are a probability for each class, which need not add up to 1.
Form = Literal["logits", "probabilities", "sigmoids", "log-sigmoid"]


def cross_entropy(form: Form, reduction: str = "mean") -> Score:
    def score(y: Tensor, out: Tensor) -> Tensor:
        if out.shape[:-1] == y.shape and not y.is_floating_point():  # the classes come last
            out = out.flatten(0, -2)
            return _of_classes(y.flatten(), out).view(y.shape if reduction == "none" else ())
        return _of_classes(y, out)

    def _of_classes(y: Tensor, out: Tensor) -> Tensor:
        if form == "probabilities":
            out = out.clamp_min(torch.finfo(out.dtype).tiny).log()
        return functional.cross_entropy(out, y, reduction=reduction)

    return score


def binary_cross_entropy(form: Form) -> Score:
    entropy = functional.binary_cross_entropy
    each = _elementwise(
        functional.binary_cross_entropy_with_logits if form == "logits" else entropy
    )

    def score(y: Tensor, out: Tensor) -> Tensor:
        y = y if y.numel() == out.numel() else functional.one_hot(y, out.shape[-1])
        return each(y, out.exp() if form == "log-sigmoid" else out)

    return score


def accuracy(form: Form) -> Score:
    even = {"logits": 0.0, "log-sigmoid": math.log(0.5)}.get(form, 0.5)

    def score(y: Tensor, out: Tensor) -> Tensor:
        if out.numel() == y.numel():  # a yes or no for each target
            return ((out.view_as(y) > even) == y).float()
        return (out.argmax(-1 if out.shape[:-1] == y.shape else 1) == y).float()

    return score


def _elementwise(function: Callable[..., Tensor]) -> Score:
    return lambda y, out: function(out, y.to(out.dtype).view_as(out), reduction="none")


# Those that must know whether they get probabilities, and the others.
OF_CLASSES: dict[str, Callable[[Form], Score]] = {
    ACCURACY: accuracy,
    "cross_entropy": lambda form: cross_entropy(form, "none"),
    "binary_crossentropy": binary_cross_entropy,
}
OF_NUMBERS: dict[str, Score] = {
    "huber": _elementwise(functional.huber_loss),
    **dict.fromkeys(("mse", "mean_squared_error"), _elementwise(functional.mse_loss)),
    **dict.fromkeys(("mae", "mean_absolute_error"), _elementwise(functional.l1_loss)),
}
