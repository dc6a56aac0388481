"""Importing the file or the package that holds a user's network."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType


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
