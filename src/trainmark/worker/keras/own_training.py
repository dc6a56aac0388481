"""What a model says about its own training, which a study must honour or else mention."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from trainmark.spec.errors import UserError
from trainmark.spec.run import RunSpec
from trainmark.worker.keras.models import every_layer
from trainmark.worker.outcomes import Unsupported


def own_method(model: keras.Model, *names: str) -> str | None:
    """The first of these that the model defines in place of Keras's."""
    own = (
        n
        for n in names
        if n in vars(model) or getattr(type(model), n) is not getattr(keras.Model, n)
    )
    return next(own, None)


def own_step(model: keras.Model) -> str | None:
    return own_method(model, "train_step", "compute_loss", "make_train_function")


def carried_states(model: keras.Model) -> list[Any]:
    """Those of stateful recurrent layers, which Keras leaves out of a model's variables."""
    layers = (x for x in every_layer(model) if isinstance(x, keras.layers.RNN) and x.stateful)
    known = set(map(id, model.variables))
    states = keras.tree.flatten([layer.states for layer in layers])
    return [state for state in states if state is not None and id(state) not in known]


def is_stateful(model: keras.Model) -> bool:
    return any(isinstance(x, keras.layers.RNN) and x.stateful for x in every_layer(model))


def fixed_batch(model: keras.Model) -> int | None:
    inputs = getattr(model, "inputs", None) if model.built else None
    return inputs[0].shape[0] if inputs else None


def refuse_what_cannot_be_honoured(spec: RunSpec, model: keras.Model) -> None:
    cell, replicas = spec.cell, spec.shape.total_replicas
    if cell.loop == "tuned" and (method := own_step(model)):
        raise Unsupported(
            f"The model has its own {method}, which the tuned loop would skip. Use `loop: fit`."
        )
    if (batch := fixed_batch(model)) and batch * (replicas or 1) != cell.batch:
        raise Unsupported(f"The model's input fixes its batch at {batch} on each replica.")
    if is_stateful(model) and replicas != 1:
        raise Unsupported("A stateful recurrent layer keeps one state, so it takes one replica.")


def replaced_optimizer(spec: RunSpec, model: keras.Model) -> Iterator[str]:
    chosen, own = spec.training.optimizer.name, getattr(model, "optimizer", None)
    if own is not None and chosen != "model":
        kind = type(getattr(own, "inner_optimizer", own)).__name__
        yield (
            f"The model was compiled with {kind}, and is trained with the study's optimizer "
            f"({chosen}) instead. Set `optimizer: {{name: model}}` to use its own."
        )


def logs_a_running_mean(model: keras.Model, loss: float, step: str = "train_step") -> bool:
    """A step of the model's own may return the loss of its batch instead."""
    if not own_method(model, step):
        return True
    means = (each for each in model.metrics if isinstance(each, keras.metrics.Mean))
    return any(math.isclose(loss, float(mean.result()), rel_tol=1e-6) for mean in means)


def own_test_loss(model: keras.Model, batches: Iterator[Any], sizes: list[int]) -> float:
    """As the model's own test_step or compute_loss has it."""
    losses: list[float] = []

    def keep(batch: int, logs: dict[str, float]) -> None:
        if "loss" not in logs:
            raise UserError("The model's test_step must return its loss under the key 'loss'.")
        losses.append(logs["loss"])

    keeper = keras.callbacks.Callback()
    keeper.on_test_batch_end = keep
    model.evaluate(batches, steps=len(sizes), verbose=0, callbacks=[keeper])
    if logs_a_running_mean(model, losses[-1], "test_step"):
        return losses[-1]
    return float(np.average(losses, weights=sizes))
