"""The FLOPs of the matrix products in a pass, by PyTorch's counter and where it errs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import flop_counter

from trainmark.worker.torch.calling import Tensor

Formula = Callable[..., int]  # of an op's arguments, and its result as `out_val`
aten = torch.ops.aten


def counted(forward: Callable[[], Tensor]) -> tuple[int, int]:
    """Of the pass that gives a loss, and of that with its backward pass, which is run."""
    is_backward = False

    def without_recomputation(formula: Formula) -> Formula:
        def count(*args: Any, **named: Any) -> int:
            # Only a checkpoint turns gradients on again inside the backward pass.
            return 0 if is_backward and torch.is_grad_enabled() else formula(*args, **named)

        count._get_raw = True  # type: ignore[attr-defined]
        return count

    mapping = {op: without_recomputation(formula) for op, formula in formulas().items()}
    with flop_counter.FlopCounterMode(display=False, custom_mapping=mapping) as counter:
        loss = forward()
        forward_flops, is_backward = counter.get_total_flops(), True
        loss.backward()
    return forward_flops, counter.get_total_flops()


def formulas() -> dict[Any, Formula]:
    formulas: dict[Any, Formula] = flop_counter.flop_registry | {
        aten.convolution_backward: _convolution_backward,
        aten._grouped_mm: _grouped,
        aten._trilinear: _trilinear,
        aten.dot: lambda a, *_, **__: 2 * a.numel(),
        aten.mv: lambda a, *_, **__: 2 * a.numel(),
        aten.addmv: lambda _, a, *__, **___: 2 * a.numel(),
        aten.addbmm: lambda _, a, b, **__: 2 * a.numel() * b.shape[-1],
        aten.mkldnn_rnn_layer: lambda x, *weights, **_: _recurrent(x, weights[:2]),
        aten.mkldnn_rnn_layer_backward: lambda x, *weights, **_: 2 * _recurrent(x, weights[:2]),
    }
    for name in ("_cudnn_rnn", "miopen_rnn"):
        formulas[getattr(aten, name)] = lambda x, weights, *_, **__: _recurrent(x, weights)
        formulas[getattr(aten, f"{name}_backward")] = _recurrent_backward
    for kernel in (
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
    ):
        name = f"_scaled_dot_product_{kernel}"
        formulas[getattr(aten, name)] = _attention
        # The fused kernels also recompute the scores, which does not count.
        formulas[getattr(aten, f"{name}_backward")] = lambda _, *args, **__: 2 * _attention(*args)
    # What transformers' experts use where the device has no grouped product.
    for name, products in (("grouped_mm_fallback", 1), ("grouped_mm_fallback_backward", 2)):
        if op := getattr(torch.ops.transformers, name, None):
            formulas[op] = lambda *args, products=products, **_: products * _grouped(*args[:3])
    return formulas


def _convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, *args: Any, **_: Any) -> int:
    """PyTorch's own formula forgets the groups, so a depthwise layer counts as a full one."""
    is_transposed, wanted = args[4], args[7]
    places = (x if is_transposed else gradient).shape[2:]
    return int(2 * len(x) * math.prod(places) * weight.numel() * sum(wanted[:2]))


def _grouped(a: Tensor, b: Tensor, offs: Tensor | None = None, *_: Any, **__: Any) -> int:
    """The groups divide an axis of each operand that has only two. It may end unused."""
    rows, inner, columns = a.shape[-2], a.shape[-1], b.shape[-1]
    if offs is None:
        return int(2 * len(a) * rows * inner * columns)
    rest = inner * columns if b.ndim > a.ndim else rows * (inner if a.ndim > b.ndim else columns)
    return int(2 * offs[-1].item() * rest)


def _trilinear(*args: Any, **_: Any) -> int:
    """Of nn.Bilinear: three tensors, and for each the axes that it lacks."""
    shapes = [list(tensor.shape) for tensor in args[:3]]
    for shape, lacking in zip(shapes, args[3:6], strict=True):
        for axis in sorted(lacking):
            shape.insert(axis, 1)
    return 2 * math.prod(torch.broadcast_shapes(*shapes))


def _attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> int:
    scores = math.prod(query.shape[:-1]) * key.shape[-2]
    return int(2 * scores * (query.shape[-1] + value.shape[-1]))


def _recurrent(x: Tensor, weights: Any) -> int:
    return int(2 * math.prod(x.shape[:-1]) * sum(w.numel() for w in weights if w.ndim == 2))


def _recurrent_backward(x: Tensor, weights: Any, *args: Any, **_: Any) -> int:
    trains_weights = args[-1][3]
    return int((1 + trains_weights) * _recurrent(x, weights))
