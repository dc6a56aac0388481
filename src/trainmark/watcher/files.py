"""Which of the user's files a process reads, and keeping it within a commit's work tree."""

import os
import shutil
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from typing import Any

from trainmark.watcher.channel import note, settings
from trainmark.watcher.patching import found_after

MOST_DATA_FILES = 200  # of one process, since a dataset may be a million files
_WRITES = os.O_WRONLY | os.O_RDWR
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/run/", "/System/", "/Library/")
_NOT_THE_USERS = ("/site-packages/", "/dist-packages/", "/__pycache__/", "/.cache/", "/.triton/")
_HOMES = (os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)))


def is_the_users(path: str) -> bool:
    here = (os.getcwd() + "/", f"{settings().tree}/")
    if path.startswith(tuple(f"{home}/" for home in _HOMES)) or not os.path.isabs(path):
        return False
    if any(part in path for part in (*_NOT_THE_USERS, "/torchinductor_")):
        return False
    is_ours = path.startswith(settings().folder) and not path.startswith(here[1])
    return not is_ours and (path.startswith(here) or not path.startswith(_SYSTEM))


def watch() -> None:
    code: set[str] = set()
    data: set[tuple[str, bool]] = set()
    tree, folder = settings().tree, settings().folder

    def on_event(event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if isinstance(args[0], int):
                return
            writes = bool(args[2] & _WRITES)
            if writes and tree:
                unlink_from_checkout(args[0])
            if len(data) < MOST_DATA_FILES and not str(args[0]).startswith(f"{folder}/n"):
                path = os.path.abspath(os.fsdecode(args[0]))
                is_new = (path, writes) not in data and not path.endswith(".py")
                if is_new and is_the_users(path):
                    data.add((path, writes))
                    note("wrote" if writes else "read", path)
        elif event == "exec":
            name = getattr(args[0], "co_filename", "")
            if name.endswith(".py") and name not in code:
                code.add(name)
                if is_the_users(path := os.path.abspath(name)):
                    note("read", path)
        elif event == "sys.excepthook":
            text = str(args[2])
            note("error", f"{args[1].__name__}({text[:1000]} {text[1000:][-1000:]})")

    sys.addaudithook(on_event)
    if tree:
        sys.path[:] = map(_in_the_tree, sys.path)
        sys.meta_path.insert(0, _FromTheTree())


def unlink_from_checkout(file: Any) -> None:
    """A large untracked file is a link in the tree. It becomes a copy before it is written to."""
    path = os.path.abspath(os.fsdecode(file))
    if not path.startswith(f"{settings().tree}/") or not os.path.islink(path):
        return
    if (target := os.readlink(path)).startswith(f"{settings().checkout}/"):
        os.unlink(path)
        shutil.copyfile(target, path)


def _in_the_tree(path: str) -> str:
    checkout, real = str(settings().checkout), os.path.realpath(path)
    is_inside = f"{real}/".startswith(f"{checkout}/") and is_the_users(f"{real}/")
    return f"{settings().tree}{real[len(checkout) :]}" if is_inside else path


class _FromTheTree:
    """`pip install -e` may leave a finder that knows only the checkout."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not (spec := found_after(self, name, path)):
            return None
        folders = list(spec.submodule_search_locations or [])
        place = spec.origin if spec.has_location else next(iter(folders), None)
        if not place or place.startswith(f"{settings().tree}/"):
            return spec
        if (moved := _in_the_tree(place)) == place:
            return spec
        if os.path.isfile(moved):
            inside = list(map(_in_the_tree, folders)) or None
            return spec_from_file_location(name, moved, submodule_search_locations=inside)
        if own := PathFinder.find_spec(
            name, [os.path.dirname(_in_the_tree((folders or [place])[0]))]
        ):
            return own
        raise ModuleNotFoundError(f"This commit has no module named {name!r}", name=name)
