"""Which quantity a column's header stands for."""

import re

from trainmark.importers.settings import Columns
from trainmark.spec.errors import UserError, suggestion

_ACCURACY = "(acc|accuracy|(sparse)?categoricalaccuracy|binaryaccuracy)(percent|pct)?"
_HELD_OUT = "(val|valid|validation|test)"
_PATTERNS = {
    "epoch": "epochs?",
    "epoch_s": "(epoch|train|training)?(times?|duration|elapsed)(s|sec|secs|seconds)?"
    "|(epoch)?(secs?|seconds)",
    "hours": "hours",
    "learning_rate": "lr|learningrate",
    "loss": "(train|training)?loss",
    "accuracy": f"(train|training)?{_ACCURACY}",
    "val_loss": f"{_HELD_OUT}loss",
    "val_accuracy": f"{_HELD_OUT}{_ACCURACY}|top1acc(uracy)?",
}


def plain(header: str) -> str:
    """Without case, spaces and punctuation: `Val. Loss` is `val_loss`."""
    return re.sub(r"[\W_]+", "", header.casefold())


def quantity_of(header: str, chosen: Columns) -> str | None:
    stated = chosen.model_dump(exclude_none=True)
    for quantity, name in stated.items():
        if plain(name) == plain(header):
            return quantity
    # Without its underscore, trainmark's own `epoch_s` would read as `epochs`.
    name = "epochseconds" if re.fullmatch(r"\W*epoch[\W_]+s\W*", header, re.I) else plain(header)
    found = next((q for q, pattern in _PATTERNS.items() if re.fullmatch(pattern, name)), None)
    return None if found in stated else found


def match_headers(headers: list[str], chosen: Columns) -> dict[str, int]:
    """The position of each quantity's column."""
    positions: dict[str, int] = {}
    for position, header in enumerate(headers):
        quantity = quantity_of(header, chosen)
        if quantity and (first := positions.setdefault(quantity, position)) != position:
            raise UserError(
                f"both '{headers[first]}' and '{header}' could be its {quantity}. Remove one, or "
                f"choose with --set column.{quantity}=NAME."
            )
    for quantity, name in chosen.model_dump(exclude_none=True).items():
        if quantity not in positions:
            raise UserError(f"it has no column '{name}'. {suggestion(name, headers)}")
    return positions
