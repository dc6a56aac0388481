"""What a Keras model says about its own training: its loss, its metrics and its own steps."""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import keras
import numpy as np
from keras import ops, tree
from keras.src.losses.loss import scale_loss_for_distribution, unscale_loss_for_distribution
from keras.src.trainers.compile_utils import CompileLoss, CompileMetrics, MetricsList

from trainmark.spec.errors import UserError
from trainmark.spec.run import RunSpec
from trainmark.worker.keras.models import every_layer
from trainmark.worker.keras.probes import as_array
from trainmark.worker.outcomes import Unsupported, cause_in

Score = Callable[[Any, Any], Any]  # of (targets, outputs)
Form = Callable[[Any], Any]  # from the dataset's targets to those that a loss takes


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


@dataclass(frozen=True)
class _Term:
    output: int  # its place among the flattened outputs
    loss: keras.Loss
    weight: float
    form: Form
    reduces_itself: bool  # its function returns one number, which Keras then leaves alone

    def __call__(self, targets: Any, outputs: Any) -> Any:
        value = ops.cast(self.loss(self.form(targets), outputs), "float32")
        # The mean over the replicas must be the whole batch's value. Keras aims at their sum.
        return self.weight * (
            value if self.reduces_itself else unscale_loss_for_distribution(value)
        )


@dataclass(frozen=True)
class CompiledLoss:
    terms: list[_Term]
    chief: _Term  # whose output the metric is of

    def __call__(self, targets: Any, outputs: Any) -> Any:
        flat = tree.flatten(outputs)
        return reduce(operator.add, [term(targets, flat[term.output]) for term in self.terms])

    @property
    def main(self) -> int:
        return self.chief.output

    @property
    def takes_logits(self) -> bool | None:
        """Whether two classes part at 0 rather than at 0.5. None if the loss is not Keras's."""
        loss = self.chief.loss
        if not _is_of_keras(loss):
            return None
        return getattr(loss, "from_logits", "hinge" in getattr(loss, "fn", type(loss)).__name__)


def _is_of_keras(loss: keras.Loss) -> bool:
    return getattr(getattr(loss, "fn", loss), "__module__", "").startswith("keras.")


def compiled_loss(
    model: keras.Model, spec: RunSpec, targets: np.ndarray, outputs: Any
) -> CompiledLoss | None:
    """Every output that has a loss gets the dataset's targets."""
    if (compiled := getattr(model, "_compile_loss", None)) is None:
        return None
    compiled.build(tree.map_structure(lambda _: targets, outputs), outputs)
    flat, terms = tree.flatten(outputs), []
    places = tree.pack_sequence_as(compiled._y_pred_build_structure, list(range(len(flat))))
    start = f"Network '{spec.cell.network}' was compiled with"
    classes = spec.data.classes
    advice = "Let the network's `loss` name a function in its file instead."
    for path, loss, weight, _ in compiled._flat_losses:
        place = reduce(operator.getitem, path, places)
        if loss.reduction in (None, "none") or tree.is_nested(place):
            raise UserError(f"{start} a loss that is not one number for one output. {advice}")
        try:
            form, reduces_itself = _form_for(loss, targets, as_array(flat[place]), classes)
        except Exception as error:
            raise UserError(
                f"{start} the loss {loss.name}, which fails on outputs of shape "
                f"{tuple(flat[place].shape[1:])} and the targets of '{spec.data.name}', of shape "
                f"{targets.shape[1:]}: {cause_in(str(error))} {advice}"
            ) from error
        terms.append(_Term(place, loss, 1.0 if weight is None else weight, form, reduces_itself))
    shapes = {tuple(flat[term.output].shape[1:]) for term in terms}
    has_part_of_targets = targets.ndim > 1 and shapes != {targets.shape[1:]}
    if len(terms) > 1 and (len(shapes) > 1 or (has_part_of_targets and not classes)):
        raise UserError(
            f"{start} losses for outputs that need different targets, and '{spec.data.name}' has "
            f"one array of them. {advice}"
        )
    watched = _metrics_by_output(model, targets, outputs)
    chief = max(terms, key=lambda t: (bool(watched[t.output]), t.weight), default=None)
    return CompiledLoss(terms, chief) if chief else None


def _form_for(
    loss: keras.Loss, targets: np.ndarray, outputs: np.ndarray, classes: int
) -> tuple[Form, bool]:
    """The labels as they are, or else one-hot or as a column, whichever the loss can read."""
    # With as many rows as classes, labels would broadcast against the outputs.
    rows = next(count for count in range(2, 99) if count not in outputs.shape[1:])
    targets, outputs = (np.resize(each, (rows, *each.shape[1:])) for each in (targets, outputs))

    def values(given: Any) -> np.ndarray:
        pair = (ops.convert_to_tensor(as_array(each), loss.dtype) for each in (given, outputs))
        return as_array(loss.call(*pair))

    if _is_of_keras(loss) and outputs.shape[-1] == 1 and targets.size != outputs.size:
        raise ValueError("it would compare each output with several targets.")
    form: Form = _as_they_are
    try:
        values(targets)
    except Exception:
        are_labels = targets.dtype.kind in "iu" and (classes or targets.ndim > 1)
        if not are_labels or outputs.shape != (*targets.shape, classes or outputs.shape[-1]):
            raise
        form = partial(ops.one_hot, num_classes=outputs.shape[-1], dtype="float32")
        hot = np.eye(outputs.shape[-1], dtype=np.float32)[np.zeros_like(targets)]
        if np.array_equal(values(hot), values(np.ones_like(hot))):  # it reads one column alone
            form = partial(ops.expand_dims, axis=-1)
    return form, values(form(targets)).ndim == 0


def _as_they_are(targets: Any) -> Any:
    return targets


def compiled_metrics(
    model: keras.Model, targets: np.ndarray, outputs: Any, loss: CompiledLoss | None
) -> Iterator[tuple[str, Score]]:
    """By name, those that are a mean over samples. Others, such as AUC, have no value a step."""
    form = loss.chief.form if loss else _as_they_are
    for metric in _metrics_by_output(model, form(targets), outputs)[loss.main if loss else 0]:
        if isinstance(metric, keras.metrics.MeanMetricWrapper):
            yield metric.name, partial(_of_metric, metric, form)


def _of_metric(metric: keras.Metric, form: Form, targets: Any, outputs: Any) -> Any:
    return metric._fn(form(targets), outputs, **metric._fn_kwargs)


def _metrics_by_output(model: keras.Model, targets: Any, outputs: Any) -> list[list[Any]]:
    flat = tree.flatten(outputs)
    if (compiled := getattr(model, "_compile_metrics", None)) is None:
        return [[] for _ in flat]
    compiled.build(tree.map_structure(lambda _: targets, outputs), outputs)
    places = compiled._flatten_y(tree.pack_sequence_as(outputs, list(range(len(flat)))))
    lists = zip(places, compiled._flat_metrics, compiled._flat_weighted_metrics, strict=True)
    return [
        [metric for each in both if each for metric in each.metrics]
        for _, *both in sorted(lists, key=operator.itemgetter(0))
    ]


def compile_for_fit(
    model: keras.Model, optimizer: keras.Optimizer, loss: Score, metric: Score | None, jit: bool
) -> None:
    """`compile` itself would hand each output to the loss alone, and the targets as floats."""
    # A `compile` of the model's own has done its work, and may take other arguments.
    keras.Model.compile(model, optimizer, jit_compile=jit, auto_scale_loss=False)
    vars(model)["_compile_loss"] = _WholeLoss(loss)
    vars(model)["_compile_metrics"] = _WholeMetric(metric) if metric else None


class _WholeLoss(CompileLoss):
    def __init__(self, loss: Score) -> None:
        super().__init__(None)
        self._loss, self.built = loss, True

    def call(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return scale_loss_for_distribution(self._loss(y_true, y_pred))


class _WholeMetric(CompileMetrics):
    def __init__(self, metric: Score) -> None:
        super().__init__(None, None)
        lists = [MetricsList([keras.metrics.Mean(name="score")])]
        self.__dict__.update(
            _score=metric, _flat_metrics=lists, _flat_weighted_metrics=[], built=True
        )

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        self.metrics[0].update_state(self._score(y_true, y_pred))
