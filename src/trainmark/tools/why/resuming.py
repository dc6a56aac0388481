"""The folder of an inquiry. One that was interrupted is found again by its command."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from trainmark.spec.errors import UserError
from trainmark.spec.home import each_text
from trainmark.spec.secrets import known_secrets
from trainmark.tools.conventions import marked_json, write_folder

_STATE = "why.json"


def folder_for(command: str, into: Path | None) -> Path:
    """By default a finished one is not used again, since a package may have changed meanwhile."""
    if into is not None:
        folder = into.expanduser()
        is_taken = folder.is_file() or any(each.name[0] != "." for each in folder.glob("*"))
        if is_taken and "inquiry" not in _state(folder):
            raise UserError(f"--into: {into} is not empty. Name a new folder.")
        return folder
    for folder in sorted(Path("results").glob("why-*"), reverse=True):
        if (state := _state(folder)).get("inquiry") == _digest(command):
            if not state.get("finished"):
                return folder
            break
    stem = f"results/why-{datetime.now():%Y%m%d-%H%M%S}"
    paths = (Path(f"{stem}-{n}" if n > 1 else stem) for n in count(1))
    return next(path for path in paths if not path.exists())


def begin(folder: Path, command: str) -> None:
    # Without the second, the user's checkout would have changed.
    _write(folder, command, {"finished": False}, {} if folder.exists() else {".gitignore": b"*\n"})


def abandon(folder: Path) -> None:
    """A command that was refused leaves nothing behind."""
    if {each.name for each in folder.iterdir()} <= {_STATE, ".gitignore"}:
        (folder / _STATE).unlink()
        if (ignore := folder / ".gitignore").exists() and ignore.read_bytes() == b"*\n":
            ignore.unlink()
            folder.rmdir()


def finish(folder: Path, command: str, answer: Mapping[str, object]) -> None:
    _write(folder, command, {"finished": True, **each_text(answer, known_secrets().filtered)}, {})


def _write(folder: Path, command: str, state: Mapping[str, object], more: dict[str, bytes]) -> None:
    text = marked_json("why", {"inquiry": _digest(command), **state})
    write_folder(folder, "why", {_STATE: text.encode(), **more})


def _state(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / _STATE).read_bytes()))
    return {}


def _digest(command: str) -> str:
    """The command itself may hold a secret."""
    return hashlib.sha256(ascii((str(Path.cwd()), command)).encode()).hexdigest()[:8]
