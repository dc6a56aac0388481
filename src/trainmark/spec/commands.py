"""The placeholders of a user's command."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from trainmark.spec.cell import as_level, as_typed
from trainmark.spec.run import RunSpec
from trainmark.spec.secrets import each_secret

COUNTS = ("replicas", "replica_batch", "seed", "nodes")
OF_NODES = ("node_rank", "master_addr", "master_port")
# Other braces, such as those of JSON, are the user's text. `{{name}}` gives `{name}`.
_PLACEHOLDER = re.compile(r"\{(\{[A-Za-z_][\w.-]*\})\}|\{([A-Za-z_][\w.-]*)\}")


def placeholders(arguments: Iterable[str]) -> set[str]:
    return {name for word in arguments for _, name in _PLACEHOLDER.findall(word) if name}


def as_plain_text(command: str) -> str:
    """So that nothing in it is taken for a placeholder."""
    return _PLACEHOLDER.sub(lambda found: f"{{{found[0]}}}", command)


def secrets_by_place(
    words: Sequence[str], values: Iterable[tuple[str, object]]
) -> Iterator[tuple[str, str]]:
    """The placeholders' values that only the command shows to be secret, as `--token {t}` does."""
    used = placeholders(words)
    for name, value in values:
        if name in used and type(value) in (str, int):
            filled = [word.replace(f"{{{name}}}", str(value)) for word in words]
            if str(value) in each_secret(filled):
                yield name, str(value)


def filled_in(spec: RunSpec, of_nodes: Mapping[str, object]) -> list[str]:
    """A value stays within its argument, whatever it holds."""
    replicas, nodes = spec.shape.replicas or 1, spec.shape.nodes
    counts = replicas, spec.cell.batch // (replicas * nodes), spec.run_seed, nodes
    values = {**spec.cell.levels, **dict(zip(COUNTS, counts, strict=True)), **of_nodes}
    values |= spec.network.args
    return [
        _PLACEHOLDER.sub(lambda found: found[1] or as_typed(as_level(values[found[2]])), word)
        for word in spec.network.command
    ]
