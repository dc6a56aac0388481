"""How a batch reaches a module, and how its answer is read."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trainmark.spec.run import RunSpec

Tensor = Any
# The model, the labels, and the arrays of inputs.
Call = Callable[..., Any]


@dataclass(frozen=True)
class Calling:
    call: Call
    gives_labels: bool
    warnings: tuple[str, ...] = ()


def calling_of(model: Any, spec: RunSpec) -> Calling:
    """Arrays go by name if `forward` has their names, else in order, else as one dict."""
    network, names = spec.network, spec.data.inputs
    parameters = inspect.signature(model.forward).parameters
    labelled = "labels" in parameters and not network.loss
    if network.library == "transformers":
        names = names or (model.main_input_name,)
        labelled &= network.task != "classification"

    def own(labels: Tensor) -> dict[str, Tensor]:
        return {"labels": labels} if labelled else {}

    if names and all(name in parameters for name in names):
        return Calling(
            lambda model, y, *xs: model(**dict(zip(names, xs, strict=True)), **own(y)), labelled
        )
    plain = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    required = [
        name
        for name, each in parameters.items()
        if each.kind in plain and each.default is each.empty and name != "labels"
    ]
    if len(names) <= 1 or len(required) > 1:
        return Calling(lambda model, y, *xs: model(*xs, **own(y)), labelled)
    if spec.data.tokens:
        unseen = "Its forward has no input_ids and attention_mask, so it cannot tell padding."
        return Calling(lambda model, y, *xs: model(xs[0], **own(y)), labelled, (unseen,))
    return Calling(
        lambda model, y, *xs: model(dict(zip(names, xs, strict=True)), **own(y)), labelled
    )


def loss_and_outputs(answer: Any) -> tuple[Tensor | None, Tensor | None]:
    """A single number is the model's own loss, and the first array is its outputs."""
    if isinstance(answer, torch.Tensor):
        return (None, answer) if answer.ndim else (answer, None)
    if isinstance(answer, Mapping):
        if "loss" in answer or "logits" in answer:
            return answer.get("loss"), answer.get("logits")
        answer = list(answer.values())
    tensors = [part for part in answer or () if isinstance(part, torch.Tensor)]
    return (
        next((part for part in tensors if not part.ndim), None),
        next((part for part in tensors if part.ndim), None),
    )
