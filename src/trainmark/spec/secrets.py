"""Keeping secrets out of a results folder, which is meant to be shared.

In a study's settings, each secret gives way to an alias as the config is read. The alias is also
the name of an environment variable that holds the value, which is how that reaches the worker
without being written anywhere. Free text, such as a log, is filtered as it is stored.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

from trainmark.spec import home
from trainmark.spec.credentials import (
    Span,
    is_distinctive,
    is_secret,
    pattern_of,
    spans_in,
)

WITHHELD = "WITHHELD"
ALIAS = re.compile(rf"{WITHHELD}_[0-9a-f]{{8}}")
_SHORTEST_IN_TEXT = 6  # a shorter password is withheld only where it is named


@cache
def alias_of(secret: str) -> str:
    """The same on every machine, so that folders can be compared, and slow to guess from."""
    raw = secret.encode(errors="surrogateescape")
    tag = hashlib.scrypt(raw, salt=b"trainmark", n=2**14, r=8, p=1, dklen=4)
    return f"{WITHHELD}_{tag.hex()}"


def revealed(text: str) -> str:
    """As the user wrote it. An alias whose variable is not set stays."""
    return ALIAS.sub(lambda alias: os.environ.get(alias[0], alias[0]), home.with_home(text))


def aliases_in(value: object) -> list[str]:
    return list(dict.fromkeys(ALIAS.findall(repr(value))))


def environment_to_reveal(value: object) -> dict[str, str]:
    """What a process that inherits nothing needs for `revealed`."""
    known = {alias: os.environ[alias] for alias in aliases_in(value) if alias in os.environ}
    return known | {home.VARIABLE: "\n".join(home.home_paths())}


def _spans(name: str, text: str) -> Iterator[Span]:
    """In the value of a variable or key, or in the word of a command that follows `name`."""
    key, equals, value = text.partition("=")
    if is_secret(name, text):
        yield 0, len(text)
    elif equals and re.fullmatch(r"[\w.+-]+", key) and is_secret(key, value):
        yield len(key) + 1, len(text)
    else:
        yield from spans_in(text)


def secrets_in(name: str, text: str) -> list[str]:
    found = (text[start:end] for start, end in _spans(name, text))
    return [secret for secret in found if WITHHELD not in secret]


def with_flags(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each word of a command, after the flag whose value it may be."""
    for before, word in zip(["", *words], words, strict=False):
        is_value = before.startswith("-") and "=" not in before and not word.startswith("-")
        yield before if is_value else "", word


def _replaced(text: str, spans: Iterable[Span], by: Callable[[str], str]) -> str:
    """Spans that overlap count as one, and an alias is left as it is."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start < joined[-1][1]:
            start, end = joined[-1][0], max(end, joined.pop()[1])
        joined.append((start, end))
    parts, done = [], 0
    for start, end in joined:
        if not re.fullmatch(rf"({ALIAS.pattern}|{WITHHELD})\W*", text[start:end]):
            parts += [text[done:start], by(text[start:end])]
            done = end
    return "".join([*parts, text[done:]])


class Secrets:
    """Those that are known by their value. Others are told by their name or shape."""

    def __init__(self, values: Iterable[str]) -> None:
        self.values = frozenset(values)

    @cached_property
    def _patterns(self) -> list[re.Pattern[str]]:
        return [re.compile(pattern_of(v)) for v in self.values if len(v) >= _SHORTEST_IN_TEXT]

    @cached_property
    def distinctive(self) -> list[str]:
        return sorted(filter(is_distinctive, self.values))

    def filtered(self, text: str) -> str:
        """Free text as it may be stored. This cannot be undone."""
        known = [found.span() for pattern in self._patterns for found in pattern.finditer(text)]
        text = _replaced(text, [*known, *spans_in(text)], lambda _: WITHHELD)
        return home.without_home(text, "~")

    def concealed(self, value: Any, name: str = "") -> Any:
        """A setting with aliases for its secrets, and a mark for the home folder."""
        if isinstance(value, list):
            is_command = all(isinstance(item, str) for item in value)
            pairs = with_flags(value) if is_command else ((name, item) for item in value)
            return [self.concealed(item, flag or name) for flag, item in pairs]
        if isinstance(value, dict):
            return {self.concealed(key): self.concealed(v, str(key)) for key, v in value.items()}
        if type(value) is int and is_secret(name, str(value)):
            value = str(value)
        if not isinstance(value, str):
            return value
        known = [
            found.span()
            for secret in self.distinctive
            if secret in value
            for found in re.finditer(re.escape(secret), value)
        ]
        return home.without_home(_replaced(value, [*known, *_spans(name, value)], _kept))


def _kept(secret: str) -> str:
    alias = alias_of(secret := revealed(secret))
    os.environ[alias] = secret
    return alias


def known_secrets(more: Iterable[str] = ()) -> Secrets:
    """Those of this process's environment, which has those of the config too."""
    return _known_secrets(tuple(os.environ.items()), tuple(more))


@lru_cache(maxsize=4)
def _known_secrets(environment: tuple[tuple[str, str], ...], more: tuple[str, ...]) -> Secrets:
    found = (
        [value] if ALIAS.fullmatch(name) else map(str.strip, secrets_in(name, value))
        for name, value in environment
    )
    return Secrets([*more, *(secret for each in found for secret in each)])
