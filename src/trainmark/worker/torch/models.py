"""Making the module that a spec names: a built-in twin, the user's code or a library's model."""

import importlib
import math
import random
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from trainmark.networks.catalog import BUILTIN
from trainmark.spec.errors import UserError
from trainmark.spec.run import RunSpec
from trainmark.worker.feed import Split
from trainmark.worker.torch.libraries import LIBRARIES
from trainmark.worker.users_code import users_module


@dataclass(frozen=True)
class Network:
    model: Any
    module: ModuleType | None = None  # where a named loss or metric is looked for first
    default_loss: str | None = None


def load_network(spec: RunSpec, source: str | None, split: Split, kinds: int | None) -> Network:
    """`kinds` is the size of the vocabulary, if the inputs are tokens."""
    network, data = spec.network, spec.data
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(spec.run_seed)
    if network.library:
        outputs = data.classes or math.prod(split.y.shape[1:])
        return Network(LIBRARIES[network.library](spec, str(source), outputs, kinds))
    shape: Any = data.input_shape
    if len(data.inputs) > 1 and not data.tokens:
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
    return Network(built, module)
