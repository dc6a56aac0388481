"""The loss and the metric: functions of (targets, outputs) that give one value for a batch."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import keras
import numpy as np
from keras import ops, tree
from keras.src.backend.common import get_keras_mask

from trainmark.spec.errors import UserError
from trainmark.spec.metrics import ACCURACY
from trainmark.spec.run import RunSpec
from trainmark.worker.keras.compiled import Score, compiled_loss, compiled_metrics, own_method
from trainmark.worker.keras.models import Network
from trainmark.worker.keras.probes import as_array, stays_within_0_and_1


@dataclass(frozen=True)
class Mean:
    """Over a batch, without the time steps that are masked."""

    per_sample: Score
    only: int | None = None  # the output that it gets, if not all of them

    def __call__(self, targets: Any, outputs: Any) -> Any:
        values, mask = self._values(targets, outputs)
        if mask is None:
            return ops.mean(values)
        inner = tuple(range(len(mask.shape), len(values.shape)))
        total = ops.sum(ops.where(mask, ops.mean(values, inner) if inner else values, 0.0))
        return ops.divide_no_nan(total, ops.sum(ops.cast(mask, "float32")))

    def share_counted(self, targets: Any, outputs: Any) -> Any:
        mask = self._values(targets, outputs)[1]
        return ops.ones(()) if mask is None else ops.mean(ops.cast(mask, "float32"))

    def _values(self, targets: Any, outputs: Any) -> tuple[Any, Any]:
        if self.only is not None:
            outputs = tree.flatten(outputs)[self.only]
        first = tree.flatten(outputs)[0]
        if len(targets.shape) == 1 and first is outputs and tuple(first.shape[1:]) == (1,):
            targets = targets[:, None]  # or they would broadcast to every pair of samples
        widened = tree.map_structure(lambda each: ops.cast(each, "float32"), outputs)
        values, mask = ops.cast(self.per_sample(targets, widened), "float32"), get_keras_mask(first)
        return values, None if mask is None or len(mask.shape) > len(values.shape) else mask


@dataclass(frozen=True)
class Objective:
    loss: Score
    metric: Score | None = None
    metric_name: str | None = None  # if it is the model's own choice


def choose_objective(
    network: Network, spec: RunSpec, targets: np.ndarray, answer: Callable[[], Any], adds_loss: bool
) -> Objective:
    """`answer` gives the model's outputs for the few samples that have these `targets`."""
    model, classes, outputs = network.model, spec.data.classes, answer()
    loss_name, metric_name = spec.network.loss or network.default_loss, spec.network.metric
    own = None if loss_name else compiled_loss(model, spec, targets, outputs)
    shapes = [tuple(output.shape[1:]) for output in tree.flatten(outputs)]
    of_classes = [(classes,), (1,)] if classes == 2 else [(classes,)]
    main = own.main if own else next((n for n, s in enumerate(shapes) if s in of_classes), 0)
    classifies = shapes[main] in of_classes
    binary = classifies and shapes[main] == (1,)

    @cache
    def gives_logits() -> bool:
        if own and own.takes_logits is not None:
            return own.takes_logits
        return not _are_probabilities(model, spec, lambda: as_array(tree.flatten(answer())[main]))

    def named(name: str, role: str) -> Mean:
        if function := getattr(network.module, name, None):
            return Mean(function)
        if role == "loss" and len(shapes) > 1:
            raise _several_outputs(spec)
        cuts_at_0 = gives_logits() and "crossentropy" in (loss_name or "crossentropy")
        return Mean(_of_keras(name, role, gives_logits(), cuts_at_0), main)

    loss: Score
    if own:
        loss = own
    elif loss_name:
        loss = named(loss_name, "loss")
    elif classifies and len(shapes) == 1:
        function = _binary_crossentropy if binary else keras.losses.sparse_categorical_crossentropy
        loss = Mean(partial(function, from_logits=gives_logits()), main)
    elif (model.compiled and adds_loss) or own_method(model, "compute_loss", "test_step"):
        loss = _nothing_more
    elif len(shapes) > 1:
        raise _several_outputs(spec)
    else:
        wanted = (
            f"({classes},), a logit a class" if classes else "a `loss`: the data has no classes"
        )
        raise UserError(
            f"Network '{spec.cell.network}' gives outputs of shape {shapes[0]} a sample, "
            f"but dataset '{spec.data.name}' needs {wanted}."
        )

    if classifies and metric_name in (None, ACCURACY):
        if not binary:
            return Objective(loss, Mean(_accuracy, main))
        hits = partial(_binary_accuracy, threshold=0.0 if gives_logits() else 0.5)
        return Objective(loss, Mean(hits, main))
    if metric_name and hasattr(network.module, metric_name):
        return Objective(loss, named(metric_name, "metric"))
    for name, metric in compiled_metrics(model, targets, outputs, own):
        if metric_name in (None, name):
            return Objective(loss, Mean(metric, main), name)
    return Objective(loss, named(metric_name, "metric") if metric_name else None)


def _several_outputs(spec: RunSpec) -> UserError:
    return UserError(
        f"Network '{spec.cell.network}' gives several outputs. Compile it with their losses, or "
        "let its `loss` name a function in its file that takes them all."
    )


def _are_probabilities(model: keras.Model, spec: RunSpec, answer: Callable[[], np.ndarray]) -> bool:
    outputs = answer()
    sums_to_one = (outputs >= 0).all() and np.allclose(outputs.sum(axis=-1), 1, atol=0.02)
    if outputs.shape[-1] > 1 and outputs.ndim > 1 and sums_to_one:
        return True
    return spec.network.is_the_users and stays_within_0_and_1(model, answer)


def _of_keras(name: str, role: str, logits: bool, cuts_at_0: bool) -> Score:
    catalogue, function = keras.losses if role == "loss" else keras.metrics, None
    with suppress(ValueError):  # `get` knows short names such as mse, but not every function
        function = getattr(catalogue, name, None) or catalogue.get(name)
    if not inspect.isfunction(function):
        raise UserError(
            f"The {role} '{name}' is neither a function in the network's file nor a Keras "
            "function, such as mean_squared_error."
        )
    if "from_logits" in inspect.signature(function).parameters:
        return partial(function, from_logits=logits)
    if cuts_at_0 and function is keras.metrics.binary_accuracy:
        return partial(function, threshold=0.0)
    return function


def _nothing_more(targets: Any, outputs: Any) -> Any:
    """For a model that works out all of its loss itself."""
    return ops.zeros(())


def _binary_crossentropy(targets: Any, outputs: Any, from_logits: bool) -> Any:
    labels = ops.reshape(ops.cast(targets, "float32"), (-1, 1))
    return keras.losses.binary_crossentropy(labels, outputs, from_logits)


def _binary_accuracy(targets: Any, outputs: Any, threshold: float) -> Any:
    return _hits(targets, outputs[:, 0] > threshold)


def _accuracy(targets: Any, outputs: Any) -> Any:
    # Keras's own argmax under TensorFlow compares int32, which a GPU leaves to the host.
    library = sys.modules["tensorflow"] if keras.backend.backend() == "tensorflow" else ops
    return _hits(targets, library.argmax(outputs, axis=-1))


def _hits(targets: Any, predicted: Any) -> Any:
    """As floats, since TensorFlow handles int32 on the host, and each step would wait for it."""
    labels = ops.reshape(ops.cast(targets, "float32"), (-1,))
    return ops.cast(ops.equal(labels, ops.cast(predicted, "float32")), "float32")
