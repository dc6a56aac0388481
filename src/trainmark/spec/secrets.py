"""Keeping secrets out of a results folder, which is meant to be shared.

In a study's settings, each secret gives way to an alias as the config is read. The alias is also
the name of an environment variable that holds the value, which is how that reaches the worker
without being written anywhere. Free text, such as a log, is filtered as it is stored.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import pairwise
from typing import Any
from urllib.parse import quote

from trainmark.spec import home
from trainmark.spec.credentials import Span, is_distinctive, is_secret, pattern_of, spans_in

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
    if equals and re.fullmatch(r"[\w.+-]+", key) and is_secret(key, value):
        yield len(key) + 1, len(text)
    yield from spans_in(text)


def _with_names(items: list[Any], name: str) -> Iterator[tuple[str, Any]]:
    """An item goes by the list's name, or by the flag before it."""
    for before, item in pairwise(["", *items]):
        is_flag = isinstance(before, str) and re.fullmatch(r"--?[A-Za-z][\w.-]*", before)
        yield before if is_flag and not str(item).startswith("-") else name, item


def _name_within(outer: str, key: object) -> str:
    """All that stands under `secrets:` is one."""
    return f"{outer}_{key}" if is_secret(outer, "anything") else str(key)


def each_secret(value: Any, name: str = "") -> Iterator[str]:
    """In a setting, the words of a command, or the environment."""
    if isinstance(value, list):
        for key, item in _with_names(value, name):
            yield from each_secret(item, key)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from each_secret(item, _name_within(name, key))
    elif type(value) in (str, int):
        found = (str(value)[start:end].strip() for start, end in _spans(name, str(value)))
        yield from (secret for secret in found if WITHHELD not in secret)


def may_be_printed(words: list[str]) -> bool:
    """Whether a command line holds no secret."""
    return not any(each_secret(words)) and WITHHELD not in known_secrets().filtered(" ".join(words))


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


@dataclass(frozen=True)
class Secrets:
    """Those that are known by their value. Others are told by their name or shape."""

    values: frozenset[str]
    placed: frozenset[tuple[str, str]] = frozenset()  # an argument's harmless name, and its value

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
        return home.with_tilde(text)

    def concealed(self, value: Any, name: str = "") -> Any:
        """A setting with aliases for its secrets, and a mark for the home folder."""
        if isinstance(value, list):
            return [self.concealed(item, key) for key, item in _with_names(value, name)]
        if isinstance(value, dict):
            return {
                self.concealed(key): self.concealed(v, _name_within(name, key))
                for key, v in value.items()
            }
        if type(value) not in (str, int):
            return value
        spans = list(_spans(name, text := str(value)))
        if (name.removeprefix("args."), text) in self.placed:
            spans.append((0, len(text)))
        for secret in self.distinctive:
            for form in (secret, quote(secret, safe="", errors="surrogateescape")):
                spans += [found.span() for found in re.finditer(re.escape(form), text)]
        concealed = home.without_home(_replaced(text, spans, _kept))
        return value if concealed == text else concealed


def _kept(secret: str) -> str:
    alias = alias_of(secret := revealed(secret))
    with suppress(ValueError):  # a null character, which no process could be handed either
        os.environ[alias] = secret
    return alias


def keep_own_secrets() -> None:
    """So that an alias in someone's recipe finds a secret that this environment shares."""
    for secret in known_secrets().values:
        _kept(secret)


def known_secrets(more: Iterable[str] = (), placed: Iterable[tuple[str, str]] = ()) -> Secrets:
    """Those of this process's environment, which has those of the config too."""
    secrets = _of_the_environment(tuple(os.environ.items()))
    pairs = frozenset(placed)
    if values := {*more, *(value for _, value in pairs)}:
        return Secrets(secrets.values | values, pairs)
    return secrets


@lru_cache(maxsize=1)
def _of_the_environment(variables: tuple[tuple[str, str], ...]) -> Secrets:
    kept = [value for name, value in variables if ALIAS.fullmatch(name)]
    return Secrets(frozenset([*kept, *each_secret(dict(variables))]))
