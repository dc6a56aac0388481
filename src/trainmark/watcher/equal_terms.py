"""In the audit, what is random in a script is made the same for every way of writing it."""

import os
import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainmark.watcher.channel import settings
from trainmark.watcher.patching import after_import, around

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")


def seed() -> int:
    """Each rank has its own, or one that does not share its gradients could pass."""
    processes = sys.modules.get("multiprocessing.process")
    number = processes.current_process().name.rpartition("-")[2] if processes else ""
    spawned = int(number) - 1 if number.isdigit() else 0
    return (settings().seed or 0) + int(os.environ.get("RANK", spawned))


def seed_python() -> None:
    random.seed(seed())
    after_import("numpy.random", _seed_numpy)


def _seed_numpy(generators: Any) -> None:
    generators.seed(seed())
    draws = random.Random(seed())

    @around(generators, "default_rng")
    def _(original: Any, seed: Any = None) -> Any:
        return original(draws.getrandbits(32) if seed is None else seed)


def equalize_pytorch(torch: Any) -> None:
    torch.manual_seed(seed())
    _scale_in_place_of_dropout(torch)

    @around(torch, "randperm")  # through which all of PyTorch's samplers shuffle
    def _permutation(original: Any, n: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or "out" in options:
            return original(n, **options)
        order = original(n, generator=torch.Generator().manual_seed(int(n)), device="cpu")
        return order.to(options.get("device") or "cpu", options.get("dtype") or order.dtype)

    @around(torch.utils.data._utils.fetch._MapDatasetFetcher, "fetch")
    def _fetch(original: Any, fetcher: Any, indices: Any) -> Any:
        """A sample is augmented in the same way, whichever process reads it."""
        dataset = fetcher.dataset
        is_batched = getattr(dataset, "__getitems__", None) and type(dataset).__name__ != "Subset"
        with _generators_kept(torch):
            if is_batched or not fetcher.auto_collation:
                _seed_by(torch, indices)
                return original(fetcher, indices)
            samples = []
            for index in indices:
                _seed_by(torch, index)
                samples.append(dataset[index])
            return fetcher.collate_fn(samples)


def _scale_in_place_of_dropout(torch: Any) -> None:
    """Kernels differ in their draws. A factor is the same in all, and still shows the rate."""
    functional = torch.nn.functional

    def scaled(
        input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> torch.Tensor:
        return input * (1 - p / 2) if training else input

    for name in _DROPOUTS:
        setattr(functional, name, scaled)

    @around(functional, "scaled_dot_product_attention")
    def _(original: Any, *args: Any, dropout_p: float = 0.0, **kwargs: Any) -> Any:
        if len(args) > 4:
            dropout_p, args = args[4], (*args[:4], 0.0, *args[5:])
        return original(*args, **kwargs) * (1 - dropout_p / 2)


def _seed_by(torch: Any, index: object) -> None:
    number = zlib.crc32(repr(index).encode())
    torch.default_generator.manual_seed(number)
    random.seed(number)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(number)


@contextmanager
def _generators_kept(torch: Any) -> Iterator[None]:
    numpy = sys.modules.get("numpy.random")
    states = torch.get_rng_state(), random.getstate(), numpy and numpy.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        if numpy:
            numpy.set_state(states[2])


def generator_states(torch: Any) -> list[int]:
    """A number for each global generator, which changes with every draw."""
    states = [torch.get_rng_state().tolist(), random.getstate()[1]]
    if numpy := sys.modules.get("numpy.random"):
        states.append([*numpy.get_state()[1].tolist(), numpy.get_state()[2]])
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state().tolist())
    return [hash(tuple(state)) for state in states]
