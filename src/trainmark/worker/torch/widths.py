"""Micro-batches that are only as wide as their longest sample, and the FLOPs that they take."""

from collections.abc import Callable, Sequence

import numpy as np

from trainmark.spec.run import RunSpec
from trainmark.worker.torch.calling import Tensor

# Of the inputs and the labels. They are enough to tell the terms apart.
_TRIED = {"answers": ((2, 2), (4, 4)), "pairs": ((2, 2), (4, 2), (2, 4), (4, 4), (6, 2))}


def trims_padding(spec: RunSpec) -> bool:
    """Each width would be compiled anew, and a probe asks whether the widest batch fits."""
    takes_any = spec.network.library == "transformers" and spec.data.layout in _TRIED
    return takes_any and not (spec.cell.jit or spec.probe)


def trimmed(batch: Sequence[Tensor], widths: Sequence[int]) -> tuple[Tensor, ...]:
    (labels, *inputs), (of_inputs, of_labels) = batch, widths
    return labels[:, :of_labels].contiguous(), *(x[:, :of_inputs].contiguous() for x in inputs)


def terms(widths: np.ndarray) -> np.ndarray:
    """A sample's FLOPs are a weighted sum of these: the layers, and each kind of attention."""
    x, y = widths.astype(float).T
    return np.stack([x, y, x * x, y * y, x * y], axis=-1)


def flops_of_terms(
    spec: RunSpec, batch: Sequence[Tensor], count: Callable[..., tuple[int, int]], full: list[int]
) -> np.ndarray | None:
    """From counted passes over a few tokens. None if they do not give the `full` row's count."""
    tried = [
        trimmed([each[:1] for each in batch], widths) for widths in _TRIED[str(spec.data.layout)]
    ]
    widths = np.array([[x.shape[1], labels.shape[1]] for labels, x, *_ in (*tried, batch)])
    *known, of_a_full_row = terms(widths)
    weights = np.linalg.lstsq(np.array(known), np.array([*map(count, tried)], float))[0]
    return weights if np.allclose(of_a_full_row @ weights, full, rtol=0.01) else None
