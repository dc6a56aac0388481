"""Passes that are run only to see what a model does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainmark.worker.torch.answers import Tensors, tensors_in
from trainmark.worker.torch.calling import Tensor
from trainmark.worker.torch.modes import keeping_state, seed_all
from trainmark.worker.torch.objective import Objective

Batch = list[Tensor]
_READS = {"item", "tolist", "numpy", "equal", "allclose", "nonzero", "unique", "masked_select"}
_READS |= {"__array__", "__bool__", "__contains__", "__float__", "__index__", "__int__"}
_DRAWS = {"bernoulli", "bernoulli_", "multinomial", "rand", "randint", "randperm", "uniform_"}


def answered(objective: Objective, batch: Batch) -> Tensors:
    """Each such pass draws the same random numbers and starts from the same statistics."""

    def answer() -> Tensors:
        seed_all(0)
        with keeping_state(objective):
            return tensors_in(objective.answer(*batch))

    found: Tensors = sparing_memory(answer)
    if objective.spec.network.library == "transformers":  # whose loss includes all its terms
        return {path: part for path, part in found.items() if path in (("loss",), ("logits",))}
    return found


def sparing_memory(forward: Callable[[], Any]) -> Any:
    """Its graph holds no activations, or it could run out of memory where a step does not."""

    def missing(_: None) -> Tensor:
        raise RuntimeError("No activations were kept.")

    with suppress(RuntimeError), torch.autograd.graph.saved_tensors_hooks(lambda _: None, missing):
        return forward()
    return forward()  # it may take gradients inside its forward pass


def distance(one: Tensor, other: Tensor) -> float:
    return float((one - other).detach().float().abs().nan_to_num(nan=torch.inf).max())


@contextmanager
def awake(model: Any) -> Iterator[None]:
    """Weights that start at zero would hide what the outputs depend on."""
    asleep = [
        each.data for each in model.parameters() if each.is_floating_point() and not each.any()
    ]
    sums = [each.normal_(0, 0.02).sum() for each in asleep]
    try:
        yield
    finally:
        for each, before in zip(asleep, sums, strict=True):
            if each.sum() == before:  # or the model has set them from its first batch
                each.zero_()


@contextmanager
def scaled(parameters: list[Tensor], factor: float) -> Iterator[None]:
    originals = [each.data.clone() for each in parameters]
    for each in parameters:
        each.data.mul_(factor)
    try:
        yield
    finally:
        for each, original in zip(parameters, originals, strict=True):
            each.data.copy_(original)


class Watch(TorchFunctionMode):
    """What a model's Python code does with tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.reads_values = False  # on which it may then branch
        self.coins: list[Tensor] = []  # the random numbers that it drew, other than whole masks
        self.logits: Tensor | None = None  # of its first cross-entropy
        self.ignored: int | None = None  # the label that this skips

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        selects = name == "__getitem__" and getattr(args[1], "dtype", None) == torch.bool
        self.reads_values |= name in _READS or selects or (name == "where" and len(args) == 1)
        if name in _DRAWS and result.ndim <= 1:
            self.coins.append(result)
        if name in ("lt", "__lt__") and isinstance(args[1], int | float) and not args[1]:
            self.coins = [coin for coin in self.coins if coin is not args[0]]  # a rate of 0
        if func in (functional.cross_entropy, functional.nll_loss) and self.logits is None:
            self.logits, self.ignored = args[0].detach(), kwargs["ignore_index"]
        return result
