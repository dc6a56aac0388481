"""The user's home folder, whose path names them and so stays out of what is stored."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from trainmark.spec.cell import Cell

# In a container, HOME is another folder.
VARIABLE = "TRAINMARK_HOME"
# Not `~`, which a command may hold as plain text. The second is the path with its links resolved.
MARKS = ("<home>", "<real home>")
_NOBODY_S = {"/", "/tmp", "/var/tmp"}

Value = TypeVar("Value")


def home_paths() -> tuple[str, ...]:
    """One for each of the marks."""
    return _home_paths(os.environ.get(VARIABLE), os.environ.get("HOME"))


@cache
def _home_paths(given: str | None, _home: str | None) -> tuple[str, ...]:
    if given:
        return tuple(given.split("\n"))
    home = Path(os.path.normpath(os.path.expanduser("~")))  # noqa: PTH111 (it never raises)
    return (str(home), str(home.resolve())) if home.is_absolute() else ("/", "/")


@cache
def _pattern(paths: tuple[str, ...]) -> re.Pattern[str]:
    """/root is no part of /data/root or of /rootfs."""
    own = sorted(set(paths) - _NOBODY_S, key=len, reverse=True)
    each = [
        re.escape(path) + (rf"(?<![\w.~-]{re.escape(path)})" if path.count("/") == 1 else "")
        for path in own
    ]
    return re.compile(rf"(?:{'|'.join(each) or '(?!)'})(?![\w-]|\.\w)")


def without_home(text: str, mark: str | None = None) -> str:
    """Unless another `mark` is given, `with_home` undoes it exactly."""
    paths = home_paths()
    return _pattern(paths).sub(lambda found: mark or MARKS[paths.index(found[0])], text)


def with_tilde(text: str) -> str:
    """For free text, in which an address or JSON may have escaped the path."""
    return _pattern(_spellings(home_paths())).sub("~", text)


@cache
def _spellings(paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(
        form
        for path in set(paths) - _NOBODY_S
        for form in (path, json.dumps(path)[1:-1], quote(os.fsencode(path), safe=""))
    )


def with_home(text: str) -> str:
    if "home>" in text:
        for mark, path in zip(MARKS, home_paths(), strict=True):
            text = text.replace(mark, path)
    return text


def each_text(value: Value, change: Callable[[str], str], *, but: type | None = None) -> Value:
    """A copy of plain values or dataclasses, with all their text changed."""

    def changed(part: Any) -> Any:
        if not part:  # as most of a spec is, and each run's spec is hashed
            return part
        if isinstance(part, str):
            return change(part)
        if isinstance(part, list | tuple):
            return type(part)(map(changed, part))
        if isinstance(part, dict):
            return {changed(key): changed(item) for key, item in part.items()}
        if isinstance(part, Cell):
            levels = {axis: changed(json.loads(text)) for axis, text in part.dotted}
            return part.moved(levels) if levels else part
        if is_dataclass(part) and not isinstance(part, type) and type(part) is not but:
            return replace(part, **{f.name: changed(getattr(part, f.name)) for f in fields(part)})
        return part

    copy: Value = changed(value)
    return copy
