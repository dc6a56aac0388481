"""Loading and saving a sharded model so that no rank holds the whole of it."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from trainmark.spec.run import RunSpec
from trainmark.worker.torch.calling import Tensor

# With others, peft may compute its first values from the model's weights, or copy them.
_BLIND_LORA = {"r", "lora_alpha", "lora_dropout", "bias", "use_rslora", "task_type"}
_BLIND_LORA |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
_BLIND_LORA |= {"rank_pattern", "alpha_pattern", "fan_in_fan_out"}


def loads_in_shards(spec: RunSpec) -> bool:
    """Random weights are drawn whole, so that they are those of a run that is not sharded."""
    network = spec.network
    is_all_saved = network.pretrained and network.task != "classification"
    is_blind = set(network.lora or ()) <= _BLIND_LORA
    return spec.cell.strategy == "fsdp" and is_all_saved and is_blind


def hollow_out(model: Any, dtype: Any, device: str) -> dict[Tensor, Tensor]:
    """Returns each parameter's saved weights, which transformers has mapped and not yet read.

    Parameters of one shape then share one random tensor, and keep no gradient. Unlike a model on
    the meta device, this one can take the trial's real passes, in the memory of a single block.
    """
    saved, stand_ins = {}, dict[Any, Tensor]()
    for parameter in (each for each in model.parameters() if each.is_floating_point()):
        if (shape := parameter.shape) not in stand_ins:
            ones = torch.ones(shape, dtype=dtype, device=device)
            stand_ins[shape] = ones.normal_(0, 0.02) if len(shape) > 1 else ones
        saved[parameter], parameter.data = parameter.data, stand_ins[shape]
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(_forget_gradient)
    for buffer in model.buffers() if dtype == torch.float32 else ():
        buffer.data = buffer.data.float() if buffer.is_floating_point() else buffer.data
    model.config.dtype = dtype
    return saved


def _forget_gradient(parameter: Tensor) -> None:
    parameter.grad = parameter.new_zeros(()).expand_as(parameter)


def fill(model: Any, saved: dict[str, Tensor]) -> None:
    """Each rank reads only its own rows of the files."""
    for name, parameter in model.named_parameters():
        if name in saved:
            local(parameter).copy_(own_rows(saved.pop(name), parameter))


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def local(tensor: Tensor) -> Tensor:
    """What this rank holds of it, in the same memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def own_rows(whole: Any, sharded: Tensor) -> Any:
    mesh = sharded.device_mesh
    rows = math.ceil(len(whole) / mesh.size())
    return whole[mesh.get_local_rank() * rows :][:rows]


def save_shards(tensors: list[Tensor], folder: Path) -> None:
    from torch.distributed import checkpoint

    writer = checkpoint.FileSystemWriter(folder)
    writer.storage_meta = lambda: None  # which would hold the folder's whole path
    _on_every_rank(partial(checkpoint.save, storage_writer=writer), tensors)


def load_shards(tensors: list[Tensor], folder: Path) -> None:
    from torch.distributed import checkpoint

    _on_every_rank(partial(checkpoint.load, checkpoint_id=folder), tensors)


def _on_every_rank(action: Any, tensors: list[Tensor]) -> None:
    """If it fails on one rank, each raises OSError."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        action({str(n): each.detach() for n, each in enumerate(tensors) if is_sharded(each)})
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        said = getattr(cause, "strerror", None) or type(cause).__name__
        raise OSError(0, f"{said}, on rank {rank}") from error
