"""A first pass over a few samples, which shows what kind of model this is."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from trainmark.spec.errors import UserError
from trainmark.worker.torch.calling import Tensor
from trainmark.worker.torch.objective import Objective


@dataclass(frozen=True)
class Trial:
    forward_flops: int | None  # a sample
    output_bytes: int  # that a sample leaves for the metric
    leaves_parameters_unused: bool


def try_out(objective: Objective, batch: list[Tensor]) -> Trial:
    """It chooses the objective's loss and metric, and changes no statistic of the model."""
    rows = len(batch[0])
    objective.eval()
    with plain_kernels(), sdpa_kernel(SDPBackend.MATH):  # the counter does not know every fused one
        with FlopCounterMode(display=False) as counter:
            own, outputs = objective.answer(*batch)
        if not any(parameter.requires_grad for parameter in objective.parameters()):
            raise UserError(f"Network '{objective.spec.cell.network}' has no weights to train.")
        objective.choose(batch[0], own, outputs)
        loss = objective.loss(batch[0], outputs.float()) if objective.loss else own  # type: ignore[union-attr]
        unused = False
        if objective.spec.shape.total_replicas != 1 or objective.spec.cell.strategy != "auto":
            trainable = [each for each in objective.parameters() if each.requires_grad]
            gradients = torch.autograd.grad(loss, trainable, allow_unused=True)
            unused = any(gradient is None for gradient in gradients)
    objective.train()
    kept = outputs.nbytes // rows if objective.metric and outputs is not None else 0
    return Trial(counter.get_total_flops() // rows or None, kept, unused)


@contextmanager
def plain_kernels() -> Iterator[None]:
    """Without cuDNN and oneDNN, a recurrent layer is a loop of matrix products."""
    libraries = torch.backends.cudnn, torch.backends.mkldnn
    before = [library.enabled for library in libraries]
    for library in libraries:
        library.enabled = False
    try:
        yield
    finally:
        for library, enabled in zip(libraries, before, strict=True):
            library.enabled = enabled
