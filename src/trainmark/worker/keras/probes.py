"""Finding out by trial what a model expects and gives, since its code can say it in any way."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any

import keras
import numpy as np
from keras import ops

from trainmark.spec.errors import UserError
from trainmark.spec.run import RunSpec
from trainmark.worker.keras.models import every_layer

# Dividing by 255, by 127.5, and by a standard deviation of pixels such as 58 all fall in here.
_RESCALING_GAINS = (1 / 1000, 1 / 20)
_LARGEST_MEAN_OF_SCALED_PIXELS = 20


def as_array(tensor: Any) -> np.ndarray:
    return np.asarray(ops.convert_to_numpy(ops.cast(tensor, "float32")))


@contextmanager
def without_effect(model: keras.Model, weights: list[Any] | None = None) -> Iterator[None]:
    """A pass inside, even in training mode, changes no statistic and uses up no random number."""
    values = [(variable, variable.value) for variable in model.variables]
    values += zip(model.trainable_variables, weights or [], strict=False)
    with ExitStack() as stack:
        if keras.backend.backend() == "torch":  # whose modules keep state that Keras does not see
            torch = sys.modules["torch"]
            gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
            stack.enter_context(torch.random.fork_rng(gpus))
            for buffer in model.buffers():
                stack.callback(buffer.data.copy_, buffer.detach().clone())
        with keras.StatelessScope(values, collect_losses=True):
            yield


def differentiate(model: keras.Model, loss: Callable[[], Any]) -> None:
    """A forward and a backward pass that have no effect. JAX only traces them."""
    backend = keras.backend.backend()
    library = sys.modules[backend]
    weights = [variable.value for variable in model.trainable_variables]

    def at(weights: list[Any]) -> Any:
        with without_effect(model, weights):
            return loss()

    if backend == "jax":
        library.eval_shape(library.grad(at), weights)
    elif backend == "torch":
        with without_effect(model):
            library.autograd.grad(loss(), weights, allow_unused=True)
    else:
        weights = [library.convert_to_tensor(each) for each in weights]  # one replica's copy
        with library.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            value = at(weights)
        tape.gradient(value, weights)


def stays_within_0_and_1(model: keras.Model, answer: Callable[[], np.ndarray]) -> bool:
    """Logits can lie there too, until their weights are pushed about."""

    def escapes(values: np.ndarray) -> bool:
        return bool(((values < 0) | (values > 1)).any())

    if escapes(answer()):
        return False
    # All of a deep network's weights at once may overflow, which shows nothing.
    every = model.trainable_variables
    biases = [variable for variable in every if variable.name in ("bias", "beta")]
    for variables, sign in product((every[-2:], biases, every), (1, -1)):
        with _pushed(variables, sign):
            if escapes(answer()):
                return False
    return True


@contextmanager
def _pushed(variables: list[Any], sign: int) -> Iterator[None]:
    random = np.random.RandomState(0)
    before = [np.array(variable.numpy()) for variable in variables]
    for variable, value in zip(variables, before, strict=True):
        size = 3 / np.sqrt(np.prod(value.shape[:-1])) if value.ndim > 1 else 10
        variable.assign(
            np.asarray(value + sign * size * random.normal(size=value.shape), value.dtype)
        )
    try:
        yield
    finally:
        for variable, value in zip(variables, before, strict=True):
            variable.assign(value)


def wants_raw_pixels(spec: RunSpec, model: keras.Model, samples: np.ndarray) -> bool:
    """Whether pixels should reach it from 0 to 255, as it would rescale them a second time."""
    if spec.network.pixels or samples.dtype != np.uint8:
        return spec.network.pixels == "raw"
    if not spec.network.is_the_users:
        return False
    dark = np.random.RandomState(0).uniform(0, 0.5, samples.shape).astype(np.float32)
    low, high = (_at_first_weights(model, images) for images in (dark, dark + 0.5))
    if low is None or high is None:
        return False
    gain = np.abs(high - low).mean() / 0.5
    shifted = np.abs(low).mean() > _LARGEST_MEAN_OF_SCALED_PIXELS
    if not (_RESCALING_GAINS[0] < gain < _RESCALING_GAINS[1] or (shifted and gain < 2)):
        return False
    rescalings = (x for x in every_layer(model) if isinstance(x, keras.layers.Rescaling))
    if spec.network.application or any(np.max(layer.scale) < 0.01 for layer in rescalings):
        return True
    raise UserError(
        f"Network '{spec.cell.network}' seems to rescale pixels itself, and they would reach it "
        "from 0 to 1. Give it `pixels: raw` for 0 to 255, or `pixels: scaled` if 0 to 1 is right."
    )


def _at_first_weights(model: keras.Model, images: np.ndarray) -> np.ndarray | None:
    """What has become of the images when they reach the first layer that can learn."""
    seen: list[Any] = []

    def watched(call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            seen.extend([] if seen else keras.tree.flatten(args)[:1])
            return call(*args, **kwargs)

        return wrapper

    learners = [layer for layer in every_layer(model) if layer._trainable_variables]
    for layer in learners:
        vars(layer)["call"] = watched(layer.call)
    try:
        model(ops.convert_to_tensor(images), training=False)
    finally:
        for layer in learners:
            del vars(layer)["call"]
    return as_array(seen[0]) if seen else None
