"""From config files and command-line values to a checked Config."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from trainmark.paths import ASSETS, CONFIG_FILE
from trainmark.sections import tidy_key
from trainmark.spec.errors import UserError, suggestion
from trainmark.study.arguments import AS_TYPED, FILES_AS_TYPED
from trainmark.study.config import LENGTHS, ORIGINS, TARGETS, Config
from trainmark.study.secrets import with_aliases
from trainmark.study.yaml_file import parse_yaml, read_yaml

# A later layer that sets one of these replaces the earlier layer's choice among them.
_ALTERNATIVES = (LENGTHS, TARGETS, ORIGINS, ("path", "synthetic"), ("batch", "replica_batch"))
_SECTIONS = {"studies": "study", "devices": "device", "datasets": "dataset", "networks": "network"}


def load_config(files: Sequence[Path] = (), overrides: Mapping[str, Any] | None = None) -> Config:
    """The folder's config (or else the shipped one), then `files`, then `overrides`.

    Whatever may go into a spec has aliases for its secrets.
    """
    base = CONFIG_FILE if CONFIG_FILE.is_file() else ASSETS / CONFIG_FILE
    raw: dict[str, Any] = {}
    overrides = dict(overrides or {})
    files = overrides.pop(FILES_AS_TYPED, files)
    typed = parse_overrides(overrides.pop(AS_TYPED, ()))
    overrides = {key: value for key, value in overrides.items() if key not in typed}
    for layer in (*(read_yaml(Path(path)) for path in (base, *files)), overrides, typed):
        raw = _merged(raw, layer)
    try:
        return with_aliases(Config.model_validate(raw))
    except ValidationError as error:
        raise UserError(_explained(error.errors()[0])) from error


def parse_overrides(pairs: Sequence[str]) -> dict[str, Any]:
    """`KEY=VALUE` words as Snakemake's --config takes them; a dotted key reaches inside."""
    overrides: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise UserError(f"--config takes KEY=VALUE, such as run=quick, not '{pair}'.")
        value = parse_yaml(text, f"--config {key}")
        for name in reversed(key.split(".")):
            value = {name: value}
        overrides = _merged(overrides, value)
    return overrides


def _merged(earlier: dict[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings merge and lists replace, as in Snakemake; `null` restores a key's default."""
    stated = {tidy_key(key) for key, value in later.items() if value is not None}
    replaced = {key for group in _ALTERNATIVES if stated & set(group) for key in group}
    merged = {key: value for key, value in earlier.items() if tidy_key(key) not in replaced}
    spelled = {tidy_key(key): key for key in merged}
    for written, value in later.items():
        key = spelled.pop(tidy_key(written), written)
        both_mappings = isinstance(value, Mapping) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if both_mappings else value
    return merged


def _explained(error: ErrorDetails) -> str:
    # pydantic adds list positions and the names of union members to the path.
    path = [part for part in error["loc"] if isinstance(part, str) and "[" not in part]
    if path[-1:] == ["str"]:
        path.pop()
    where = []
    if len(path) > 1 and path[0] in _SECTIONS:
        where, path = [f"{_SECTIONS[path[0]]} '{path[1]}'"], path[2:]
    if path:
        where.append(".".join(path))
    return f"{', '.join(where) or 'config'}: {_problem(error)}"


def _problem(error: ErrorDetails) -> str:
    given = repr(error["input"])[:60]
    match error["type"]:
        case "value_error":
            return str(error["ctx"]["error"])
        case "missing":
            return "this key is required. Add it."
        case "literal_error":
            choices = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            return f"unknown value {given}. {suggestion(error['input'], choices)}"
        case "model_type" | "dict_type":
            return f"{given} should be keys and values, such as {{key: value}}."
        case "greater_than":
            return f"{given} is not positive. Use a value above 0."
    return f"{given} does not fit. {error['msg'].replace('Input', 'It')}."
