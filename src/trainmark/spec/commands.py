"""The placeholders of a user's command."""

import re
from collections.abc import Iterable

from trainmark.spec.cell import as_level, as_typed
from trainmark.spec.run import RunSpec

COUNTS = ("replicas", "replica_batch", "seed")
# Other braces, such as those of JSON, are the user's text. `{{name}}` gives `{name}`.
_PLACEHOLDER = re.compile(r"\{(\{[A-Za-z_][\w.-]*\})\}|\{([A-Za-z_][\w.-]*)\}")


def placeholders(arguments: Iterable[str]) -> set[str]:
    return {name for word in arguments for _, name in _PLACEHOLDER.findall(word) if name}


def filled_in(spec: RunSpec) -> list[str]:
    """A value stays within its argument, whatever it holds."""
    replicas = spec.shape.replicas or 1
    counts = dict(zip(COUNTS, (replicas, spec.cell.batch // replicas, spec.run_seed), strict=True))
    values = spec.cell.levels | counts | spec.network.args
    return [
        _PLACEHOLDER.sub(lambda found: found[1] or as_typed(as_level(values[found[2]])), word)
        for word in spec.network.command
    ]
