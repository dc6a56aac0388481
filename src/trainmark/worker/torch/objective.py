"""A model with its loss and metric. A batch is its labels, and then its arrays of inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.nn import functional

from trainmark.spec.metrics import ACCURACY
from trainmark.spec.run import RunSpec
from trainmark.worker.torch.answers import Parts, tensors_in
from trainmark.worker.torch.calling import Calling, Tensor
from trainmark.worker.torch.models import Network
from trainmark.worker.torch.modes import on_training_paths
from trainmark.worker.torch.samples import IGNORED

Score = Callable[[Tensor, Tensor], Tensor]  # of (targets, outputs)
# Logits include a log-softmax, which a second one leaves as it is.
# Sigmoids are a probability for each class, which need not add up to 1.
Form = Literal["logits", "probabilities", "sigmoids", "log-sigmoid"]
_HALVES = {"mixed_bfloat16": torch.bfloat16, "mixed_float16": torch.float16}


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


@dataclass(frozen=True)
class Reading:
    """How an answer is scored. A model may answer otherwise in a test than in training."""

    parts: Parts
    loss: Score | None = None  # the mean; None if the model gives its own
    metric: Score | None = None  # a value for each sample
    whole_loss: Callable[[Tensor, Tensor | None, Any], Tensor] | None = None  # of all it returns

    @property
    def head_weight(self) -> float:
        """Inception v3's for one auxiliary head, and GoogLeNet's for several."""
        return 0.4 if len(self.parts.heads) == 1 else 0.3


class Objective(torch.nn.Module):
    """It holds the loss too, so that torch.compile takes that in. The trial fills in the rest."""

    calling: Calling
    in_training: Reading
    in_a_test: Reading | None = None  # None if the model then returns nothing to score

    def __init__(self, network: Network, spec: RunSpec) -> None:
        super().__init__()
        self.model, self.network, self.spec = network.model, network, spec
        self.preprocessing = network.preprocessing
        self.half_type = _HALVES.get(spec.cell.precision)
        self.gets_bfloat16 = spec.cell.precision == "bfloat16"  # as its weights are
        self.shifts_labels = False  # so that each position is scored on the next token
        self.ignored = IGNORED  # the label that the model's own loss skips
        self.counters: list[tuple[Any, str]] = []  # the attributes that a training pass changes
        self.may_lack_labels = False  # in a whole micro-batch

    @property
    def metric(self) -> Score | None:
        return (self.in_training if self.training else self.in_a_test or self.in_training).metric

    def answer(self, labels: Tensor, *inputs: Tensor) -> Any:
        arrays = [self.preprocessing(inputs[0]), *inputs[1:]] if self.preprocessing else [*inputs]
        if self.gets_bfloat16:
            arrays = [each.bfloat16() if each.is_floating_point() else each for each in arrays]
        if self.ignored != IGNORED:
            labels = labels.where(labels != IGNORED, self.ignored)
        if self.half_type is None:
            return self.calling(self.model, labels, arrays)
        with torch.autocast(labels.device.type, self.half_type):
            return self.calling(self.model, labels, arrays)

    def forward(self, labels: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """The mean loss, and the outputs if the metric needs them."""
        if self.shifts_labels:  # the labels move, and not the logits, which are far larger
            labels = functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
        training, test = self.in_training, self.in_a_test
        if self.training:
            return self._scored(training, labels, inputs)
        if test and test.parts.has_own_loss == training.parts.has_own_loss:
            return self._scored(test, labels, inputs)
        # Only on its training path does it give the loss that it learns by.
        with on_training_paths(self.model, self.spec.cell.strategy == "fsdp"):
            loss, outputs = self._scored(training, labels, inputs)
        return loss, self._scored(test, labels, inputs)[1] if test and test.metric else outputs

    def _scored(
        self, reading: Reading, labels: Tensor, inputs: Any
    ) -> tuple[Tensor, Tensor | None]:
        answer, parts = self.answer(labels, *inputs), reading.parts
        found = tensors_in(answer)
        outputs = None if parts.outputs is None else found[parts.outputs]
        terms = [term.float().mean() if term.ndim else term for term in parts.terms_in(found)]
        if reading.whole_loss:
            terms = [reading.whole_loss(labels, outputs, answer)]
        elif reading.loss:
            terms.append(reading.loss(labels, outputs.float()))  # type: ignore[union-attr]
            for head in parts.heads:
                if head in found and self.training:
                    terms.append(reading.head_weight * reading.loss(labels, found[head].float()))
        loss = sum(terms[1:], terms[0])
        if self.may_lack_labels:  # their mean is then 0 / 0, and its gradient is 0
            counted = labels if self.shifts_labels else labels[:, self.first_label :]
            loss = loss.where((counted != IGNORED).any(), 0.0)
        return loss, outputs.detach() if reading.metric else None  # type: ignore[union-attr]

    @property
    def first_label(self) -> int:
        return int(self.spec.network.task == "causal-lm")
