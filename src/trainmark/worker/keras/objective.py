"""The loss and the metric: functions of (targets, outputs) that give one value a sample."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from trainmark.spec.errors import UserError
from trainmark.spec.run import RunSpec
from trainmark.worker.keras.models import Network
from trainmark.worker.keras.probes import stays_within_0_and_1

PerSample = Callable[[Any, Any], Any]


def choose_objective(
    network: Network, spec: RunSpec, outputs: np.ndarray, inputs: Any = None
) -> tuple[PerSample, PerSample | None]:
    """`outputs` are the model's for a few `inputs`: they show whether it ends in logits."""
    logits = not _are_probabilities(network.model, spec, outputs, inputs)
    loss_name, metric_name = spec.network.loss or network.default_loss, spec.network.metric
    classes = spec.data.classes
    binary = classes == 2 and outputs.shape[1:] == (1,)
    classifies = binary or outputs.shape[1:] == (classes,)
    loss: PerSample
    if loss_name:
        loss = _named(loss_name, "loss", network, logits)
    elif not classifies:
        wanted = (
            f"({classes},), a logit a class" if classes else "a `loss`: the data has no classes"
        )
        raise UserError(
            f"Network '{spec.cell.network}' gives outputs of shape {outputs.shape[1:]} a sample, "
            f"but dataset '{spec.data.name}' needs {wanted}."
        )
    elif binary:
        loss = partial(_binary_crossentropy, from_logits=logits)
    else:
        loss = partial(keras.losses.sparse_categorical_crossentropy, from_logits=logits)
    if metric_name and not (classifies and metric_name == "accuracy"):
        trains_logits = logits and "crossentropy" in (loss_name or "crossentropy")
        return loss, _named(metric_name, "metric", network, logits, trains_logits)
    if binary:
        return loss, partial(_binary_accuracy, threshold=0.0 if logits else 0.5)
    return loss, _accuracy if classifies else None


def _are_probabilities(model: keras.Model, spec: RunSpec, outputs: np.ndarray, inputs: Any) -> bool:
    sums_to_one = (outputs >= 0).all() and np.allclose(outputs.sum(axis=-1), 1, atol=0.02)
    if outputs.shape[-1] > 1 and outputs.ndim > 1 and sums_to_one:
        return True
    if inputs is None:
        inputs = ops.zeros((len(outputs), *spec.data.input_shape))
    return spec.network.is_the_users and stays_within_0_and_1(model, inputs, outputs)


def _named(
    name: str, role: str, network: Network, logits: bool, cuts_at_0: bool = False
) -> PerSample:
    function: Any = getattr(network.module, name, None)
    if function is None:
        catalogue = keras.losses if role == "loss" else keras.metrics
        with suppress(ValueError):  # `get` knows short names such as mse, but not every function
            function = getattr(catalogue, name, None) or catalogue.get(name)
        if not inspect.isfunction(function):
            raise UserError(
                f"The {role} '{name}' is neither a function in the network's file nor a Keras "
                "function, such as mean_squared_error."
            )
        if "from_logits" in inspect.signature(function).parameters:
            function = partial(function, from_logits=logits)
        elif cuts_at_0 and function is keras.metrics.binary_accuracy:
            function = partial(function, threshold=0.0)

    def per_sample(targets: Any, outputs: Any) -> Any:
        if len(targets.shape) == 1 and tuple(outputs.shape[1:]) == (1,):
            targets = targets[:, None]  # or they would broadcast to every pair of samples
        values = ops.cast(function(targets, outputs), "float32")
        if len(values.shape) == 0:
            raise UserError(f"The {role} '{name}' must give one value a sample, not their mean.")
        inner = tuple(range(1, len(values.shape)))
        return ops.mean(values, inner) if inner else values

    return per_sample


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
