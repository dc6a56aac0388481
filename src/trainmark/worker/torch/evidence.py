"""What PyTorch itself can tell of how a module was trained."""

import importlib
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from trainmark.records.record import Evidence
from trainmark.worker.observe.contradictions import GRAPHED
from trainmark.worker.torch import state
from trainmark.worker.torch.devices import Place
from trainmark.worker.torch.modes import dropout_rates
from trainmark.worker.torch.techniques import blocks_of
from trainmark.worker.torch.trainer import Trainer


def compiler_counts() -> tuple[int, int]:
    """The graphs that torch.compile has made in this process, and the breaks between them."""
    if not (utils := sys.modules.get("torch._dynamo.utils")):
        return 0, 0
    return utils.counters["stats"]["unique_graphs"], sum(utils.counters["graph_break"].values())


def cuda_graphs(place: Place) -> bool | None:
    """By the compiler's own count of the graphs that it gave up. The profile has the last word."""
    if not place.spec.cell.jit:
        return None
    is_asked = place.accelerator and place.spec.cell.compile_mode in GRAPHED
    counters = importlib.import_module("torch._dynamo.utils").counters
    return bool(is_asked) and not counters["inductor"]["cudagraph_skips"]


def of_the_ranks(trainer: Trainer, known: Evidence) -> Evidence:
    place, parameters = trainer.place, trainer.step.parameters
    held = sum(map(state.held_here, parameters)) / sum(each.numel() for each in parameters)
    types: Counter[str] = Counter()
    for each in trainer.objective.model.parameters():  # frozen ones too
        types[str(each.dtype).removeprefix("torch.")] += each.numel()
    known = replace(
        known,
        parameter_shares=[round(float(share), 3) for share in place.gathered([held])[:, 0]],
        parameter_type="+".join(name for name, _ in types.most_common()),
        replica_masks="none",
    )
    if place.size == 1:
        return known
    sums = place.gathered([state.whole(each).sum(dtype=np.float64) for each in parameters])
    randomness = place.gathered(state.generators(place)[-1].get_rng_state().numpy())
    masks = "different" if len(np.unique(randomness, axis=0)) == place.size else "same"
    return replace(
        known,
        replicas_agree=bool(np.allclose(sums, sums[0], rtol=1e-9, atol=0, equal_nan=True)),
        replica_masks=masks if dropout_rates(trainer.objective.model) else "none",
    )


def of_a_step(trainer: Trainer, known: Evidence, take_a_step: Callable[[], object]) -> Evidence:
    """Hooks would make a compiled model compile again, so its recomputation is not watched."""
    place, step, forward = trainer.place, trainer.step, trainer.step.forward
    rows: list[int] = []
    calls: Counter[Any] = Counter()
    blocks = [] if place.spec.cell.jit else blocks_of(trainer.objective.model)

    def counting(*batch: Any) -> Any:
        rows.append(len(batch[0]))
        outputs = forward(*batch)
        calls.clear()  # what remains is called by the backward pass
        return outputs

    hooks = [
        layer.register_forward_pre_hook(lambda *_, block=block: calls.update([block]))
        for block in blocks
        for layer in block.children()
    ]
    step.forward = counting
    try:
        take_a_step()
    finally:
        step.forward = forward
        for hook in hooks:
            hook.remove()
    return replace(
        known,
        cuda_graphs=cuda_graphs(place),
        micro_batches=len(rows),
        replica_batches=place.gathered([sum(rows)])[:, 0].tolist(),
        recomputed_blocks=None if place.spec.cell.jit else len(calls),
    )
