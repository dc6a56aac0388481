"""Importing a user's network, and noticing the files that it reads."""

import builtins
import importlib
import importlib.util
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from trainmark.job import Job
from trainmark.paths import PACKAGE


def users_module(top: Path, name: str) -> ModuleType:
    """Load by location: the folder around an installed package is not visible in a container."""
    if name:
        top_name = name.partition(".")[0]
        sys.path.append(str(top.parent))
    else:
        sys.path.append(str(top.parent))  # for the files beside it
        name = top_name = "trainmark_user_network"
    found = importlib.util.spec_from_file_location(
        top_name, top / "__init__.py" if top.is_dir() else top
    )
    assert found
    module = sys.modules[top_name] = importlib.util.module_from_spec(found)
    if Path(str(found.origin)).exists():  # a namespace package has no __init__.py
        # Compiled afresh: cached bytecode misses an edit that keeps the size and the second.
        code = compile(Path(str(found.origin)).read_bytes(), str(found.origin), "exec")
        exec(code, module.__dict__)
    return importlib.import_module(name)


@contextmanager
def noting_unlisted(job: Job, warnings: list[str]) -> Iterator[None]:
    """It sees Python's `open` and its imports, but not what a library opens in C."""
    if not (job.source and job.files):
        yield
        return
    opened, modules, plain_open = set(), set(sys.modules), io.open

    def noting(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, str | os.PathLike) and not set(mode) & set("wax+"):
            opened.add(os.fspath(file))
        return plain_open(file, mode, *args, **kwargs)

    vars(io)["open"] = vars(builtins)["open"] = noting
    try:
        yield
    finally:
        vars(io)["open"] = vars(builtins)["open"] = plain_open
    imported = (vars(sys.modules[name]).get("__file__") for name in sys.modules.keys() - modules)
    read = {Path(file).resolve() for file in (*opened, *imported) if isinstance(file, str)}
    read -= {Path(file).resolve() for file in job.files}
    homes = Path(job.source).resolve().parent, Path(job.workdir or job.source).resolve()
    if names := sorted(str(path) for path in read if _is_the_users(path, homes)):
        warnings.append(
            f"The network read {', '.join(names)}, so an edit there would not make its runs "
            "stale. List it under the network's `files`."
        )


def _is_the_users(path: Path, homes: tuple[Path, ...]) -> bool:
    inside = [path.relative_to(home).parts for home in homes if path.is_relative_to(home)]
    installed = (PACKAGE, Path(sys.prefix), Path(sys.base_prefix))
    return (
        path.is_file()
        and any(not any(part.startswith(".") for part in parts) for parts in inside)
        and not any(path.is_relative_to(place.resolve()) for place in installed)
    )
