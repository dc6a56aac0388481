"""Telling a table of runs, such as the export of a sweep, from the history of one run."""

import re

import pandas as pd

from trainmark.importers.headers import counts_steps, names_the_split, quantity_of
from trainmark.importers.settings import Columns
from trainmark.parsing.numbers import looks_numeric
from trainmark.parsing.table import plain
from trainmark.spec.errors import UserError

# What names a run or is set before it starts, and so stays the same through one history.
_OF_A_RUN = re.compile(
    r"(config|params?|hparams?)?"
    r"((run|trial|exp|experiment|job|sweep|model|config)(id|name|number)?|name|seed|fold|network"
    r"|arch|architecture|dataset|optimi[sz]er|batchsize|bs|weightdecay|dropout|hidden(size|dim)?"
    r"|(n|num|max)(layers|epochs))"
)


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
