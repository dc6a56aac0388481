"""Making tensors of the CPU take the ops that a GPU would, where that changes memory or time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from trainmark.spec.step_trace import Kernels
from trainmark.worker.torch.calling import Tensor

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
# CUDA's autocast runs these in float32, and the CPU's leaves them as they are.
_IN_FLOAT32 = (
    *("layer_norm", "rms_norm", "group_norm", "softplus", "logsumexp", "cosine_similarity"),
    *("exp", "expm1", "log", "log1p", "reciprocal", "rsqrt", "pow.Tensor_Scalar"),
    *("upsample_nearest2d", "upsample_bilinear2d", "upsample_bicubic2d"),
)
_UNLESS_TOLD_A_TYPE = ("softmax.int", "log_softmax.int", "cumsum")
_WIDEST_FLASH_HEAD = 256


@contextmanager
def as_on(kernels: Kernels) -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        if kernels != "cpu":
            attention = partial(_attention, kernels == "gpu")
            library.impl("scaled_dot_product_attention", attention, "AutogradCPU")
            library.impl("dropout", _dropout, "AutogradCPU")
            for name in (*_IN_FLOAT32, *_UNLESS_TOLD_A_TYPE):
                library.impl(name, partial(_in_float32, name), "AutocastCPU")
        # oneDNN's recurrent op does not tell a fake tensor the size of its workspace.
        torch.backends.mkldnn.enabled = False
        yield


def _in_float32(name: str, *args: Any, **named: Any) -> Any:
    packet, _, overload = name.partition(".")
    with torch.autocast("cpu", enabled=False):
        if name not in _UNLESS_TOLD_A_TYPE or not (args[2:] or named):
            args = tree_map_only(
                torch.Tensor, lambda x: x.float() if x.dtype in _HALVES else x, args
            )
        return getattr(getattr(aten, packet), overload or "default")(*args, **named)


def _dropout(x: Tensor, rate: float, train: bool) -> Tensor:
    """It keeps a byte for each value, where the CPU keeps a whole float."""
    return aten.native_dropout(x, rate, True)[0] if train and rate else x


def _attention(
    has_flash: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    rate: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    width, is_half = query.shape[-1], query.dtype in _HALVES
    is_fusable = query.ndim == 4 and query.dtype != torch.float64
    suits_flash = is_half and mask is None and width == value.shape[-1] <= _WIDEST_FLASH_HEAD
    if is_fusable and has_flash and suits_flash:
        flash = aten._scaled_dot_product_flash_attention
        return flash(query, key, value, rate, is_causal, scale=scale)[0]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    if is_fusable and not width % (8 if is_half else 4) and query.shape[1] == key.shape[1]:
        bias = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])
        efficient = aten._scaled_dot_product_efficient_attention
        return efficient(query, key, value, bias, True, rate, is_causal, scale=scale)[0]
    plain = aten._scaled_dot_product_attention_math
    return plain(query, key, value, mask, rate, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
