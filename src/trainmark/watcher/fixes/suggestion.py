"""What the fixes share."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from trainmark.watcher.patching import around
from trainmark.watcher.setup import Place, Setup

Shares = Mapping[str, float]
WORTH_IT = 0.05  # of a step. To halve less would not be shown
MOSTLY = 0.3


class Suggestion(NamedTuple):
    words: str  # what to change, as an order, with code between backticks
    place: Place | None = None
    number: int = 0
    lowers_precision: bool = False


def in_the_model(shares: Shares) -> float:
    return shares["forward"] + shares["backward"]


def for_trainer(setup: Setup, argument: str, **more: Any) -> Suggestion:
    call = "TrainingArguments" if setup.loop == "trainer" else "Trainer"
    return Suggestion(f"pass `{argument}` to `{call}`", setup.sites.get("trainer"), **more)


def once_for_each_model(feeding: Any, change: Callable[[Any], object]) -> None:
    """Just before its first pass, so that it overrides what the script has set."""
    changed: set[int] = set()

    def before(model: Any, *_: object) -> None:
        if id(model) not in changed and hasattr(model, "parameters"):
            changed.add(id(model))
            change(model)

    feeding.before.append(before)


def for_each_loader(torch: Any, change: Callable[[Any], object]) -> None:
    @around(torch.utils.data.DataLoader, "__init__")
    def _(original: Any, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        # Each worker would read the whole of a stream that does not share itself out.
        if not isinstance(loader.dataset, torch.utils.data.IterableDataset):
            change(loader)
