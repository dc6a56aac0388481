"""Wrapping a library's functions, once the script has imported it."""

import sys
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec
from typing import Any


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """The decorated function is called in place of the original, which it gets first."""

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)

    return replace


def after_import(name: str, hook: Callable[[Any], None]) -> None:
    if name in sys.modules:
        hook(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Awaiting(name, hook))


def found_after(finder: object, name: str, path: Any) -> ModuleSpec | None:
    """What the finders behind this one make of a name."""
    later = sys.meta_path[sys.meta_path.index(finder) + 1 :]  # type: ignore[arg-type]
    specs = (each.find_spec(name, path) for each in later if hasattr(each, "find_spec"))
    return next(filter(None, specs), None)


class _Awaiting:
    def __init__(self, name: str, hook: Callable[[Any], None]) -> None:
        self._name, self._hook = name, hook

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or not (spec := found_after(self, name, path)) or not spec.loader:
            return None

        @around(spec.loader, "exec_module")
        def _(original: Any, module: Any) -> None:
            original(module)
            if module.__name__ == name:  # the loader of a zip file serves all its modules
                self._hook(module)

        return spec
