"""A model with its objective and optimizer: what every engine trains, in Keras's own ops."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from trainmark.spec.errors import UserError
from trainmark.spec.run import RunSpec
from trainmark.worker.keras.flops import counting
from trainmark.worker.keras.initial_weights import drawn_from_numpy
from trainmark.worker.keras.models import choose_rnn_kernel, every_layer, load_network
from trainmark.worker.keras.objective import PerSample, choose_objective
from trainmark.worker.keras.optimizers import Rates, follows_a_recipe, make_optimizer
from trainmark.worker.keras.own_training import (
    carried_states,
    fixed_batch,
    is_stateful,
    own_step,
    refuse_what_cannot_be_honoured,
    replaced_in,
)
from trainmark.worker.keras.probes import as_array, wants_raw_pixels


def as_inputs(x: Any, raw: bool = False) -> Any:
    """Pixels stay uint8, a quarter of the size, until they are in a batch."""
    if keras.backend.standardize_dtype(x.dtype) == "uint8":
        return ops.cast(x, "float32") if raw else ops.cast(x, "float32") / 255.0
    return x


@dataclass(frozen=True)
class Task:
    model: keras.Model
    optimizer: keras.Optimizer
    loss: PerSample
    metric: PerSample | None
    forward_flops: int | None
    raw_pixels: bool = False
    warnings: tuple[str, ...] = ()
    keeps_its_rate: bool = False  # as the model's own optimizer does

    @property
    def variables(self) -> list[Any]:
        """All that training changes: weights, statistics, random state and the optimizer's."""
        return [*self.model.variables, *self.optimizer.variables, *carried_states(self.model)]

    def set_rate(self, rate: float) -> None:
        if not self.keeps_its_rate:
            self.optimizer.learning_rate = rate

    @property
    def seed_generators(self) -> list[Any]:
        return [seeds for layer in every_layer(self.model) for seeds in layer._seed_generators]

    def scores(self, x: Any, y: Any, training: bool) -> tuple[Any, Any]:
        """The loss, with any regularizers, and the metric of each sample."""
        outputs = ops.cast(self.model(as_inputs(x, self.raw_pixels), training=training), "float32")
        losses = self.loss(y, outputs)
        for penalty in self.model.losses:
            losses += ops.sum(ops.cast(penalty, "float32"))
        return losses, self.metric(y, outputs) if self.metric else ops.zeros_like(losses)

    def objective(self, x: Any, y: Any, replicas: int = 1) -> tuple[Any, Any]:
        """What to differentiate, and this replica's share of the batch's mean loss and metric.

        Replicas' gradients are summed, so each contributes its share of the mean.
        """
        shares = [ops.mean(values) for values in self.scores(x, y, training=True)]
        if replicas > 1:
            shares = [share / replicas for share in shares]
        return self.optimizer.scale_loss(shares[0]), ops.stack(shares)

    def test_totals(self, x: Any, y: Any, real: Any) -> Any:
        """The summed loss and metric of the samples that are `real` rather than padding."""
        scores = self.scores(x, y, training=False)
        return ops.stack([ops.sum(ops.where(real, values, 0.0)) for values in scores])


def build_task(spec: RunSpec, source: str | None, samples: np.ndarray) -> Task:
    precision = spec.cell.precision
    keras.config.set_dtype_policy(precision if precision.startswith("mixed") else "float32")
    keras.utils.set_random_seed(spec.run_seed)
    with drawn_from_numpy(spec.run_seed):
        network = load_network(spec, source)
        model = network.model
        refuse_what_cannot_be_honoured(spec, model)
        if rows := fixed_batch(model) or (is_stateful(model) and spec.cell.batch):
            samples = np.resize(samples, (rows, *samples.shape[1:]))
        inputs = as_inputs(ops.convert_to_tensor(samples))
        if not model.built or not model.weights:  # a subclassed model builds on its first call
            model(inputs, training=False)
        raw = wants_raw_pixels(spec, model, samples)
        inputs = as_inputs(ops.convert_to_tensor(samples), raw)
        choose_rnn_kernel(model, spec)
        with counting(model) as count:
            outputs = model(inputs, training=False)
    if keras.tree.is_nested(outputs) or not model.trainable_variables:
        raise UserError(f"Network '{spec.cell.network}' needs one output, and weights to train.")
    outputs = as_array(outputs)
    loss, metric = choose_objective(network, spec, outputs, inputs)
    for layer in every_layer(model):
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            layer.reset_state()
    warnings = list(replaced_in(spec, model))
    if raw and not spec.network.pixels:
        warnings.append(
            "The model rescales pixels itself, so it gets them from 0 to 255. "
            "Set `pixels: raw` on the network to say so."
        )
    settings, scale_loss = spec.training.optimizer, precision == "mixed_float16"
    rates = Rates(spec) if follows_a_recipe(settings) else None
    optimizer = make_optimizer(settings, scale_loss, getattr(model, "optimizer", None), rates)
    if not optimizer.built:
        optimizer.build(model.trainable_variables)
    # A step of its own may make any number of passes.
    flops = None if own_step(model) else count.flops(len(samples))
    keeps_its_rate = settings.name == "model" or rates is not None
    return Task(model, optimizer, loss, metric, flops, raw, tuple(warnings), keeps_its_rate)
