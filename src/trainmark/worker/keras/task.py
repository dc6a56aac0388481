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
from trainmark.worker.keras.optimizers import make_optimizer


def as_inputs(x: Any) -> Any:
    """Pixels stay uint8, a quarter of the size, until they are in a batch."""
    if keras.backend.standardize_dtype(x.dtype) == "uint8":
        return ops.cast(x, "float32") / 255.0
    return x


@dataclass(frozen=True)
class Task:
    model: keras.Model
    optimizer: keras.Optimizer
    loss: PerSample
    metric: PerSample | None
    forward_flops: int | None

    @property
    def variables(self) -> list[Any]:
        """All that training changes: weights, statistics, random state and the optimizer's."""
        return [*self.model.variables, *self.optimizer.variables]

    @property
    def seed_generators(self) -> list[Any]:
        return [seeds for layer in every_layer(self.model) for seeds in layer._seed_generators]

    def scores(self, x: Any, y: Any, training: bool) -> tuple[Any, Any]:
        """The loss, with any regularizers, and the metric of each sample."""
        outputs = ops.cast(self.model(as_inputs(x), training=training), "float32")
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
    inputs = as_inputs(ops.convert_to_tensor(samples))
    with drawn_from_numpy(spec.run_seed):
        network = load_network(spec, source)
        model = network.model
        if not model.built or not model.weights:  # a subclassed model builds on its first call
            model(inputs, training=False)
        choose_rnn_kernel(model, spec)
        with counting(model) as count:
            outputs = model(inputs, training=False)
    if keras.tree.is_nested(outputs) or not model.trainable_variables:
        raise UserError(f"Network '{spec.cell.network}' needs one output, and weights to train.")
    outputs = ops.convert_to_numpy(ops.cast(outputs, "float32"))
    loss, metric = choose_objective(network, spec, outputs)
    optimizer = make_optimizer(spec.training.optimizer, precision == "mixed_float16")
    optimizer.build(model.trainable_variables)
    return Task(model, optimizer, loss, metric, count.flops(len(samples)))
