"""Making the model that a spec names, with initial weights that depend on the seed alone."""

import importlib
import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import keras
import numpy as np
from keras.src.initializers import random_initializers

from trainmark.networks.catalog import BUILTIN
from trainmark.spec.errors import UserError, suggestion
from trainmark.spec.run import RunSpec
from trainmark.worker.keras.rnn_kernels import set_kernel
from trainmark.worker.outcomes import cause_in
from trainmark.worker.users_code import users_module

_IMAGENET_CLASSES = 1000
_FIRST_DEFAULT_SEED = 2**30  # clear of the small seeds that people choose


@dataclass(frozen=True)
class Network:
    model: keras.Model
    module: ModuleType | None = None  # where a named loss or metric is looked for first
    default_loss: str | None = None
    wants_raw_pixels: bool = False  # if that is known without a trial


def every_layer(model: keras.Model) -> list[keras.Layer]:
    return list(model._flatten_layers())


def load_network(spec: RunSpec, source: str | None, pixels: bool = False) -> Network:
    """`pixels` is whether the samples are bytes."""
    network, shape, classes = spec.network, spec.data.input_shape, spec.data.classes
    if network.saved:
        return Network(_saved(str(source), spec))
    if network.application:
        return _application(network.application, spec, pixels)
    if network.function:
        module_name, _, function = network.function.rpartition(":")
        module = users_module(Path(str(source)), module_name)
        built = getattr(module, function)(shape, classes, **network.args)
        return Network(_as_keras_model(built, function, spec), module)
    builtin = BUILTIN[network.builtin or spec.cell.network]
    module = importlib.import_module(f"trainmark.networks.{builtin.module}")
    return Network(
        module.build(shape, classes, **builtin.args | network.args), module, builtin.loss
    )


def _saved(path: str, spec: RunSpec) -> keras.Model:
    try:
        model = keras.saving.load_model(path, safe_mode=True)
    except (TypeError, ValueError) as error:
        model = keras.saving.load_model(path, compile=False, safe_mode=True)
        if not spec.network.loss:
            raise UserError(
                f"{Path(path).name} was compiled with code that the file does not hold. Name the "
                "network's `loss`, or load the file in a function of your own, with its "
                f"custom_objects. ({cause_in(str(error))[:80]})"
            ) from error
    # The file holds the precision that it was saved with; the cell's is the one to measure.
    for layer in every_layer(model):
        layer.dtype_policy = keras.config.dtype_policy()
    return model


def _application(name: str, spec: RunSpec, pixels: bool) -> Network:
    known = [name for name in dir(keras.applications) if name[0].isupper()]
    if name not in known:
        raise UserError(f"keras.applications has no '{name}'. {suggestion(name, known)}")
    build, shape, classes = (
        getattr(keras.applications, name),
        spec.data.input_shape,
        spec.data.classes,
    )
    args: dict[str, Any] = {
        "weights": None,
        "input_shape": shape,
        "classes": classes,
        "classifier_activation": None,
    }
    args |= spec.network.args
    if new_head := args["weights"] == "imagenet" and args["classes"] not in (0, _IMAGENET_CLASSES):
        args = {"pooling": "avg"} | args | {"include_top": False}
    model = build(**args)
    preprocesses = bool(args["weights"]) and pixels and not spec.network.pixels
    if not (new_head or preprocesses):
        return Network(model)
    if preprocesses and not args.get("include_preprocessing", True):
        raise UserError(
            f"The weights of {name} need the preprocessing that `include_preprocessing` leaves "
            "out. Remove that argument, or say with `pixels` what the model should get."
        )
    inputs = x = keras.Input(shape)
    if preprocesses:
        preprocess = sys.modules[build.__module__].preprocess_input
        x = keras.layers.Lambda(preprocess, output_shape=shape)(x)
    x = model(x)
    if new_head:
        x = keras.layers.Dense(args["classes"])(keras.layers.Flatten()(x))
    return Network(keras.Model(inputs, x), wants_raw_pixels=preprocesses)


def _as_keras_model(built: Any, function: str, spec: RunSpec) -> keras.Model:
    if isinstance(built, keras.Model):
        return built
    if keras.backend.backend() == "torch" and isinstance(built, sys.modules["torch"].nn.Module):
        from trainmark.worker.keras.torch_module import (
            ModuleAsModel,
            refuse_what_keras_cannot_train,
        )

        refuse_what_keras_cannot_train(built, spec)
        return ModuleAsModel(built)
    raise UserError(
        f"{function}() returned a {type(built).__name__}. It must return a keras.Model, or a "
        "torch.nn.Module under `framework: torch`."
    )


def choose_rnn_kernel(model: keras.Model, spec: RunSpec) -> None:
    kinds = keras.layers.LSTM | keras.layers.GRU
    set_kernel([layer for layer in every_layer(model) if isinstance(layer, kinds)], spec)


class _NumpyDraws:
    """Stands in for the module through which Keras's initializers draw.

    Each draw follows from its initializer's own seed, since frameworks differ in how often they
    call one while building. RandomState's stream is frozen for good.
    """

    def __init__(self, run_seed: int) -> None:
        self._run_seed = run_seed
        self._default_seeds = itertools.count(_FIRST_DEFAULT_SEED)

    def __getattr__(self, name: str) -> Any:
        return getattr(keras.src.backend.random, name)

    def make_default_seed(self) -> int:
        return next(self._default_seeds)

    def _stream(self, options: dict[str, Any]) -> np.random.RandomState:
        seed = options.get("seed")
        own = seed % 2**32 if isinstance(seed, int) else self.make_default_seed()
        return np.random.RandomState([self._run_seed, own])

    def uniform(self, shape: Any, minval: float, maxval: float, **options: Any) -> Any:
        return _tensor(self._stream(options).uniform(minval, maxval, shape), options)

    def normal(self, shape: Any, mean: float = 0.0, stddev: float = 1.0, **options: Any) -> Any:
        return _tensor(self._stream(options).normal(mean, stddev, shape), options)

    def truncated_normal(self, shape: Any, mean: float, stddev: float, **options: Any) -> Any:
        stream = self._stream(options)
        values = np.asarray(stream.normal(0.0, 1.0, shape))
        while (outside := np.abs(values) > 2).any():
            values[outside] = stream.normal(0.0, 1.0, outside.sum())
        return _tensor(mean + stddev * values, options)


def _tensor(values: Any, options: dict[str, Any]) -> Any:
    return keras.ops.convert_to_tensor(np.float32(values), options.get("dtype") or "float32")


@contextmanager
def drawn_from_numpy(seed: int) -> Iterator[None]:
    """Should Keras stop drawing through this module, the audit's sketch of the weights shows it."""
    own = random_initializers.random
    random_initializers.random = _NumpyDraws(seed)
    try:
        yield
    finally:
        random_initializers.random = own
