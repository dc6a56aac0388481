"""Choosing a model's loss and metric from what it answers, in training and in a test."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from trainmark.spec.errors import UserError, suggestion
from trainmark.spec.metrics import ACCURACY, NATIVE_SCORES
from trainmark.worker.torch import answers
from trainmark.worker.torch.answers import Parts, Path, Tensors
from trainmark.worker.torch.calling import Tensor
from trainmark.worker.torch.objective import (
    OF_CLASSES,
    OF_NUMBERS,
    Form,
    Objective,
    Reading,
    Score,
    cross_entropy,
)
from trainmark.worker.torch.probing import Batch, Watch, answered, scaled


class Unscorable(UserError):
    """The answer holds nothing to take a loss of."""


def read(objective: Objective, batch: Batch) -> None:
    """Gives the objective its two readings."""
    reader = _Reader(objective, batch)
    objective.eval()
    try:
        objective.in_a_test = reader.reading()
    except Unscorable:
        objective.in_a_test = None
    objective.train()
    objective.in_training = reader.reading()


def read_training(objective: Objective, batch: Batch) -> None:
    """For a model that is never tested, and has no auxiliary head for a test to reveal."""
    objective.train()
    objective.in_training = _Reader(objective, batch).reading()


@dataclass
class _Reader:
    objective: Objective
    batch: Batch
    tested: frozenset[Tensor] = frozenset()  # the parameters behind the outputs in a test

    def __post_init__(self) -> None:
        spec, self.labels = self.objective.spec, self.batch[0]
        self.network, self.classes, self.name = spec.network, spec.data.classes, spec.cell.network
        self.is_language = spec.network.task != "classification"
        self.named = spec.network.loss or self.objective.network.default_loss
        self.own_function = self._function(self.named) if self.named else None

    def reading(self) -> Reading:
        with Watch() as watch:
            found = answered(self.objective, self.batch)
        labelled = self._labelled(found)
        numbers = answers.numbers_in(found, len(self.labels), labelled)
        arrays = {path: part for path, part in found.items() if path not in numbers}
        main, *heads = self._heads(arrays) if arrays else (None,)
        outputs = None if main is None else found[main]
        if self.own_function and len(inspect.signature(self.own_function).parameters) > 2:
            whole = self._per_sample(self.own_function, "loss", outputs)
            reading = Reading(Parts(main), whole_loss=lambda *given: whole(*given).mean())
            return self._with_metric(reading, outputs)
        is_scored = outputs is not None and bool(self.named or self._predicts(outputs))
        if not (is_scored or labelled) and self._supervises_itself(numbers, outputs, watch):
            labelled = set(numbers)
        elif is_scored and self.is_language and not self.objective.calling.labels:
            labelled = {
                p for p, part in numbers.items() if self._is_token_loss(part, outputs, watch)
            }
        if self.named:
            numbers = {path: part for path, part in numbers.items() if path not in labelled}
        terms = answers.terms_of(numbers, outputs, labelled)
        has_own_loss = any(path in labelled for path in terms)
        if not (has_own_loss or is_scored):
            raise Unscorable(self._why_unscorable(outputs))
        known = None if has_own_loss else frozenset(p for p in found if found[p].requires_grad)
        parts = Parts(main, () if has_own_loss else tuple(heads), tuple(terms), has_own_loss, known)
        nearest = [] if outputs is None else answers.parameters_behind(outputs)[:2]
        outputs = None if outputs is None else outputs.detach()
        del found, numbers, arrays  # and with them the graph
        return self._with_scores(Reading(parts), outputs, nearest)

    def _labelled(self, found: Tensors) -> set[Path]:
        """The parts that change with the labels."""
        labels, small = self.labels, [path for path, part in found.items() if part.ndim < 2]
        small += answers.numbers_in(found, len(labels), ())
        if not (self.objective.calling.labels and small):
            return set()
        if self.classes and not self.is_language:
            others = (labels + 1) % self.classes
        else:
            others = labels.flatten().roll(1).view_as(labels)
        if self.network.library or torch.equal(others, labels):
            return set(answers.numbers_in(found, len(labels), ()))
        changed = answered(self.objective, [others, *self.batch[1:]])
        return {path for path in small if not torch.equal(found[path], changed[path])}

    def _supervises_itself(self, numbers: Tensors, outputs: Tensor | None, watch: Watch) -> bool:
        """As an autoencoder does. Beside a prediction of the targets, a number is a penalty."""
        if outputs is None:
            return True
        reached = {each for part in numbers.values() for each in answers.parameters_behind(part)}
        if not reached.issuperset(answers.parameters_behind(outputs)):
            return False
        is_named = any(answers.name_of(path) == "loss" for path in numbers)
        is_likely = is_named or outputs.numel() == self.batch[1].numel() or watch.logits is not None
        return is_likely and outputs.numel() != self.labels.numel()

    def _is_token_loss(self, number: Tensor, logits: Tensor, watch: Watch) -> bool:
        """A language model that gets no labels can still take them from its input."""
        if number.ndim or self.network.task != "causal-lm":
            return False
        earlier = logits.detach().reshape(*self.labels.shape, -1)[:, :-1].float()
        plain = cross_entropy("logits")(self.labels[:, 1:], earlier)
        return bool(number > 0.9 * plain and (watch.logits is not None or number < 1.1 * plain))

    def _predicts(self, outputs: Tensor) -> bool:
        shape = tuple(outputs.shape)
        if self.is_language:
            rows = self.labels.shape
            return shape[:-1] in (rows, (rows.numel(),))
        rows = len(self.labels)
        is_binary = self.classes == 2 and shape in ((rows,), (rows, 1))
        return is_binary or (bool(self.classes) and shape == (rows, self.classes))

    def _heads(self, arrays: Tensors) -> list[Path]:
        """The outputs, and then any auxiliary heads."""
        first = min(arrays, key=lambda path: answers.name_of(path) != "logits")
        if self.own_function:  # which was written for the first
            heads = answers.heads_in(arrays, lambda x: x.shape == arrays[first].shape)
            heads = [first, *(head for head in heads if head != first)]
        elif self.classes or self.is_language:
            widest = max((x.shape[-1] for x in arrays.values() if self._predicts(x)), default=0)
            kinds = self.objective.network.vocabulary or widest
            least = min(kinds, widest) if self.is_language else 0
            heads = answers.heads_in(arrays, lambda x: self._predicts(x) and x.shape[-1] >= least)
            heads = [head for head in heads if arrays[head].shape == arrays[heads[0]].shape]
        else:
            heads = answers.heads_in(arrays, lambda x: x.numel() == self.labels.numel())
        behind = {head: frozenset(answers.parameters_behind(arrays[head])) for head in heads}
        if not self.objective.training:
            self.tested = frozenset().union(*behind.values())
            return heads[:1] or [first]
        if not self.own_function:
            heads.sort(key=lambda head: not behind[head] <= self.tested)
        # Beside a regression, a second head that is tested too may as well be its variance.
        is_sure = self.classes and not self.own_function
        others = [
            head
            for head in heads[1:]
            if behind[head] - behind[heads[0]]
            if is_sure or "aux" in answers.name_of(head) or not behind[head] <= self.tested
        ]
        return [*heads[:1], *others] or [first]

    def _with_scores(self, reading: Reading, outputs: Tensor | None, nearest: list[Any]) -> Reading:
        if outputs is None:
            return self._with_metric(reading, None)
        form = self._form(reading.parts.outputs, outputs, nearest)
        if reading.parts.has_own_loss:
            return self._with_metric(reading, outputs, form)
        if form == "sigmoids" and not (self.named or self.is_language):
            raise UserError(
                f"Network '{self.name}' gives each class a probability of its own. Say how they "
                "are trained, with `loss: binary_crossentropy` or `loss: cross_entropy`."
            )
        is_binary = not self.is_language and outputs.numel() == len(self.labels)
        loss: Score
        if self.is_language:
            tokens = cross_entropy(form)
            loss = lambda y, out: tokens(y.flatten(), out.flatten(0, -2))  # noqa: E731
        elif self.own_function or self.named not in (None, "cross_entropy") or is_binary:
            each = self._named(self.named or "binary_crossentropy", "loss", outputs, form)
            loss = lambda y, out: each(y, out).mean()  # noqa: E731
        else:
            loss = cross_entropy(form)
        return self._with_metric(replace(reading, loss=loss), outputs, form)

    def _with_metric(
        self, reading: Reading, outputs: Tensor | None, form: Form | None = None
    ) -> Reading:
        name = self.network.metric
        if self.is_language or outputs is None or not (name or self._predicts(outputs)):
            return reading
        form = form or self._form(
            reading.parts.outputs, outputs, answers.parameters_behind(outputs)[:2]
        )
        return replace(reading, metric=self._named(name or ACCURACY, "metric", outputs, form))

    def _form(self, path: Path | None, outputs: Tensor, nearest: list[Any]) -> Form:
        """Probabilities keep to their range however large the last weights are made."""

        def stays(holds: Callable[[Tensor], Tensor]) -> bool:
            for factor in (64, -64) if holds(outputs.float()).all() else ():
                with scaled(nearest or list(self.objective.parameters())[-2:], factor):
                    stressed = answered(self.objective, self.batch)[path].float()  # type: ignore[index]
                if not (holds(stressed) | stressed.isnan()).all():
                    return False
            return bool(holds(outputs.float()).all())

        if outputs.numel() == self.labels.numel():  # a yes or no for each target
            if stays(lambda x: (x >= 0) & (x <= 1)):
                return "probabilities"
            return "log-sigmoid" if stays(lambda x: x <= 0) else "logits"
        axis = -1 if self.is_language or outputs.shape[:-1] == self.labels.shape else 1
        if stays(lambda x: (x >= 0) & ((x.sum(axis, keepdim=True) - 1).abs() < 0.02)):
            return "probabilities"
        return "sigmoids" if stays(lambda x: (x >= 0) & (x <= 1)) else "logits"

    def _function(self, name: str) -> Any:
        found = getattr(self.objective.network.module, name, None)
        is_pytorch_s = getattr(found, "__module__", "").startswith("torch.")  # only imported
        return None if is_pytorch_s and name in NATIVE_SCORES else found

    def _named(self, name: str, role: str, outputs: Tensor, form: Form) -> Score:
        if function := self._function(name):
            return self._per_sample(function, role, outputs)
        if name not in NATIVE_SCORES:
            raise UserError(f"There is no {role} '{name}'. {suggestion(name, NATIVE_SCORES)}")
        score = OF_NUMBERS.get(name) or OF_CLASSES[name](form)
        return lambda y, out: score(y, out).reshape(len(y), -1).mean(1)

    def _per_sample(
        self, function: Any, role: str, outputs: Tensor | None
    ) -> Callable[..., Tensor]:
        # Or all pairs would broadcast.
        widens = self.labels.ndim == 1 and outputs is not None and outputs.shape[1:] == (1,)
        name = self.named if role == "loss" else self.network.metric

        def per_sample(targets: Tensor, *given: Any) -> Tensor:
            values = function(targets[:, None] if widens else targets, *given).float()
            if not values.ndim and len(given) == 1:
                raise UserError(
                    f"The {role} '{name}' must give one value a sample, not their mean."
                )
            return values.flatten(1).mean(1) if values.ndim > 1 else values

        return per_sample

    def _why_unscorable(self, outputs: Tensor | None) -> str:
        data = self.objective.spec.data.name
        if outputs is None:
            return f"Network '{self.name}' must return an array of outputs, or its own loss."
        gives = f"Network '{self.name}' gives outputs of shape {tuple(outputs.shape[1:])} a sample"
        if self.is_language:
            needed = f"({self.labels.shape[1]}, vocabulary): logits for each token"
            return f"{gives}, but {self.network.task} needs {needed}."
        if self.classes:
            return f"{gives}, but dataset '{data}' needs ({self.classes},), a logit a class."
        return (
            f"Dataset '{data}' has no classes, so network '{self.name}' needs a loss. "
            "Add one to its entry under `networks`, such as `loss: mse`."
        )
