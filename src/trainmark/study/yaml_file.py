"""Reading YAML strictly: no repeated keys, and nothing that grows without bound."""

from pathlib import Path
from typing import Any

import yaml

from trainmark.parsing.text import decode_text
from trainmark.spec.errors import UserError
from trainmark.spec.files import read_at_most

MAX_BYTES = 256 * 1024
MAX_VALUES = 200_000
_MERGE = "tag:yaml.org,2002:merge"


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = read_at_most(path, MAX_BYTES)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    if content is None:
        raise UserError(f"{path} is over the limit of {MAX_BYTES // 1024} KiB for a config.")
    try:
        text = decode_text(content)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    # Text pasted from a web page is often indented with no-break spaces.
    document = parse_yaml(text.replace("\N{NO-BREAK SPACE}", " "), str(path))
    if not isinstance(document, dict | None):
        raise UserError(f"{path} must hold keys and values, such as `run: quick`.")
    return document or {}


def parse_yaml(text: str, origin: str) -> Any:
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        if _checked_size(root, origin, (), {}) > MAX_VALUES:
            raise UserError(
                f"{origin}: its aliases expand to over the limit of {MAX_VALUES:,} values."
            )
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem).replace("character '\\t'", "a tab (indent with spaces)")
        raise UserError(f"{origin}{line}: not valid YAML: {problem}.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin}: not valid YAML: {str(error).splitlines()[0]}.") from error
    except RecursionError as error:
        raise UserError(f"{origin}: it is nested too deeply, or contains itself.") from error


def _checked_size(
    node: yaml.Node, origin: str, path: tuple[str, ...], sizes: dict[yaml.Node, int]
) -> int:
    """How many values a node holds with aliases expanded, found without expanding them."""
    if node in sizes:
        return sizes[node]
    children = []
    if isinstance(node, yaml.SequenceNode):
        children = [(path, child) for child in node.value]
    elif isinstance(node, yaml.MappingNode):
        _refuse_repeated_keys(node, origin, path)
        children = [((*path, _key_name(key)), child) for key, child in node.value]
    sizes[node] = 1 + sum(_checked_size(child, origin, at, sizes) for at, child in children)
    return sizes[node]


def _key_name(key: yaml.Node) -> str:
    return str(key.value) if isinstance(key, yaml.ScalarNode) else "?"


def _refuse_repeated_keys(node: yaml.MappingNode, origin: str, path: tuple[str, ...]) -> None:
    lines: dict[str, int] = {}
    for key, _ in node.value:
        name, line = _key_name(key), key.start_mark.line + 1
        if name in lines and key.tag != _MERGE:
            where = f" in {'.'.join(path)}" if path else ""
            raise UserError(
                f"{origin}, line {line}: duplicate key '{name}'{where}, first set on line "
                f"{lines[name]}. Keep one of them."
            )
        lines[name] = line
