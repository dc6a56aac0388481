"""Making the model that a spec names: built in, the user's code, an application or a saved file."""

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import keras

from trainmark.networks.catalog import BUILTIN
from trainmark.spec.errors import UserError, suggestion
from trainmark.spec.run import RunSpec
from trainmark.worker.keras.rnn_kernels import set_kernel
from trainmark.worker.users_code import users_module


@dataclass(frozen=True)
class Network:
    model: keras.Model
    module: ModuleType | None = None  # where a named loss or metric is looked for first
    default_loss: str | None = None


def every_layer(model: keras.Model) -> list[keras.Layer]:
    return list(model._flatten_layers())


def load_network(spec: RunSpec, source: str | None) -> Network:
    network, shape, classes = spec.network, spec.data.input_shape, spec.data.classes
    if network.saved:
        return Network(_saved(str(source), spec.training.optimizer.name == "model"))
    if network.application:
        return Network(_application(network.application, shape, classes, network.args))
    if network.function:
        module_name, _, function = network.function.rpartition(":")
        module = users_module(Path(str(source)), module_name)
        built = getattr(module, function)(shape, classes, **network.args)
        return Network(_as_keras_model(built, function), module)
    builtin = BUILTIN[network.builtin or spec.cell.network]
    module = importlib.import_module(f"trainmark.networks.{builtin.module}")
    return Network(
        module.build(shape, classes, **builtin.args | network.args), module, builtin.loss
    )


def _saved(path: str, with_optimizer: bool) -> keras.Model:
    model = keras.saving.load_model(path, compile=with_optimizer, safe_mode=True)
    # The file holds the precision that it was saved with; the cell's is the one to measure.
    for layer in every_layer(model):
        layer.dtype_policy = keras.config.dtype_policy()
    return model


def _application(
    name: str, shape: tuple[int, ...], classes: int, args: dict[str, Any]
) -> keras.Model:
    known = [name for name in dir(keras.applications) if name[0].isupper()]
    if name not in known:
        raise UserError(f"keras.applications has no '{name}'. {suggestion(name, known)}")
    defaults = {"weights": None, "input_shape": shape, "classes": classes}
    return getattr(keras.applications, name)(**defaults | {"classifier_activation": None} | args)


def _as_keras_model(built: Any, function: str) -> keras.Model:
    if isinstance(built, keras.Model):
        return built
    if keras.backend.backend() == "torch" and isinstance(built, sys.modules["torch"].nn.Module):
        from trainmark.worker.keras.torch_module import ModuleAsModel

        return ModuleAsModel(built)
    raise UserError(
        f"{function}() returned a {type(built).__name__}. It must return a keras.Model, or a "
        "torch.nn.Module under `framework: torch`."
    )


def choose_rnn_kernel(model: keras.Model, spec: RunSpec) -> None:
    kinds = keras.layers.LSTM | keras.layers.GRU
    set_kernel([layer for layer in every_layer(model) if isinstance(layer, kinds)], spec)
