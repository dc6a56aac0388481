"""Where a user's files go in the recipe, and the config's paths to match."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainmark.spec.home import home_paths

_ELSEWHERE = Path("elsewhere")
# A path that does not start at the working folder: alone, or as a word of a command.
_FOREIGN_PATH = re.compile(r"(?<![^\s='\"])(?:/|~/|\.\./)[^\s:'\"]*")


def absolute(path: str | Path) -> Path:
    """Without `..`, but with links kept, as the code finds its files by the links' names."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


class Places:
    """Files keep their places relative to one another, so that they still find each other."""

    def __init__(self, files: Iterable[Path], import_roots: Iterable[Path] = ()) -> None:
        self._roots = [Path.cwd(), *import_roots]
        self._files = set(files)
        outside = [file.parent for file in self._files if not self._root_of(file)]
        self._common = Path(os.path.commonpath(outside)) if outside else None

    def _root_of(self, path: Path) -> Path | None:
        return next((root for root in self._roots if path.is_relative_to(root)), None)

    def of(self, path: Path) -> str | None:
        """None unless it is one of the files, or the folder of some."""
        if path not in self._files and not any(file.is_relative_to(path) for file in self._files):
            return None
        if not (root := self._root_of(path) or self._common) or not path.is_relative_to(root):
            return None
        place = path.relative_to(root)
        for home in map(Path, home_paths()):
            if root in home.parents and path.is_relative_to(home):
                place = "home" / path.relative_to(home)
        return (place if self._root_of(path) else _ELSEWHERE / place).as_posix()

    def rewritten(self, value: Any) -> Any:
        """Part of a config, with each path to these files made to start at the recipe's."""
        if isinstance(value, dict):
            return {key: self.rewritten(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.rewritten(item) for item in value]
        if not isinstance(value, str):
            return value
        # As a whole first, since a path may hold spaces. A source ends in :FUNCTION.
        path, colon, function = value.partition(":")
        if _FOREIGN_PATH.match(path) and (place := self.of(absolute(path))):
            return f"{place}{colon}{function}"
        return _FOREIGN_PATH.sub(lambda word: self.of(absolute(word[0])) or word[0], value)
