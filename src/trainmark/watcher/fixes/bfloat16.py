"""The forward pass under autocast. The weights stay in float32."""

from typing import Any

from trainmark.watcher.fixes.suggestion import (
    MOSTLY,
    Shares,
    Suggestion,
    for_trainer,
    in_the_model,
    once_for_each_model,
)
from trainmark.watcher.setup import Setup


def suggest(setup: Setup, shares: Shares) -> Suggestion | None:
    if not (setup.has_bfloat16 and setup.is_float32) or in_the_model(shares) < MOSTLY:
        return None
    if setup.loop != "plain":
        argument = "bf16=True" if setup.loop == "trainer" else 'precision="bf16-mixed"'
        return for_trainer(setup, argument, lowers_precision=True)
    words = f'call the model under `with torch.autocast("{setup.device}", torch.bfloat16):`'
    return Suggestion(words, setup.sites.get("forward"), lowers_precision=True)


def apply(torch: Any, feeding: Any, number: int) -> None:
    kinds = ["cpu"]

    def autocast(call: Any, /, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(kinds[-1], torch.bfloat16):
            return call(*args, **kwargs)

    once_for_each_model(feeding, lambda model: kinds.append(next(model.parameters()).device.type))
    feeding.wrappers.append(autocast)
