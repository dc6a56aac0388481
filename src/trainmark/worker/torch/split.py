"""Where the time of a module's steps goes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from trainmark.records.split import RankSplit, Split
from trainmark.watcher.phases import PHASES, Phases, by_phase
from trainmark.worker.torch.trainer import Trainer


def split_of(trainer: Trainer, take_steps: Callable[[], object]) -> Split:
    """Under FSDP the communication is spread through both passes, and counts with them."""
    place, step, batches = trainer.place, trainer.step, trainer.batches
    phases = Phases(torch, place.device)
    forward, update, chunks = step.forward, step.update, batches.chunks
    backward = torch.autograd.backward

    def timed_update() -> None:
        phases.during("optimizer", update)
        phases.end_step()

    def timed_chunks(windows: list[np.ndarray]) -> Any:
        phases.end_step(is_kept=False)
        return iter(partial(phases.during, "input", next, chunks(windows), None), None)

    if hasattr(step.reducer, "no_sync"):
        phases.follow_gradients(step.parameters)
    step.forward = partial(phases.during, "forward", forward)
    vars(step)["update"], vars(batches)["chunks"] = timed_update, timed_chunks
    torch.autograd.backward = partial(phases.during, "backward", backward)
    try:
        take_steps()
    finally:
        step.forward, torch.autograd.backward = forward, backward
        del vars(step)["update"], vars(batches)["chunks"]
        own = by_phase(phases.finish())
    ranks = place.gathered(np.array([own[phase] for phase in PHASES]))
    every = (dict(zip(PHASES, rank.round(7).tolist(), strict=True)) for rank in ranks)
    return Split([RankSplit(rank, seconds) for rank, seconds in enumerate(every)])
