"""The `rnn_kernel` axis: making Keras's recurrent layers take a kernel, or say why they cannot."""

import importlib
from collections.abc import Callable
from typing import Any

import keras

from trainmark.spec.run import RunSpec
from trainmark.worker.outcomes import Unsupported


def set_kernel(layers: list[keras.Layer], spec: RunSpec) -> None:
    cell = spec.cell
    if cell.rnn_kernel != "auto" and not layers:
        raise Unsupported(f"{cell.network} has no LSTM or GRU for the {cell.rnn_kernel} kernel.")
    if cell.rnn_kernel == "cudnn" and cell.framework == "torch":
        _forbid_fallback()
    for layer in layers:
        if cell.rnn_kernel == "block":
            from trainmark.worker.keras.block_lstm import use_block_kernel

            use_block_kernel(layer)
        elif cell.rnn_kernel == "cudnn":
            if cell.framework == "jax" and isinstance(layer, keras.layers.GRU):
                raise Unsupported("JAX has no cuDNN GRU, only an LSTM.")
            layer.use_cudnn = True  # which raises, where "auto" would fall back in silence
        elif cell.rnn_kernel == "generic" or _cudnn_would_break(spec, layer):
            # Keras decided against compiling as it made the layer, with cuDNN in mind.
            layer.use_cudnn, layer.supports_jit = False, True


def _cudnn_would_break(spec: RunSpec, layer: keras.Layer) -> bool:
    """Where `auto` would take cuDNN, and then fail or give up something that was asked for."""
    if spec.cell.framework == "jax" and isinstance(layer, keras.layers.LSTM):
        # Its call has no half types, and XLA cannot share it out among devices.
        return spec.cell.precision.startswith("mixed") or spec.shape.replicas != 1
    return spec.cell.framework == "tensorflow" and spec.cell.jit


def _forbid_fallback() -> None:
    """Under PyTorch, Keras hides any error of cuDNN's, out of memory too, behind a plain loop."""
    backend = importlib.import_module("keras.src.backend.torch.rnn")
    errors: list[Exception] = [Unsupported("cuDNN cannot run this recurrent layer's settings.")]

    def watched(call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                return call(*args, **kwargs)
            except Exception as error:
                errors.append(error)
                raise

        return wrapper

    def refuse(*_: Any, **__: Any) -> None:
        raise errors[-1]

    for kind in ("lstm", "gru"):
        setattr(backend, f"_cudnn_{kind}", watched(getattr(backend, f"_cudnn_{kind}")))
        setattr(backend, f"_fallback_{kind}", refuse)
