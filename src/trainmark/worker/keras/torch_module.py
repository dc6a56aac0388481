"""A plain torch.nn.Module, made to look like the Keras model that the loop trains."""

import inspect
from typing import Any

import keras
import torch

from trainmark.spec.run import RunSpec
from trainmark.worker.outcomes import Unsupported

_ADVICE = "Keras would train it otherwise. It needs `loop: tuned`, and no loss that only Keras has."


def refuse_what_keras_cannot_train(module: torch.nn.Module, spec: RunSpec) -> None:
    """Keras hands a module one array, and its optimizers take dense gradients."""
    names = list(inspect.signature(module.forward).parameters)[1:]
    for name in names:
        is_mask = "mask" in name and "attention_mask" in spec.data.inputs
        if is_mask or (
            name in ("labels", "label", "targets", "target", "y") and not spec.network.loss
        ):
            raise Unsupported(f"The module's forward takes `{name}`, so {_ADVICE}")
    if any(getattr(part, "sparse", None) is True for part in module.modules()):
        raise Unsupported(f"The module has sparse gradients, so {_ADVICE}")


class ModuleAsModel(keras.Model):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(autocast=False)
        self.wrapped = keras.layers.TorchModuleWrapper(module)
        self.wrapped.autocast = False

    def call(self, inputs: Any, training: bool = False) -> Any:
        mixed = self.compute_dtype != "float32"
        dtype = getattr(torch, self.compute_dtype) if mixed else None
        with torch.autocast(inputs.device.type, dtype, enabled=mixed):
            outputs = self.wrapped(inputs, training=training)
        if not isinstance(outputs, torch.Tensor) or not outputs.ndim:
            raise Unsupported(f"The module does not return one array of outputs, so {_ADVICE}")
        return outputs
