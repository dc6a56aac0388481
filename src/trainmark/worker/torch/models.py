"""Making the module that a spec names: a built-in twin, the user's code or a library's model."""

import importlib
import math
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from trainmark.job import Job
from trainmark.networks.catalog import BUILTIN
from trainmark.spec.errors import UserError
from trainmark.worker.torch.libraries import library_model
from trainmark.worker.torch.modes import seed_all
from trainmark.worker.torch.samples import Samples
from trainmark.worker.users_code import users_module

_ASKS_FOR_KERNELS = re.compile(rb"(import|from) kernels\b|kernels-community/|(use|all)_kernels")


@dataclass(frozen=True)
class Network:
    model: Any
    module: ModuleType | None = None  # where a named loss or metric is looked for first
    default_loss: str | None = None
    vocabulary: int | None = None  # of the data
    preprocessing: Any = None  # a module that the images pass through first
    settings: dict[str, Any] = field(default_factory=dict)  # that each call of the model gets
    unread: dict[str, Any] = field(default_factory=dict)  # weights to read once it is sharded


def load_network(job: Job, samples: Samples, kinds: int | None, weights: bool = True) -> Network:
    """`kinds` is the size of the vocabulary. Without `weights`, no saved ones are read."""
    spec, source = job.spec, job.source
    _keep_hub_code_out(job)
    network, data, split = spec.network, spec.data, samples.split
    seed_all(spec.run_seed)
    if network.library:
        outputs = data.classes or math.prod(split.y.shape[1:])
        model, preprocessing, settings, unread = library_model(
            spec, str(source), samples, outputs, kinds, weights
        )
        return Network(model, None, None, kinds, preprocessing, settings, unread)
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


def _keep_hub_code_out(job: Job) -> None:
    """Where `kernels` is installed, transformers downloads and runs code by default.

    It does so for the layers of any pretrained model, and in place of a missing flash-attn.
    """
    code = [Path(file).read_bytes() for file in job.files if file.endswith(".py")]
    if any(map(_ASKS_FOR_KERNELS.search, code)):
        return
    switch = os.environ.setdefault("USE_HUB_KERNELS", "NO")
    named = [
        str(value) for name, value in job.spec.network.args.items() if "implementation" in name
    ]
    if switch.upper() not in ("1", "ON", "YES", "TRUE") and "/" not in "".join(named):
        sys.modules["kernels"] = None  # type: ignore[assignment]
