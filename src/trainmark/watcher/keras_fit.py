"""Keras's `fit`, watched through one more callback."""

import inspect
import sys
from contextlib import suppress
from typing import Any

from trainmark.watcher.batches import Timed, arrays_in
from trainmark.watcher.channel import Report, settings
from trainmark.watcher.equal_terms import seed
from trainmark.watcher.first_steps import MOST_ROWS, SAMPLED, FirstSteps, stride_for
from trainmark.watcher.patching import around
from trainmark.watcher.stopwatch import stopwatch

_BATCHES_AHEAD = 4  # a guess, for the buffers that tf.data sizes by itself
_SETTINGS = ("learning_rate", "beta_1", "beta_2", "epsilon", "weight_decay", "momentum")
_MIXED = {"mixed_bfloat16": "bfloat16", "mixed_float16": "float16"}


def watch(keras: Any) -> None:
    if not hasattr(keras, "Model"):
        return
    is_audit = settings().seed is not None
    if is_audit:
        keras.utils.set_random_seed(seed())
        keras.layers.Dropout.call = _scaled

    class Watching(keras.callbacks.Callback):
        """It has no hook at a batch's end, for which Keras would wait for the device."""

        def __init__(self, fit: _Fit) -> None:
            super().__init__()
            self.fit = fit

        def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
            self.fit.begin_batch(batch)

        def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
            self.fit.begin_epoch()

        def on_test_begin(self, logs: Any = None) -> None:
            self.fit.end_epoch(self.params.get("steps"))

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            self.fit.end_epoch(self.params.get("steps"))

    @around(keras.Model, "fit")
    def _(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        plain = inspect.unwrap(original)
        given = inspect.signature(plain).bind(model, *args, **kwargs).arguments
        del given["self"]
        fit = _Fit(keras, model, given, is_audit)
        callbacks = given.get("callbacks") or []
        if isinstance(callbacks, keras.callbacks.CallbackList):
            callbacks.append(Watching(fit))
        else:
            listed = callbacks if isinstance(callbacks, list | tuple) else [callbacks]
            given["callbacks"] = [*listed, Watching(fit)]
        Timed.expects_updates = True
        stopwatch.additions.append(fit.add_to)
        return original(model, **given | ({"shuffle": False} if is_audit else {}))


def _scaled(layer: Any, inputs: Any, training: bool = False) -> Any:
    return inputs * (1 - layer.rate / 2) if training else inputs


class _Fit:
    def __init__(self, keras: Any, model: Any, given: dict[str, Any], is_audit: bool) -> None:
        self._keras, self._model, self._given = keras, model, given
        self._begun: int | None = None  # the number of the batch that began the step under way
        self._done = 0  # batches of this epoch
        self._counted_at = -1
        self._a_batch: float | None = None
        self._accumulates = getattr(model.optimizer, "gradient_accumulation_steps", None) or 1
        self._audit = _Audit(keras, model, given) if is_audit else None
        is_arrays = next(arrays_in(given.get("x")), None) is not None
        self._ahead = 0 if is_arrays else _BATCHES_AHEAD + _prefetched(given.get("x"))

    def begin_epoch(self) -> None:
        """An epoch's last batch may be short, and is not timed."""
        self._begun, self._done = None, 0

    def end_epoch(self, batches: int | None) -> None:
        if batches == 1 and self._begun == 0:  # its only batch is a whole one
            self.begin_batch(1)
        stopwatch.suspend()

    def begin_batch(self, number: int) -> None:
        stopwatch.source, stopwatch.batches_ahead = "fit", self._ahead
        stopwatch.begin_first_step()
        self._done = number
        if self._begun is None:
            self._begun = number
            if self._audit:
                self._audit.begin()
            stopwatch.resume()
        elif steps := (number - self._begun) // self._accumulates:
            self._begun = number
            if self._a_batch is None:
                self._count()
            if self._audit:
                self._audit.end_step(self._a_batch and self._a_batch * self._accumulates)
            batches = steps * self._accumulates
            stopwatch.end_step(lambda: (self._count() and batches * self._a_batch, None), steps)  # type: ignore[operator]

    def add_to(self, report: Report) -> None:
        if (loss := _tracked(self._model, "total")) is not None:
            report.is_finite = abs(loss) < float("inf")

    def _count(self) -> float | None:
        """Keras weighs each batch's loss by its samples, so its mean has counted them."""
        if self._done and stopwatch.steps != self._counted_at:
            self._counted_at = stopwatch.steps
            if samples := _tracked(self._model, "count"):
                self._a_batch = samples / self._done
            elif not self._ahead:
                self._a_batch = self._given.get("batch_size") or 32
        return self._a_batch


def _prefetched(dataset: Any) -> int:
    """The sizes that the script has given to `prefetch`."""
    is_prefetch = type(dataset).__name__.endswith("PrefetchDataset")
    own = max(0, int(dataset._buffer_size)) if is_prefetch else 0
    return own + sum(map(_prefetched, getattr(dataset, "_inputs", list)()))


def _tracked(model: Any, part: str) -> float | None:
    if getattr(model, "_jax_state", None) and not getattr(model, "_jax_state_synced", True):
        model.jax_state_sync()
    with suppress(AttributeError):
        return float(getattr(model._loss_tracker, part).numpy())
    return None


class _Audit:
    """Keras keeps its gradients inside its compiled step, so only the updates are seen."""

    def __init__(self, keras: Any, model: Any, given: dict[str, Any]) -> None:
        self._numpy = numpy = sys.modules["numpy"]
        self._model, self._loss = model, (0.0, 0.0)
        self._steps = FirstSteps(numpy.array)
        self._before: dict[int, Any] = {}
        data: Any = given.get("x"), given.get("y")
        if hasattr(data[0], "element_spec"):
            data = next(iter(data[0]))
        if not model.built and isinstance(data, tuple) and next(arrays_in(data[0]), None):
            model(keras.tree.map_structure(lambda array: array[:2], data[0]))
        for number, (name, array) in enumerate(arrays_in(data), 1):
            rows = numpy.asarray(array[: min(64, MOST_ROWS)])
            if rows.dtype.kind in "fiub":
                self._steps.add_rows("fed", name or f"input {number}", rows.reshape(len(rows), -1))

    def begin(self) -> None:
        self._loss = 0.0, 0.0
        for number, weight in enumerate(self._model.weights if not self._before else ()):
            values, name = self._values(weight), getattr(weight, "path", weight.name)
            self._steps.add_parameter(number, name, weight.shape, self._sample(values))
            if weight.trainable and values.ndim:
                values[..., ::2] *= 1 + settings().nudge
                values[..., 1::2] *= 1 - settings().nudge
                weight.assign(values)
            self._before[number] = self._sample(values)
        for layer in self._model._flatten_layers():
            if policy := _MIXED.get(getattr(layer.dtype_policy, "name", "")):
                self._steps.found["precision"] = policy

    def end_step(self, samples: float | None) -> None:
        total, count = (_tracked(self._model, part) or 0.0 for part in ("total", "count"))
        if count > self._loss[1]:
            self._steps.step["losses"].append((total - self._loss[0]) / (count - self._loss[1]))
        self._loss = total, count
        config = self._model.optimizer.get_config()
        stated = {k: float(config[k]) for k in _SETTINGS if isinstance(config.get(k), int | float)}
        for number, weight in enumerate(self._model.weights):
            if weight.trainable and number in self._before:
                values, own = self._values(weight), self._steps.parameters[number]
                before, self._before[number] = self._before[number], self._sample(values)
                own["updates"].append(
                    self._steps.sketch(self._before[number] - before, values.size)
                )
                own["settings"].append(stated)
        self._steps.end_step(samples)

    def _values(self, weight: Any) -> Any:
        return self._numpy.array(weight.numpy(), dtype="float64")

    def _sample(self, values: Any) -> Any:
        return values.reshape(-1)[:: stride_for(values.size, SAMPLED)].copy()
