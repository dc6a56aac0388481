"""Building a cell's model with no weights, and taking the step that a run would time."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _foreach_utils

from trainmark.job import Job
from trainmark.spec.errors import UserError
from trainmark.spec.run import RunSpec, Training
from trainmark.spec.step_trace import ROOT, Kernels, StepTrace, Unit
from trainmark.spec.world import World
from trainmark.worker.forecast.faking import Faking, Unforecastable, tensors_in
from trainmark.worker.forecast.gpu_ops import as_on
from trainmark.worker.forecast.recorder import Recorder
from trainmark.worker.torch import techniques
from trainmark.worker.torch.calling import Tensor, callings_of
from trainmark.worker.torch.devices import Place
from trainmark.worker.torch.libraries import without_decay
from trainmark.worker.torch.models import load_network
from trainmark.worker.torch.modes import is_batch_norm
from trainmark.worker.torch.objective import Objective
from trainmark.worker.torch.reading import read, read_training
from trainmark.worker.torch.samples import Samples, open_samples, tokens_of
from trainmark.worker.torch.step import Step, Trained
from trainmark.worker.torch.trainer import as_batch
from trainmark.worker.torch.trial import working
from trainmark.worker.torch.widths import trimmed, trims_padding

_MOST_PARAMETERS = 50_000  # tensors, of any size
_MOST_REAL_BYTES = 2**26  # of an array in a batch
_BATCHES_DRAWN, _MODELS_KEPT = 256, 6
_ROUTES = re.compile(r"moe|router|expert|mixture|gating|switch", re.IGNORECASE)
_MASKLESS = "maskless"

# Or clipping would take the path for devices that have no `foreach` ops.
_foreach_utils._foreach_supported_types.append(FakeTensor)


def trace_step(job: Job, kernels: Kernels, gathers_bfloat16: bool) -> StepTrace:
    """The job's batch is one micro-batch. FSDP's mixed precision `gathers_bfloat16` weights."""
    spec, cell = job.spec, job.spec.cell
    built = replace(spec, cell=replace(cell, batch=2, checkpointing=False), training=Training())
    with as_on(kernels), torch.compiler.set_stance("force_eager"):
        objective, samples, faking = _built(
            replace(job, spec=built).to_json(), kernels, gathers_bfloat16
        )
        objective.spec, (widest, typical) = spec, _rows(spec, samples)
        with faking, _recomputing(objective.model, cell.checkpointing):
            trace = _traced(objective, samples, widest, faking, kernels)
            if typical is not widest:
                usual = _traced(objective, samples, typical, faking, kernels)
                trace = replace(trace, ops=usual.ops)
    return trace


@lru_cache(_MODELS_KEPT)
def _built(text: str, _: Kernels, gathers_bfloat16: bool) -> tuple[Objective, Samples, Faking]:
    """Building and reading a model takes as long as a step, and a grid has few models."""
    job, faking = _with_known_attention(Job.from_dict(json.loads(text))), Faking()
    spec, tokens = job.spec, tokens_of(job.spec, Path(job.data_dir))
    samples = open_samples(spec, Path(job.data_dir), "train", tokens)
    with faking, faking.guessing(), _counting_parameters():
        network = load_network(job, samples, tokens.vocabulary if tokens else None, weights=False)
        objective = _prepared(Objective(network, spec), faking, gathers_bfloat16)
        objective.may_lack_labels = samples.lacks_labels
        _read(objective, samples, _batch(spec, samples, np.zeros(2, int), faking))
    return objective, samples, faking


@contextmanager
def _recomputing(model: Any, is_asked: bool) -> Iterator[None]:
    blocks = techniques.blocks_of(model)
    plain = [block.forward for block in blocks]
    if is_asked:
        techniques.recompute(blocks)
    try:
        yield
    finally:
        for block, forward in zip(blocks, plain, strict=True):
            block.forward = forward


@contextmanager
def _counting_parameters() -> Iterator[None]:
    seen = iter(range(_MOST_PARAMETERS))

    def count(*_: Any) -> None:
        if next(seen, None) is None:
            raise Unforecastable(f"It has more than {_MOST_PARAMETERS:,} tensors of weights.")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def _with_known_attention(job: Job) -> Job:
    """The flash-attn package does what PyTorch's kernel of that name does, and takes no mask."""
    network = job.spec.network
    asked = str(network.args.get("attn_implementation", "sdpa"))
    if network.library != "transformers" or asked in ("sdpa", "eager"):
        return job
    if "flash" not in asked:
        raise Unforecastable(f"Its attention is the custom kernel {asked}.")
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def maskless(module: Any, query: Any, key: Any, value: Any, *_: Any, **named: Any) -> Any:
        kept = {name: named[name] for name in ("dropout", "scaling", "is_causal") if name in named}
        return sdpa_attention_forward(module, query, key, value, None, **kept)

    AttentionInterface.register(_MASKLESS, maskless)
    network = replace(network, args=network.args | {"attn_implementation": _MASKLESS})
    return replace(job, spec=replace(job.spec, network=network))


def _prepared(objective: Objective, faking: Faking, gathers_bfloat16: bool) -> Objective:
    spec, model = objective.spec, objective.model
    halves = gathers_bfloat16 or (
        spec.cell.precision == "bfloat16" and spec.network.library != "transformers"
    )
    objective.gets_bfloat16 |= gathers_bfloat16
    fakes: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
    for part in model.modules():
        is_halved = halves and not (gathers_bfloat16 and is_batch_norm(part))
        for name, old in part.named_parameters(recurse=False, remove_duplicate=False):
            if old not in fakes and not torch.nn.parameter.is_lazy(old):
                values = faking.fake(old)
                values = values.bfloat16() if is_halved and old.is_floating_point() else values
                fakes[old] = torch.nn.Parameter(values, old.requires_grad)
            setattr(part, name, fakes.get(old, old))
        for name, buffer in part.named_buffers(recurse=False):
            if is_halved and not gathers_bfloat16 and buffer.is_floating_point():
                setattr(part, name, buffer.bfloat16())
    techniques.choose_rnn_kernel(model, spec.cell)
    for part in _routers(model):
        part.forward = _routing(faking)(part.forward)
    return objective


def _routers(module: Any) -> Iterator[Any]:
    """The outermost parts that are named like a mixture of experts, or that hold `experts`."""
    is_named = _ROUTES.search(type(module).__name__) and not hasattr(module, "base_model_prefix")
    if is_named or hasattr(module, "experts"):
        yield module
    else:
        for child in module.children():
            yield from _routers(child)


@contextmanager
def _routing(faking: Faking) -> Iterator[None]:
    faking.is_routing = True
    try:
        yield
    finally:
        faking.is_routing = False


def _read(objective: Objective, samples: Samples, batch: list[Tensor]) -> None:
    """The part of a run's trial that shapes can answer: how it is called, and what its loss is."""
    callings = callings_of(objective.model, objective.spec, samples.padding)
    network = objective.spec.network
    # Each pass over a large model takes seconds, and these have one way to be called.
    if is_known := network.library == "transformers" and network.task != "classification":
        objective.calling = replace(callings[0], settings=objective.network.settings)
    else:
        working(objective, callings, batch)
    if not any(parameter.requires_grad for parameter in objective.parameters()):
        raise UserError(f"Network '{objective.spec.cell.network}' has no weights to train.")
    (read_training if is_known else read)(objective, batch)
    if not objective.spec.network.function and len(objective.spec.data.input_shape) == 3:
        for layer in objective.modules():
            if isinstance(layer, torch.nn.Conv2d):
                weight = layer.weight.detach().to(memory_format=torch.channels_last)
                layer.weight = torch.nn.Parameter(weight, layer.weight.requires_grad)


def _rows(spec: RunSpec, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
    """Of the micro-batch that decides the memory, and of one that takes the usual time."""
    count, size = len(samples.split.x), spec.cell.batch
    if samples.widths is None or not trims_padding(spec):
        return (rows := np.arange(size) % count), rows
    drawn = np.random.RandomState(0).randint(count, size=(_BATCHES_DRAWN, size))
    widths = samples.widths[drawn].max(axis=1).sum(axis=1)
    typical = drawn[np.abs(widths - widths.mean()).argmin()]
    return np.concatenate([np.unique(samples.widths.argmax(axis=0)), typical])[:size], typical


def _batch(spec: RunSpec, samples: Samples, rows: np.ndarray, faking: Faking) -> list[Tensor]:
    """Tokens, masks and labels are real. Pixels and other numbers bear on no shape."""
    x, y, *more = samples.split.arrays
    tensors = []
    for array in (y, x, *more):
        is_small = 8 * array[0].size * len(rows) <= _MOST_REAL_BYTES
        if is_small and array.dtype.kind != "f" and array.ndim <= 2:
            tensors.append(faking.from_the_data(torch.from_numpy(np.array(array[rows]))))
        else:
            first = torch.from_numpy(np.array(array[:1]))
            tensors.append(faking.fake(first, (len(rows), *array.shape[1:])))
    batch = as_batch(spec, tensors)
    if samples.widths is not None and trims_padding(spec):
        return list(trimmed(batch, samples.widths[rows].max(axis=0).tolist()))
    return batch


def _traced(
    objective: Objective, samples: Samples, rows: np.ndarray, faking: Faking, kernels: Kernels
) -> StepTrace:
    spec, model, recorder = objective.spec, objective.model, Recorder(kernels != "cpu")
    blocks = techniques.blocks_of(model)
    unit_of = dict.fromkeys(model.parameters(), ROOT)
    unit_of |= {p: unit for unit, block in enumerate(blocks, start=1) for p in block.parameters()}
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def forward(*batch: Tensor) -> Any:
        answer = objective(*batch)
        recorder.begin("backward")
        return answer

    with faking.guessing():
        trained = Trained(trainable, undecayed=without_decay(model))
        step = Step(Place(spec, 1, World()), trained, None, forward)
    with recorder.following(blocks, unit_of), faking.heard_by(recorder.heard):
        for tensor in (batch := _batch(spec, samples, rows, faking)):
            recorder.hold(tensor)
        step.passes([batch], [1.0], kept := list[Any]())
        recorder.begin("update")
        with faking.guessing():
            step.update()
        recorder.begin("forward")
        del kept  # which a run holds until it has scored them

    sizes = np.zeros((len(blocks) + 1, 2), object)
    for parameter, unit in unit_of.items():
        sizes[unit] += parameter.nbytes, parameter.nbytes * parameter.requires_grad
    states = [list(own.values()) for each in step.optimizers for own in each.state.values()]
    is_recurrent = any(isinstance(part, torch.nn.RNNBase) for part in model.modules())
    uses_cudnn = is_recurrent and spec.cell.rnn_kernel != "generic"
    assumptions = ["Its experts are assumed to get the same number of tokens."] * faking.has_routed
    if sum(bool(each.gradient_bytes) for each in recorder.segments) < len(trainable):
        assumptions.append(
            "The traced step leaves some weights unused, and every step is assumed to."
        )
    return StepTrace(
        [Unit(*size) for size in sizes],
        recorder.segments,
        recorder.ops(),
        buffer_bytes=sum(buffer.nbytes for buffer in objective.buffers()),
        optimizer_bytes=sum(tensor.nbytes for tensor in tensors_in(states)),
        parameters=sum(parameter.numel() for parameter in unit_of),
        trainable_parameters=sum(parameter.numel() for parameter in trainable.values()),
        tokens=None if samples.tokens is None else float(samples.tokens.mean()),
        sample_bytes=samples.split.nbytes // len(samples.split.x),
        assumptions=assumptions,
        untimed="cuDNN's recurrent kernels do not show their ops." if uses_cudnn else "",
    )
