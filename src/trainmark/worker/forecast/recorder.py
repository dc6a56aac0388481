"""The live memory of a step, and the FLOPs and bytes of each of its ops."""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from trainmark.spec.step_trace import ROOT, Op, Phase, Segment, Work
from trainmark.worker.forecast.faking import Signature, tensors_in, written_by
from trainmark.worker.torch import answers, flops
from trainmark.worker.torch.calling import Tensor

_BLOCK_BYTES = 512  # to which CUDA's allocator rounds
_FREE = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "_local_scalar_dense")
_ONLY_WRITE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_ONLY_WRITE |= {"zero_", "fill_", "nll_loss_backward"}
_PICK_ROWS = ("embedding", "index", "index_select", "gather", "nll_loss_forward")
_PUT_ROWS = ("copy_", "index_add_", "index_put_", "scatter_", "scatter_add_")
# A fused backward pass computes the scores again, which makes five products for two.
_SCORES_AGAIN = 1.25


class Recorder:
    def __init__(self, rounds_up: bool) -> None:
        self.segments: list[Segment] = []
        self._phase: Phase = "forward"
        self._unit, self._live, self._peak = ROOT, 0, 0
        self._block_bytes = _BLOCK_BYTES if rounds_up else 1
        self._storages: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._since_the_peak: list[Any] = []
        self._calls: Counter[tuple[Phase, Signature]] = Counter()
        self._costs: dict[Signature, Op] = {}
        self._formulas = flops.formulas()

    @contextmanager
    def following(self, blocks: list[Any], unit_of: dict[Tensor, int]) -> Iterator[None]:
        with ExitStack() as hooks:
            for unit, block in enumerate(blocks, start=1):
                hooks.enter_context(block.register_forward_pre_hook(partial(self._entering, unit)))
                hooks.enter_context(block.register_forward_hook(partial(self._leaving, unit)))
            for weights, unit in (pair for pair in unit_of.items() if pair[0].requires_grad):
                finished = partial(self._finished, unit)
                hooks.enter_context(weights.register_post_accumulate_grad_hook(finished))
            yield

    def _entering(self, unit: int, block: Any, inputs: Any) -> None:
        self._cut(unit)
        for tensor in (each for each in tensors_in(inputs)[:1] if each.requires_grad):
            tensor.register_hook(lambda _: self._cut(ROOT) if self._unit == unit else None)

    def _leaving(self, unit: int, block: Any, inputs: Any, outputs: Any) -> None:
        self._cut(ROOT)
        for tensor in (each for each in answers.tensors_in(outputs).values() if each.grad_fn):
            tensor.register_hook(lambda _: self._cut(unit))

    def _finished(self, unit: int, parameter: Tensor) -> None:
        release = self._storages.get(parameter.grad.untyped_storage())
        is_held = bool(release) and release not in self._since_the_peak
        size = parameter.grad.nbytes
        self.segments.append(Segment(self._phase, self._unit, self._peak, size, unit, is_held))
        if release:
            release()
        self._peak, self._since_the_peak = self._live, []

    def begin(self, phase: Phase) -> None:
        self._cut(ROOT)
        self._phase = phase

    def _cut(self, next_unit: int) -> None:
        self.segments.append(Segment(self._phase, self._unit, self._peak))
        self._unit, self._peak, self._since_the_peak = next_unit, self._live, []

    def hold(self, tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in self._storages:
            size = -(-storage.nbytes() // self._block_bytes) * self._block_bytes
            self._storages[storage] = weakref.finalize(storage, self._release, size)
            self._live += size
            self._since_the_peak.append(self._storages[storage])
            if self._live > self._peak:
                self._peak, self._since_the_peak = self._live, []

    def _release(self, size: int) -> None:
        self._live -= size

    def heard(self, signature: Signature, args: Any, named: Any, result: Any) -> None:
        op = signature[0]
        self._calls[self._phase, signature] += 1
        if signature not in self._costs:
            self._costs[signature] = self._cost(op, args, named, result)
        if not (op.is_view or op._schema.is_mutable or op is torch.ops.aten._unsafe_view.default):
            for tensor in tensors_in(result):
                self.hold(tensor)
        if op is torch.ops.aten._scaled_dot_product_flash_attention_backward.default:
            self._peak = max(self._peak, self._live + _scratch_of_flash(*args[1:3]))

    def ops(self) -> list[Op]:
        alike: Counter[Op] = Counter()
        for (phase, signature), calls in self._calls.items():
            alike[replace(self._costs[signature], phase=phase)] += calls
        return [replace(op, calls=calls) for op, calls in alike.items()]

    def _cost(self, op: Any, args: Any, named: Any, result: Any) -> Op:
        name, formula = op.overloadpacket.__name__, self._formulas.get(op.overloadpacket)
        if op.is_view or torch.Tag.inplace_view in op.tags or name.startswith(_FREE):
            return Op("forward", "view", 1, 0, 0, False)
        given, made = tensors_in([args, *named.values()]), tensors_in(result)
        made = written_by(op, args, named) if op._schema.is_mutable else made
        read = [] if name in _ONLY_WRITE else made if name in _PICK_ROWS else given
        if name in _PUT_ROWS:
            read, made = given[1:], given[:1] if name == "copy_" else given[-1:]
        moved = sum(map(_distinct_bytes, (*read, *made)))
        if not formula:
            return Op("forward", "other", 1, 0, moved, False)
        work: Work = "convolution" if "conv" in name else "matmul"
        if "grouped_mm" in name:
            count: float = _grouped_flops(name, *given[:3])
        else:
            count = formula(*args, **named, out_val=result)
        if "attention" in name:
            values = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | named
            work = "attention" if "flash" in name else "masked attention"
            count *= (0.5 if values.get("is_causal") else 1) * _SCORES_AGAIN ** ("backward" in name)
        return Op("forward", work, 1, round(count), moved, given[0].element_size() == 2)


def _distinct_bytes(tensor: Tensor) -> int:
    """An axis that is only broadcast is read once."""
    size = tensor.element_size()
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        size *= length if stride or not length else 1
    return int(size)


def _scratch_of_flash(query: Tensor, key: Tensor) -> int:
    """It sums the query's gradient in float32, and has those of shared keys for every head."""
    return int(query.numel() * (4 + 2 * query.element_size() * (query.shape != key.shape)))


def _grouped_flops(name: str, a: Tensor, b: Tensor, third: Tensor | None = None) -> int:
    """Every row goes to some expert."""
    if name.endswith("backward"):  # of transformers' loop, which is given the gradient first
        return 2 * _grouped_flops("", b, third)
    is_split_by_columns = a.ndim > b.ndim
    return int(2 * (b.numel() * a.shape[-2] if is_split_by_columns else a.numel() * b.shape[-1]))
