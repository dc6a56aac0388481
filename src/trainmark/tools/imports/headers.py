"""Which quantity a column's header stands for, and whether a table is one run's history."""

import re
from collections.abc import Iterable
from functools import lru_cache

import pandas as pd

from trainmark.parsing.numbers import looks_numeric
from trainmark.parsing.table import plain
from trainmark.spec.errors import UserError, suggestion
from trainmark.tools.imports.settings import Columns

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
# What names a run or is set before it starts, and so stays the same through one history.
_OF_A_RUN = re.compile(
    r"(config|params?|hparams?)?"
    r"((run|trial|exp|experiment|job|sweep|model|config)(id|name|number)?|name|seed|fold|network"
    r"|arch|architecture|dataset|optimi[sz]er|batchsize|bs|weightdecay|dropout|hidden(size|dim)?"
    r"|(n|num|max)(layers|epochs))"
)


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


def is_needed(header: str, chosen: Columns) -> bool:
    """Whether a reader must keep the column: it is a quantity, or it tells what the rows are."""
    known = quantity_of(header, chosen) or counts_steps(header) or names_the_split(header)
    return bool(known or _OF_A_RUN.fullmatch(plain(header)))


def refuse_runs(table: pd.DataFrame, chosen: Columns) -> None:
    columns = [(str(name), [str(v).strip() for v in values]) for name, values in table.items()]
    epochs = next((v for name, v in columns if quantity_of(name, chosen) == "epoch"), None)
    if epochs and _is_one_count(epochs):
        return
    for position, (name, values) in enumerate(columns):
        if quantity_of(name, chosen):
            continue
        different = set(values) - {"", "None"}
        # `resnet` and `vit` name two runs, where `checkpoint-1` and `checkpoint-2` need not.
        words = {
            re.sub(r"\d+", "", v) for v in different if v[0].isalpha() and not looks_numeric(v)
        }
        labels = position == 0 and not epochs and len(words) > 1 and len(different) == len(values)
        if labels or (len(different) > 1 and _OF_A_RUN.fullmatch(plain(name))):
            raise UserError(
                f"it is a table of runs, not the history of one: its column '{name}' changes "
                "from row to row. Import each run's own log. If the rows do belong to one run, "
                "add --set one_run=true."
            )


def _is_one_count(epochs: list[str]) -> bool:
    """Whether each row has an epoch of its own, and they follow on or start at the beginning."""
    try:
        numbers = sorted(float(epoch.replace(",", ".")) for epoch in epochs)
    except ValueError:
        return False
    gaps = set(pd.Series(numbers).diff().iloc[1:])
    return gaps == {1} or (0 not in gaps and numbers[0] <= 1)
