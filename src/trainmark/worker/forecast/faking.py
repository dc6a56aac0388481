"""Running a model on fake tensors, while small values such as masks and positions stay real.

Models choose their path by those values. On fake ones, transformers would take the path that it
has for compilers, and build a mask where a real step calls a causal kernel.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from trainmark.worker.torch.calling import Tensor

aten = torch.ops.aten
Signature = tuple[Any, ...]
Listener = Callable[[Signature, Any, Any, Any], None]  # also of the arguments and the result

_CPU = torch.device("cpu")
_MOST_REAL_BYTES = {"fractions": 2**24, "integers": 2**27, "together": 2**29}
_MOST_OPS = 1_000_000
_UNSET = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
_CHOICES = (aten.topk, aten.argmax, aten.max, aten.sort)
_DRAWS = (aten.rand, aten.uniform_)
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_KNOWN_LIBRARIES = ("aten", "prims", "transformers")


class Unforecastable(Exception):
    """The step cannot be run without real values, or on ops whose cost is not known."""


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def _outline(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_outline, value))
    return value, type(value)  # as 1 and 1.0 give results of different types


class Faking(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.mode = FakeTensorMode(allow_fallback_kernels=False)
        self._listener: Listener | None = None
        self.guesses = False  # that a value which is not known is 0
        self.is_routing = False  # so that each choice goes round the experts
        self.has_routed = False
        self._results: dict[Signature, Any] = {}
        self._unknown: weakref.WeakSet[Any] = weakref.WeakSet()  # real, but overwritten by fakes
        self._of_the_data: weakref.WeakSet[Any] = weakref.WeakSet()
        self._real_bytes = self._ops = 0

    def fake(self, like: Tensor, shape: Any = None) -> Tensor:
        with torch._C._DisableTorchDispatch():
            meta = torch.empty_strided(
                shape or like.shape, like.stride(), dtype=like.dtype, device="meta"
            )
            return FakeTensor(self.mode, meta, _CPU)

    def from_the_data(self, tensor: Tensor) -> Tensor:
        self._of_the_data.add(tensor.untyped_storage())
        return tensor

    @contextmanager
    def guessing(self) -> Iterator[None]:
        """For code whose branches do not bear on a step, such as an initializer's."""
        self.guesses = True
        try:
            yield
        finally:
            self.guesses = False

    @contextmanager
    def heard_by(self, listener: Listener) -> Iterator[None]:
        self._listener, self._ops = listener, 0
        try:
            yield
        finally:
            self._listener = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and the wrapper that would say so slows every op."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), named: Any = None) -> Any:
        if op.namespace == "prim":
            return args[0].fake_device if op is torch.ops.prim.device.default else op(*args)
        named, self._ops = named or {}, self._ops + 1
        if self._ops > _MOST_OPS:
            raise Unforecastable(f"It runs more than {_MOST_OPS:,} ops.")
        given = tensors_in([args, *named.values()])
        if op.namespace not in _KNOWN_LIBRARIES:
            if given:
                raise Unforecastable(f"It calls the custom kernel {op.name()}.")
            return op(*args, **named)  # such as the profiler's marks
        if "sparse" in op.name() or any(tensor.layout != torch.strided for tensor in given):
            raise Unforecastable("It has sparse tensors, whose size depends on the data.")
        signature = op, _outline(args), _outline(list(named.items()))
        result = self._result(signature, args, named, given)
        if self._listener and op.overloadpacket in _DRAWS and result.numel() == 1:
            result.fill_(0.5)  # so that LayerDrop keeps every layer, as some step will
        if self._listener:
            self._listener(signature, args, named, result)
        return result

    def _result(self, signature: Signature, args: Any, named: Any, given: list[Tensor]) -> Any:
        op = signature[0]
        is_known = all(map(self._is_known, given))
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return self._view(op, args, named)
        if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            args = args[0], self._as_positions(op, args[1], is_known), *args[2:]
            signature = op, _outline(args), signature[2]
        elif _READS.intersection(op.tags) and named.get("output_size") is None:
            return self._read(op, args, named, given, is_known)
        if op._schema.is_mutable:
            return self._real(op, args, named, given) if is_known else self._write(op, args, named)
        result = self._fake_result(signature, args, named)
        is_unset = op.overloadpacket in _UNSET and result.is_floating_point()
        if is_known and not is_unset and all(map(self._may_be_real, tensors_in(result))):
            return self._real(op, args, named, given)
        if self.is_routing and op.overloadpacket in _CHOICES and args[0].is_floating_point():
            return self._evenly(result, args[0].shape[-1])
        return result

    def _is_known(self, tensor: Tensor) -> bool:
        return not (isinstance(tensor, FakeTensor) or tensor.untyped_storage() in self._unknown)

    def _may_be_real(self, tensor: Tensor) -> bool:
        kind, size = "fractions" if tensor.is_floating_point() else "integers", tensor.nbytes
        return bool(
            size <= min(_MOST_REAL_BYTES[kind], _MOST_REAL_BYTES["together"] - self._real_bytes)
        )

    def _real(self, op: Any, args: Any, named: Any, given: list[Tensor]) -> Any:
        result, before = op(*args, **named), {tensor.untyped_storage() for tensor in given}
        for storage in (tensor.untyped_storage() for tensor in tensors_in(result)):
            if any(each in self._of_the_data for each in before):
                self._of_the_data.add(storage)
            if storage not in before:
                self._count_real(storage.nbytes())
                weakref.finalize(storage, self._count_real, -storage.nbytes())
        return result

    def _count_real(self, size: int) -> None:
        self._real_bytes += size

    def _view(self, op: Any, args: Any, named: Any) -> Any:
        if not isinstance(args[0], FakeTensor) or not op.is_view:
            return op(*args, **named)
        with fake_tensor.in_kernel_invocation_manager(self.mode):
            result = op(*args, **named)
        wrapped = [FakeTensor(self.mode, meta, _CPU) for meta in tensors_in(result)]
        return wrapped[0] if isinstance(result, torch.Tensor) else wrapped

    def _write(self, op: Any, args: Any, named: Any) -> Any:
        """An op in place changes no shape, so there is nothing to run."""
        if "out" in named or op.name().startswith("aten::rrelu"):
            return self._on_fakes(op, args, named)
        for tensor in written_by(op, args, named):
            if not isinstance(tensor, FakeTensor):
                self._unknown.add(tensor.untyped_storage())
        returns = op._schema.returns
        if len(returns) == 1 and returns[0].alias_info:
            return args[0]
        return self._on_fakes(op, args, named) if returns else None

    def _fake_result(self, signature: Signature, args: Any, named: Any) -> Any:
        """Layers repeat, and PyTorch takes ten times as long to look a result up."""
        if signature not in self._results:
            self._results[signature] = self._on_fakes(signature[0], args, named)
        known = self._results[signature]
        if signature[0] is aten._unsafe_view.default:  # a view that autograd is not told of
            return self._view(aten.view.default, args, named)
        if isinstance(known, torch.Tensor):
            return self.fake(known)
        return tree_map_only(torch.Tensor, self.fake, known)

    def _on_fakes(self, op: Any, args: Any, named: Any) -> Any:
        args, named = tree_map_only(torch.Tensor, self.fake, (args, named))
        with self.mode:
            return op(*args, **named)

    def _read(self, op: Any, args: Any, named: Any, given: list[Tensor], is_known: bool) -> Any:
        gives_a_shape = torch.Tag.dynamic_output_shape in op.tags
        if is_known and not (gives_a_shape and self._depends_on_the_data(given)):
            return self._real(op, args, named, given)
        if gives_a_shape:
            raise Unforecastable(f"A shape depends on the data, in {op.overloadpacket.__name__}.")
        if not self.guesses:
            raise Unforecastable("It reads a tensor's value in Python, and may branch on it.")
        is_a_number = op.overloadpacket is aten._local_scalar_dense
        return torch.zeros((), dtype=args[0].dtype).item() if is_a_number else False

    def _depends_on_the_data(self, given: list[Tensor]) -> bool:
        return any(tensor.untyped_storage() in self._of_the_data for tensor in given)

    def _as_positions(self, op: Any, indices: list[Any], is_known: bool) -> list[Any]:
        """A mask selects as many rows as it has trues. Filling them with one value needs none."""
        if op.overloadpacket is not aten.index:
            return indices
        positions = []
        for index in indices:
            if index is None or index.dtype != torch.bool:
                positions.append(index)
            elif self._is_known(index) and (is_known or not self._depends_on_the_data([index])):
                positions += index.nonzero().unbind(1)
            else:
                raise Unforecastable("A shape depends on the data, where a mask selects from it.")
        return positions

    def _evenly(self, result: Any, experts: int) -> Any:
        *scores, chosen = tensors_in(result)
        if chosen.is_floating_point() or not self._may_be_real(chosen):
            return result
        self.has_routed = True
        places = torch.arange(chosen.numel()).view(chosen.shape)
        if chosen.shape[-1:] == (experts,) and chosen.ndim > 1:  # a ranking of all of them
            places = places + places // experts
        return (*scores, places % experts) if scores else places % experts


def written_by(op: Any, args: Any, named: Any) -> list[Tensor]:
    values = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | named
    written = (a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)
    return tensors_in([values.get(name) for name in written])
