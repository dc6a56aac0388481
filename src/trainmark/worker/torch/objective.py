"""A model with its loss and metric. A batch is its labels, and then its arrays of inputs."""

from collections.abc import Callable

import torch
from torch.nn import functional

from trainmark.spec.errors import UserError, suggestion
from trainmark.spec.metrics import ACCURACY, NATIVE_SCORES
from trainmark.spec.run import RunSpec
from trainmark.worker.torch.calling import Tensor, calling_of, loss_and_outputs
from trainmark.worker.torch.models import Network

Score = Callable[[Tensor, Tensor], Tensor]  # of (targets, outputs)
_HALVES = {"mixed_bfloat16": torch.bfloat16, "mixed_float16": torch.float16}


class Objective(torch.nn.Module):
    """It holds the loss too, so that torch.compile takes that in."""

    def __init__(self, network: Network, spec: RunSpec) -> None:
        super().__init__()
        self.model, self.network, self.spec = network.model, network, spec
        self.calling = calling_of(network.model, spec)
        self.half_type = _HALVES.get(spec.cell.precision)
        self.loss: Score | None = None  # None takes the model's own
        self.metric: Score | None = None  # gives a value for each sample

    def answer(self, labels: Tensor, *inputs: Tensor) -> tuple[Tensor | None, Tensor | None]:
        if self.half_type is None:
            return loss_and_outputs(self.calling.call(self.model, labels, *inputs))
        with torch.autocast(labels.device.type, self.half_type):
            return loss_and_outputs(self.calling.call(self.model, labels, *inputs))

    def forward(self, labels: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """The mean loss, and the outputs if the metric needs them."""
        own, outputs = self.answer(labels, *inputs)
        loss = self.loss(labels, outputs.float()) if self.loss else own  # type: ignore[union-attr]
        return loss, outputs.detach() if self.metric else None  # type: ignore[union-attr]

    def choose(self, labels: Tensor, own: Tensor | None, outputs: Tensor | None) -> None:
        """From what the model answers to a few samples."""
        network, classes, name = self.spec.network, self.spec.data.classes, self.spec.cell.network
        named = network.loss or self.network.default_loss
        if outputs is None and (own is None or named or network.metric not in (None, "loss")):
            raise UserError(f"Network '{name}' must return an array of outputs, or its own loss.")
        shape = () if outputs is None else tuple(outputs.shape[1:])
        if network.task != "classification":
            if own is None and shape[:-1] != labels.shape[1:]:
                raise UserError(
                    f"Network '{name}' gives outputs of shape {shape} a sample, but "
                    f"{network.task} needs ({labels.shape[1]}, vocabulary): logits for each token."
                )
            self.loss = None if own is not None else _LANGUAGE_LOSSES[network.task]
            return
        classifies = bool(classes) and (shape == (classes,) or (classes == 2 and shape == (1,)))
        if named:
            per_sample = self._named(named, "loss", labels, outputs)
            self.loss = lambda targets, outputs: per_sample(targets, outputs).mean()
        elif own is None and classifies:
            self.loss = _crossentropy_for(outputs)
        elif own is None and not classes:
            raise UserError(
                f"Dataset '{self.spec.data.name}' has no classes, so network '{name}' needs a "
                "loss. Add one to its entry under `networks`, such as `loss: mse`."
            )
        elif own is None:
            raise UserError(
                f"Network '{name}' gives outputs of shape {shape} a sample, but dataset "
                f"'{self.spec.data.name}' needs ({classes},), a logit a class."
            )
        if network.metric and not (classifies and network.metric == ACCURACY):
            self.metric = self._named(network.metric, "metric", labels, outputs)
        elif classifies:
            self.metric = _accuracy_for(outputs)

    def _named(self, name: str, role: str, labels: Tensor, outputs: Tensor) -> Score:
        function = getattr(self.network.module, name, None) or _SCORES.get(name)
        if function is None:
            raise UserError(f"There is no {role} '{name}'. {suggestion(name, NATIVE_SCORES)}")
        widens = labels.ndim == 1 and outputs.shape[1:] == (1,)  # or all pairs would broadcast

        def per_sample(targets: Tensor, outputs: Tensor) -> Tensor:
            values = function(targets[:, None] if widens else targets, outputs).float()
            if not values.ndim:
                raise UserError(
                    f"The {role} '{name}' must give one value a sample, not their mean."
                )
            return values.flatten(1).mean(1) if values.ndim > 1 else values

        return per_sample


def _are_probabilities(outputs: Tensor) -> bool:
    sums = outputs.float().sum(-1)
    return bool(outputs.shape[-1] > 1 and (outputs >= 0).all() and ((sums - 1).abs() < 0.02).all())


def _crossentropy_for(outputs: Tensor) -> Score:
    if outputs.shape[1] == 1:
        return lambda y, logits: _SCORES["binary_crossentropy"](y[:, None], logits).mean()
    if _are_probabilities(outputs):
        return lambda y, shares: functional.nll_loss(shares.clamp_min(1e-7).log(), y)
    return lambda y, logits: functional.cross_entropy(logits, y)


def _accuracy_for(outputs: Tensor) -> Score:
    if outputs.shape[1] == 1:
        return lambda y, logits: ((logits[:, 0] > 0) == y).float()
    return _SCORES[ACCURACY]


def _elementwise(function: Callable[..., Tensor]) -> Score:
    return lambda y, out: function(out, y.to(out.dtype).view_as(out), reduction="none")


_SCORES: dict[str, Score] = {
    ACCURACY: lambda y, out: (out.argmax(-1) == y).float(),
    "cross_entropy": lambda y, out: functional.cross_entropy(out, y, reduction="none"),
    "binary_crossentropy": _elementwise(functional.binary_cross_entropy_with_logits),
    "huber": _elementwise(functional.huber_loss),
    **dict.fromkeys(("mse", "mean_squared_error"), _elementwise(functional.mse_loss)),
    **dict.fromkeys(("mae", "mean_absolute_error"), _elementwise(functional.l1_loss)),
}


def _token_loss(labels: Tensor, logits: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


_LANGUAGE_LOSSES: dict[str, Score] = {
    "masked-lm": _token_loss,
    # The labels move, and not the logits, which are far larger.
    "causal-lm": lambda y, out: _token_loss(functional.pad(y[:, 1:], (0, 1), value=-100), out),
}
