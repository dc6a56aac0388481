"""Making the module that a spec names: a built-in twin, the user's code or a library's model."""

import importlib
import math
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from trainmark.networks.catalog import BUILTIN
from trainmark.spec.errors import UserError
from trainmark.spec.run import RunSpec
from trainmark.worker.torch.libraries import library_model
from trainmark.worker.torch.modes import seed_all
from trainmark.worker.torch.samples import Samples
from trainmark.worker.users_code import users_module


@dataclass(frozen=True)
class Network:
    model: Any
    module: ModuleType | None = None  # where a named loss or metric is looked for first
    default_loss: str | None = None
    vocabulary: int | None = None  # of the data
    preprocessing: Any = None  # a module that the images pass through first
    settings: dict[str, Any] = field(default_factory=dict)  # that each call of the model gets


def load_network(spec: RunSpec, source: str | None, samples: Samples, kinds: int | None) -> Network:
    """`kinds` is the size of the vocabulary, if the inputs are tokens."""
    network, data, split = spec.network, spec.data, samples.split
    seed_all(spec.run_seed)
    if network.library:
        outputs = data.classes or math.prod(split.y.shape[1:])
        model, preprocessing, settings = library_model(spec, str(source), samples, outputs, kinds)
        return Network(model, vocabulary=kinds, preprocessing=preprocessing, settings=settings)
    shape: Any = data.input_shape
    if not data.has_one_input:
        shapes = (array.shape[1:] for array in (split.x, *split.more))
        shape = dict(zip(data.inputs, shapes, strict=True))
    classes = data.classes if network.task == "classification" else kinds
    if not network.function:
        builtin = BUILTIN[network.builtin or spec.cell.network]
        twin = importlib.import_module(f"trainmark.networks.native.{builtin.module}")
        return Network(
            twin.build(shape, classes, **builtin.args | network.args), twin, builtin.loss
        )
    module_name, _, function = network.function.rpartition(":")
    module = users_module(Path(str(source)), module_name)
    built = getattr(module, function)(shape, classes, **network.args)
    if not isinstance(built, torch.nn.Module):
        raise UserError(
            f"{function}() returned a {type(built).__name__}. It must return a torch.nn.Module, "
            "or a keras.Model from a file that imports keras."
        )
    return Network(built, module, vocabulary=kinds)
