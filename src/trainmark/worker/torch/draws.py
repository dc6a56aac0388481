"""Building a model without keeping its random weights, which can be drawn again one at a time.

On the meta device nothing would be drawn, and so the weights would not be those of a run that is
not sharded. Here each is drawn as usual and then freed, and only the way to it is kept.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainmark.worker.torch.calling import Tensor

Rows = Callable[[slice], Tensor]  # gives some rows of a weight that is not in memory
_OVERWRITING = {"normal_", "uniform_", "zero_", "fill_"}


@dataclass(frozen=True)
class _Write:
    view: Callable[[Any], Tensor]  # of a storage, the part that is written
    write: Callable[[Tensor], object]
    randomness: Tensor


@dataclass(frozen=True)
class _Recipe:
    nbytes: int
    writes: list[_Write]

    def replay(self, storage: Any) -> Any:
        storage.resize_(self.nbytes)
        with torch.random.fork_rng(devices=[]):
            for each in self.writes:
                torch.set_rng_state(each.randomness)
                each.write(each.view(storage))
        return storage

    def rows(self, view: Callable[[Any], Tensor], rows: slice) -> Tensor:
        return view(self.replay(torch.UntypedStorage()))[rows]


def _view_like(tensor: Tensor) -> Callable[[Any], Tensor]:
    dtype, layout = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())
    return lambda storage: torch.empty(0, dtype=dtype).set_(storage, *layout)


class Forgetting(TorchDispatchMode):
    """A weight that is computed from other tensors has no recipe, and stays in memory."""

    def __init__(self) -> None:
        super().__init__()
        self._recipes: WeakKeyDictionary[Any, _Recipe] = WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, recipes = kwargs or {}, self._recipes
        given = tree_leaves((args, kwargs))
        tensors = [each for each in given if torch.is_tensor(each) and each.layout == torch.strided]
        changes = func._schema.is_mutable
        can_repeat = changes and len(tensors) == 1 and torch.Tag.inplace_view not in func.tags
        can_repeat &= not any(isinstance(each, torch.Generator) for each in given)
        if can_repeat and func.overloadpacket.__name__ in _OVERWRITING:
            self._start_afresh(tensors[0])
        freed = {each.untyped_storage() for each in tensors} & set(recipes)
        for storage in freed:
            if func.is_view:
                storage.resize_(recipes[storage].nbytes)
            else:
                recipes[storage].replay(storage)
        randomness = torch.get_rng_state()
        result = func(*args, **kwargs)
        for storage in freed:
            if can_repeat:
                write = partial(_apply, func, args[1:], kwargs)
                recipes[storage].writes.append(_Write(_view_like(args[0]), write, randomness))
            elif changes:
                del recipes[storage]
                continue
            storage.resize_(0)
        return result

    def _start_afresh(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if type(tensor) is torch.nn.Parameter and tensor.is_cpu and tensor.ndim > 1:
            nbytes = self._recipes[storage].nbytes if storage in self._recipes else storage.nbytes()
            if tensor.nbytes == nbytes and storage.resizable():
                self._recipes[storage] = _Recipe(nbytes, [])

    def hand_over(self, model: Any) -> dict[Tensor, Rows]:
        """The parameters that it returns hold zeros from now on, in no memory."""
        forgotten: dict[Tensor, Rows] = {}
        for each in model.parameters():
            if recipe := self._recipes.get(each.untyped_storage()):
                forgotten[each] = partial(recipe.rows, _view_like(each))
                each.data = each.new_zeros(()).expand(each.shape)
        for storage, recipe in list(self._recipes.items()):  # to which something else still points
            recipe.replay(storage)
        return forgotten


def _apply(func: Any, args: Any, kwargs: Any, tensor: Tensor) -> None:
    func(tensor, *args, **kwargs)
