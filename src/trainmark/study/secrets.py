"""Finding a config's secrets, and giving each an alias before any cell is named or hashed."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from trainmark.spec.commands import secrets_by_place
from trainmark.spec.credentials import is_plain
from trainmark.spec.errors import UserError
from trainmark.spec.secrets import Secrets, each_secret, known_secrets
from trainmark.study.axes import Selector
from trainmark.study.config import Config, Network, StudyConfig


def with_aliases(config: Config) -> Config:
    """In the parts that specs and study.json are made from."""
    secrets = secrets_of(config)
    tokens = [secret for secret in secrets.distinctive if not is_plain(secret)]
    for section in ("studies", "networks", "devices", "datasets"):
        if any(token in name for name in getattr(config, section) for token in tokens):
            raise UserError(f"{section}: one's name holds a secret, and names a folder. Rename it.")
    networks = {name: _network(entry, secrets) for name, entry in config.networks.items()}
    studies = {name: _study(entry, secrets) for name, entry in config.studies.items()}
    return config.model_copy(update={"networks": networks, "studies": studies})


def secrets_of(config: Config) -> Secrets:
    """With those of the environment."""
    found = [
        secret for study in config.studies.values() for secret in each_secret(study.grid.dotted)
    ]
    placed: list[tuple[str, str]] = []
    for network in config.networks.values():
        words = _words(network.command)
        found += [*each_secret(words), *each_secret(network.args)]
        placed += secrets_by_place(words, _values_for(network, config))
    return known_secrets(found, placed)


def _words(command: str | None) -> list[str]:
    with suppress(ValueError):  # refused once a study uses it
        return shlex.split(command or "")
    return []


def _values_for(network: Network, config: Config) -> Iterator[tuple[str, Any]]:
    yield from network.args.items()
    for study in config.studies.values():
        for axis, levels in study.grid.dotted.items():
            yield from ((axis.removeprefix("args."), level) for level in levels)


def _network(network: Network, secrets: Secrets) -> Network:
    changes = {"args": secrets.concealed(network.args)}
    if (words := secrets.concealed(written := _words(network.command))) != written:
        changes["command"] = shlex.join(words)
    return network.model_copy(update=changes)


def _study(study: StudyConfig, secrets: Secrets) -> StudyConfig:
    def selector(given: Selector) -> Selector:
        levels = given.dotted.items()
        return given.model_copy(
            update={axis: [secrets.concealed(v, axis) for v in listed] for axis, listed in levels}
        )

    changes = {
        "grid": selector(study.grid),
        "exclude": list(map(selector, study.exclude)),
        "baseline": study.baseline and selector(study.baseline),
        "labels": {secrets.concealed(k): secrets.filtered(v) for k, v in study.labels.items()},
        "description": secrets.filtered(study.description),
    }
    changed = {key: value for key, value in changes.items() if value != getattr(study, key)}
    return study.model_copy(update=changed)
