"""A model with its objective and optimizer: what every engine trains, in Keras's own ops."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops, tree
from keras.src.backend.common import get_keras_mask, set_keras_mask

from trainmark.spec.errors import UserError
from trainmark.spec.run import RunSpec
from trainmark.worker.keras.compiled import (
    carried_states,
    compile_for_fit,
    fixed_batch,
    is_stateful,
    own_step,
    refuse_what_cannot_be_honoured,
    replaced_optimizer,
)
from trainmark.worker.keras.flops import counting
from trainmark.worker.keras.models import (
    choose_rnn_kernel,
    drawn_from_numpy,
    every_layer,
    load_network,
)
from trainmark.worker.keras.objective import Objective, choose_objective
from trainmark.worker.keras.optimizers import Rates, follows_a_recipe, make_optimizer
from trainmark.worker.keras.padding import with_mask_input
from trainmark.worker.keras.probes import differentiate, wants_raw_pixels, without_effect


def as_inputs(x: Any, raw: bool = False) -> Any:
    """Pixels stay uint8, a quarter of the size, until they are in a batch."""
    if keras.backend.standardize_dtype(x.dtype) == "uint8":
        return ops.cast(x, "float32") if raw else ops.cast(x, "float32") / 255.0
    return x


@dataclass(frozen=True)
class Task:
    model: keras.Model
    optimizer: keras.Optimizer
    in_training: Objective
    in_testing: Objective  # a model may give logits in one mode, and probabilities in the other
    test_samples: int = 0
    adds_loss: bool = False  # that depends on the batch, when it is tested
    masks_outputs: bool = False
    forward_flops: int | None = None
    training_flops: int | None = None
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

    def compile(self, jit: bool) -> None:
        objective = self.in_training
        compile_for_fit(self.model, self.optimizer, objective.loss, objective.metric, jit)

    def answer(self, x: Any, training: bool) -> tuple[Any, list[Any]]:
        """The outputs, and what regularizers and `add_loss` add to their loss."""
        outputs = self.model(as_inputs(x, self.raw_pixels), training=training)
        return outputs, [ops.sum(ops.cast(each, "float32")) for each in self.model.losses]

    def objective(self, x: Any, y: Any, replicas: int = 1) -> tuple[Any, Any]:
        """What to differentiate, and this replica's share of the batch's mean loss and metric.

        Replicas' gradients are summed, so each contributes its share of the mean.
        """
        shares = _scores(self.in_training, y, *self.answer(x, training=True))
        if replicas > 1:
            shares = [share / replicas for share in shares]
        return self.optimizer.scale_loss(shares[0]), ops.stack(shares)

    def test_totals(self, x: Any, y: Any, real: Any) -> Any:
        """The summed loss and metric of the samples that are `real` rather than padding."""
        outputs, penalties = self.answer(x, training=False)
        scores = ops.stack(_scores(self.in_testing, y, outputs, penalties))
        count, rows = ops.sum(ops.cast(real, "float32")), x.shape[0]
        if last := self.test_samples % rows:  # a loss need not be a mean, so padding is cut off
            if self.adds_loss:
                outputs, penalties = self.answer(x[:last], training=False)
            outputs = tree.map_structure(partial(_first_rows, last), outputs)
            of_last = ops.stack(_scores(self.in_testing, y[:last], outputs, penalties))
            scores = ops.where(count < rows, of_last, scores)
        return ops.where(count > 0, count * scores, 0.0)


def _scores(objective: Objective, y: Any, outputs: Any, penalties: list[Any]) -> list[Any]:
    metric = objective.metric(y, outputs) if objective.metric else ops.zeros(())
    return [sum(penalties, objective.loss(y, outputs)), metric]


def _first_rows(count: int, outputs: Any) -> Any:
    """With what Keras has attached to them for its losses."""
    if not len(outputs.shape):
        return outputs
    rows = outputs[:count]
    if (mask := get_keras_mask(outputs)) is not None:
        set_keras_mask(rows, mask[:count])
    if (logits := getattr(outputs, "_keras_logits", None)) is not None:
        rows._keras_logits = logits[:count]
    return rows


def build_task(spec: RunSpec, source: str | None, samples: np.ndarray, targets: np.ndarray) -> Task:
    """It learns about the model from passes over these few samples, in both modes."""
    precision = spec.cell.precision
    keras.config.set_dtype_policy(precision if precision.startswith("mixed") else "float32")
    keras.utils.set_random_seed(spec.run_seed)
    with drawn_from_numpy(spec.run_seed):
        network = load_network(spec, source, samples.dtype == np.uint8)
        refuse_what_cannot_be_honoured(spec, network.model)
        network = replace(network, model=(model := with_mask_input(network.model, spec)))
        if rows := fixed_batch(model) or (is_stateful(model) and spec.cell.batch):
            samples, targets = (np.resize(a, (rows, *a.shape[1:])) for a in (samples, targets))
        inputs = as_inputs(ops.convert_to_tensor(samples))
        if not model.built or not model.weights:  # a subclassed model builds on its first call
            model(inputs, training=False)
        if not all(layer.built for layer in every_layer(model)):  # some serve only in training
            with without_effect(model):
                model(inputs, training=True)
        raw = network.wants_raw_pixels or wants_raw_pixels(spec, model, samples)
        inputs = as_inputs(ops.convert_to_tensor(samples), raw)
        choose_rnn_kernel(model, spec)
    if not model.trainable_variables:
        raise UserError(f"Network '{spec.cell.network}' has no weights to train.")

    def answer(training: bool) -> Any:
        with without_effect(model):
            return model(inputs, training=training)

    def adds_loss(training: bool) -> bool:
        with without_effect(model):
            model(inputs, training=training)
            return len(model.losses) > sum(bool(v.regularizer) for v in model.trainable_weights)

    if spec.network.is_the_users:
        adds = [adds_loss(training) for training in (True, False)]
        in_training, in_testing = (
            choose_objective(network, spec, targets, partial(answer, training), any(adds))
            for training in (True, False)
        )
    else:
        adds, outputs = [False, False], answer(False)
        in_training = in_testing = choose_objective(network, spec, targets, lambda: outputs, False)
    for layer in every_layer(model):
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            layer.reset_state()
    warnings = list(replaced_optimizer(spec, model))
    if raw and not (spec.network.pixels or network.wants_raw_pixels):
        warnings.append(
            "The model rescales pixels itself, so it gets them from 0 to 255. "
            "Set `pixels: raw` on the network to say so."
        )
    settings, scale_loss = spec.training.optimizer, precision == "mixed_float16"
    rates = Rates(spec) if follows_a_recipe(settings) else None
    # A saved optimizer that is not used would keep its state in memory.
    optimizer = make_optimizer(settings, scale_loss, vars(model).pop("optimizer", None), rates)
    vars(model)["optimizer"] = None
    if not optimizer.built:
        optimizer.build(model.trainable_variables)
    task = Task(
        model,
        optimizer,
        in_training,
        in_testing,
        spec.data.test_samples,
        adds_loss=adds[1] and not rows,
        masks_outputs=spec.network.is_the_users
        and any(get_keras_mask(each) is not None for each in tree.flatten(answer(False))),
        raw_pixels=raw,
        warnings=tuple(warnings),
        keeps_its_rate=settings.name == "model" or rates is not None,
    )
    # A step of its own may make any number of passes.
    return task if own_step(model) else _with_flops(task, samples, targets)


def _with_flops(task: Task, samples: np.ndarray, targets: np.ndarray) -> Task:
    x, y = ops.convert_to_tensor(samples), ops.convert_to_tensor(targets)
    with counting(task.model) as count:
        differentiate(task.model, lambda: _scores(task.in_training, y, *task.answer(x, True))[0])
    forward, both = count.flops(len(samples)), count.flops(len(samples), backward=True)
    return replace(task, forward_flops=forward, training_flops=both)
