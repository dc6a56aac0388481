"""Loading and saving a sharded model so that no rank holds the whole of it."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from trainmark.spec.run import RunSpec
from trainmark.worker.torch.calling import Tensor
from trainmark.worker.torch.draws import Rows

# With others, peft may derive values from the weights in ways that `unread_by_name` does not know.
_KNOWN_LORA = {"r", "lora_alpha", "lora_dropout", "bias", "use_rslora", "task_type"}
_KNOWN_LORA |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
_KNOWN_LORA |= {"rank_pattern", "alpha_pattern", "fan_in_fan_out", "use_dora", "modules_to_save"}


def loads_in_shards(spec: RunSpec) -> bool:
    is_known = (
        spec.network.library == "transformers" and set(spec.network.lora or ()) <= _KNOWN_LORA
    )
    return spec.cell.strategy == "fsdp" and is_known


def hollow_out(model: Any, dtype: Any, device: str) -> dict[Tensor, Rows]:
    """Returns each parameter's weights. Saved ones are mapped, and have not been read yet.

    Parameters of one shape then share one random tensor, and keep no gradient. Unlike a model on
    the meta device, this one can take the trial's real passes, in the memory of a single block.
    """
    saved, stand_ins = {}, dict[Any, Tensor]()
    for parameter in (each for each in model.parameters() if each.is_floating_point()):
        if (shape := parameter.shape) not in stand_ins:
            ones = torch.ones(shape, dtype=dtype, device=device)
            stand_ins[shape] = ones.normal_(0, 0.02) if len(shape) > 1 else ones
        saved[parameter], parameter.data = parameter.data.__getitem__, stand_ins[shape]
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(_forget_gradient)
    for buffer in model.buffers() if dtype == torch.float32 else ():
        buffer.data = buffer.data.float() if buffer.is_floating_point() else buffer.data
    model.config.dtype = dtype
    return saved


def _forget_gradient(parameter: Tensor) -> None:
    parameter.grad = parameter.new_zeros(()).expand_as(parameter)


def unread_by_name(model: Any, unread: dict[Tensor, Rows]) -> dict[str, Rows]:
    """With those that peft has derived from stand-ins: its copies, and DoRA's magnitudes."""
    for layer in model.modules() if unread else ():
        for copy in layer._modules.get("modules_to_save", {}).values():
            for name, each in copy.named_parameters():
                unread[each] = unread[layer.original_module.get_parameter(name)]
        for dora in layer._modules.get("lora_magnitude_vector", {}).values():
            weight = layer.get_base_layer().weight
            is_by_rows = weight.ndim == 2 and not dora.fan_in_fan_out
            unread[dora.weight] = partial(_norms, dora, unread[weight], weight.dtype, is_by_rows)
    return {name: unread[each] for name, each in model.named_parameters() if each in unread}


def _norms(dora: Any, weight: Rows, dtype: Any, is_by_rows: bool, rows: slice) -> Tensor:
    """The adapter starts at zero, and adds nothing to them."""
    read, kept = (rows, slice(None)) if is_by_rows else (slice(None), rows)
    return dora.get_weight_norm(weight(read).to(dtype), 0.0, 1)[kept]


def fill(model: Any, saved: dict[str, Rows]) -> None:
    """Each rank reads only its own rows of the files."""
    for name, parameter in model.named_parameters():
        if name in saved:
            local(parameter).copy_(saved.pop(name)(own_rows(parameter)))


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def local(tensor: Tensor) -> Tensor:
    """What this rank holds of it, in the same memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def own_rows(sharded: Tensor) -> slice:
    mesh = sharded.device_mesh
    rows, rank = math.ceil(len(sharded) / mesh.size()), mesh.get_local_rank()
    return slice(rank * rows, (rank + 1) * rows)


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
