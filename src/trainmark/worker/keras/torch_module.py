"""A plain torch.nn.Module, made to look like the Keras model that the loop trains."""

from typing import Any

import keras
import torch


class ModuleAsModel(keras.Model):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(autocast=False)
        self.wrapped = keras.layers.TorchModuleWrapper(module)
        self.wrapped.autocast = False

    def call(self, inputs: Any, training: bool = False) -> Any:
        mixed = self.compute_dtype != "float32"
        dtype = getattr(torch, self.compute_dtype) if mixed else None
        with torch.autocast(inputs.device.type, dtype, enabled=mixed):
            return self.wrapped(inputs, training=training)
