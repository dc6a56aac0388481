"""What a cell asks for, applied in order to a plain model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainmark.spec.cell import Cell
from trainmark.worker.outcomes import Unsupported
from trainmark.worker.torch.devices import Place
from trainmark.worker.torch.modes import is_batch_norm
from trainmark.worker.torch.shards import fill
from trainmark.worker.torch.trial import Trial

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def blocks_of(module: Any) -> list[Any]:
    """The repeated parts of a model: the members of its lists that are made of several layers."""
    blocks = []
    for child in module.children():
        is_composite = any(any(True for _ in part.parameters()) for part in child.children())
        is_member = is_composite and isinstance(module, _CONTAINERS)
        inside = [] if is_member and not isinstance(child, _CONTAINERS) else blocks_of(child)
        can_be_called = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        blocks += inside or ([child] if is_member and can_be_called else [])
    return list(dict.fromkeys(blocks))


def choose_rnn_kernel(model: Any, cell: Cell) -> None:
    recurrent = [layer for layer in model.modules() if isinstance(layer, nn.RNNBase)]
    if cell.rnn_kernel != "auto" and not recurrent:
        raise Unsupported(f"The network has no recurrent layer for the {cell.rnn_kernel} kernel.")
    for layer in recurrent if cell.rnn_kernel == "generic" else ():
        layer.forward = _plain_kernels()(layer.forward)


@contextmanager
def _plain_kernels() -> Iterator[None]:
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


def recompute(blocks: list[Any]) -> None:
    if not blocks:
        raise Unsupported("Checkpointing recomputes blocks, and no list in this model holds any.")
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def shard(objective: Any, blocks: list[Any], place: Place) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(place.device.type, (place.size,))
    policy = MixedPrecisionPolicy()
    if place.spec.cell.precision == "mixed_bfloat16":
        # Batch norm's weights must have the type of its statistics.
        for layer in filter(is_batch_norm, list(objective.modules())):
            fully_shard(layer, mesh=mesh)
        policy, objective.gets_bfloat16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32), True
    for block in blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy)
    # Its arguments include the targets, which must not be rounded.
    fully_shard(objective, mesh=mesh, mp_policy=replace(policy, cast_forward_inputs=False))


def replicate(objective: Any, place: Place, some_unused: bool) -> Any:
    """Statistics stay with their rank until an evaluation, as they do under Keras."""
    return nn.parallel.DistributedDataParallel(
        objective,
        device_ids=[place.device] if place.accelerator else None,
        broadcast_buffers=False,
        find_unused_parameters=some_unused,
        gradient_as_bucket_view=True,
    )


def distributed(objective: Any, place: Place, trial: Trial) -> tuple[Any, Any]:
    """The module that reduces the gradients, if any, and the function that a step calls."""
    cell, blocks = place.spec.cell, blocks_of(objective.model)
    # A rehearsal traces the model, and spends no minutes on kernels that nobody will time.
    compiler = (
        {"backend": "aot_eager"} if place.spec.shape.stands_in_for else {"mode": cell.compile_mode}
    )
    if trial.sparse and place.in_a_group and (place.accelerator or cell.strategy == "fsdp"):
        raise Unsupported(
            f"{min(trial.sparse)} has sparse gradients, which only DDP on CPUs reduces."
        )
    if cell.strategy == "fsdp":
        if place.size > 1 and place.largest_on_any_rank([trial.is_uneven])[0]:
            raise Unsupported(
                "FSDP needs every rank to run the same layers, and this model may skip some."
            )
        # FSDP's hooks cannot be compiled, so each block is compiled between them.
        for block in (blocks or [objective.model]) if cell.jit else ():
            block.compile(**compiler)
        shard(objective, blocks, place)
        fill(objective.model, objective.network.unread)
        return objective, objective
    reducer = replicate(objective, place, trial.may_leave_unused) if place.in_a_group else None
    forward = reducer or objective.forward
    return reducer, torch.compile(forward, **compiler) if cell.jit else forward
