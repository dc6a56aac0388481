"""Which quantity a column's header stands for."""

import re
from collections.abc import Iterable
from functools import lru_cache

from trainmark.importers.settings import Columns
from trainmark.parsing.table import plain
from trainmark.spec.errors import UserError, suggestion

HELD_OUT = ("val_loss", "val_accuracy")
TIMES = ("epoch_s", "hours")

_ACCURACY = "(acc|accuracy|(sparse)?categoricalaccuracy|binaryaccuracy)(percent|pct)?"
_SPLIT = "(val|valid|validation|test)"
_ANY_ACCURACY = f"({_ACCURACY}|multiclassaccuracy|top1(acc|accuracy)?|acc(top)?1)"
_ANY_SPLIT = f"({_SPLIT}|eval|evaluation)"
_TRAIN = "(train|training)"
# From the plainest names down. Of two columns for one quantity, the plainer name is read.
_RANKS = [
    {
        "epoch": "epochs?",
        "epoch_s": "(epoch|train|training)?(times?|duration|elapsed)(s|sec|secs|seconds)?"
        "|(epoch)?(secs?|seconds)",
        "hours": "hours",
        "learning_rate": "lr|learningrate",
        "loss": f"{_TRAIN}?loss",
        "accuracy": f"{_TRAIN}?{_ACCURACY}",
        "val_loss": f"{_SPLIT}loss",
        "val_accuracy": f"{_SPLIT}{_ACCURACY}|top1acc(uracy)?",
    },
    {
        "learning_rate": f"{_TRAIN}(lr|learningrate)",
        "loss": f"{_TRAIN}?(lossepoch|epochloss)|loss{_TRAIN}",
        "accuracy": f"{_TRAIN}{_ANY_ACCURACY}(epoch)?|{_ACCURACY}epoch|{_ANY_ACCURACY}{_TRAIN}",
        "val_loss": f"{_ANY_SPLIT}loss(epoch)?|loss{_ANY_SPLIT}",
        "val_accuracy": f"{_ANY_SPLIT}{_ANY_ACCURACY}(epoch)?|{_ANY_ACCURACY}{_ANY_SPLIT}",
    },
    {"loss": f"{_TRAIN}?lossstep", "accuracy": f"{_TRAIN}?{_ACCURACY}step"},
]
_PATTERNS = [
    (rank, quantity, re.compile(pattern))
    for rank, patterns in enumerate(_RANKS)
    for quantity, pattern in patterns.items()
]
# Lightning's LearningRateMonitor: `lr-Adam`, or `lr-Adam/pg1` for each group of parameters.
_MONITOR = re.compile(r"(lr-[A-Z]\w*|(?i:lr[-_ ](sgd|adamw?|rmsprop)))(-\d+)?(/\w+)?")
_STEP = re.compile(r"(trainer)?(global)?(step|iter|iteration)|batch(idx|index)?")


def counts_steps(header: str) -> bool:
    return bool(_STEP.fullmatch(plain(header)))


def names_the_split(header: str) -> bool:
    """Such a column says whether its row is of training or of validation."""
    return plain(header) in ("phase", "split", "mode", "stage", "set", "subset")


def quantity_of(header: str, chosen: Columns) -> str | None:
    return _ranked(header, chosen)[1]


def _ranked(header: str, chosen: Columns) -> tuple[int, str | None]:
    for quantity, stated in vars(chosen).items():
        if stated is not None and plain(stated) == plain(header):
            return 0, quantity
    rank, found = _by_name(header)
    return (rank, found) if found and getattr(chosen, found) is None else (0, None)


@lru_cache(maxsize=4096)
def _by_name(header: str) -> tuple[int, str | None]:
    if _MONITOR.fullmatch(header):
        return len(_RANKS), "learning_rate"
    # Without its underscore, trainmark's own `epoch_s` would read as `epochs`.
    name = "epochseconds" if re.fullmatch(r"\W*epoch[\W_]+s\W*", header, re.I) else plain(header)
    found = ((rank, quantity) for rank, quantity, pattern in _PATTERNS if pattern.fullmatch(name))
    return next(found, (0, None))


def match_headers(
    headers: list[str], chosen: Columns, others: Iterable[str] = ()
) -> dict[str, int]:
    """The position of each quantity's column. `others` are names to suggest for a wrong one."""
    positions: dict[str, int] = {}
    ranks = [_ranked(header, chosen) for header in headers]
    for position, (rank, quantity) in sorted(enumerate(ranks), key=lambda each: each[1][0]):
        if not quantity or (first := positions.setdefault(quantity, position)) == position:
            continue
        # Of several optimizers or groups of parameters, the first stands for all.
        if ranks[first][0] == rank < len(_RANKS):
            raise UserError(
                f"both '{headers[first]}' and '{headers[position]}' could be its {quantity}. "
                f"Remove one, or choose with --set column.{quantity}=NAME."
            )
    for quantity, name in chosen.model_dump(exclude_none=True).items():
        if quantity not in positions:
            raise UserError(f"it has no column '{name}'. {suggestion(name, [*headers, *others])}")
    return positions
