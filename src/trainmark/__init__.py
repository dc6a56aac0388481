"""A reproducible training benchmark: every number carries evidence and an interval."""

from importlib import import_module

__version__ = "0.1.0"

# Imported on first use, as every worker imports this file. __init__.pyi gives their types.
_HOMES = {
    "StudyResults": "trainmark.api",
    "UserError": "trainmark.spec.errors",
    "load": "trainmark.api",
    "run": "trainmark.api",
    "timed": "trainmark.timing",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainmark' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
