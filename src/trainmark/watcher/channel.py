"""What the worker tells the processes of a script, and what they tell it."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

VARIABLE = "TRAINMARK_WATCH"
# In the settings' folder: the socket on which ranks take their orders, and the file of notes.
LINE, NOTES = "line", "notes"


@dataclass(frozen=True)
class Settings:
    folder: str
    patience_s: float  # for a first update, while batches go through the model
    own_ports: bool = False  # since other runs of the script may be alive
    checkout: str | None = None  # whose code is imported from `tree` instead
    tree: str | None = None
    seed: int | None = None  # in the audit, whose steps are not timed
    fixes: list[str] = field(default_factory=list)
    split: bool = False  # the worker will ask where the time goes
    nudge: float = 0.0  # by which the audit moves each weight, relatively


@dataclass
class Report:
    """One rank's part of a window. An evaluation leaves fewer `steps` timed than were ordered."""

    rank: int = 0
    size: int = 1
    source: str = ""  # of its steps: "updates", "batches" or "fit"
    steps: int = 0
    seconds: float = 0.0
    waited_s: float | None = None
    samples: float | None = None
    tokens: float | None = None
    first_s: float | None = None  # that its first step took
    workers: int = 0  # of its loader
    batches_ahead: int = 0  # that they may hold ready
    graphs: int = 0  # that torch.compile has made so far
    is_finite: bool = True
    is_idle: bool = False  # its optimizer has had no gradient, and has changed nothing
    ended: bool = False
    gave_up: str | None = None  # where
    accelerator: str | None = None
    device_mb: float | None = None
    software: dict[str, str] = field(default_factory=dict)
    first_steps: dict[str, Any] | None = None


@cache
def settings() -> Settings:
    return Settings(**json.loads(os.environ[VARIABLE]))


def note(kind: str, text: str = "") -> None:
    """From any process, at any time. One write to the end of a file is never torn."""
    with suppress(OSError):
        notes = os.open(f"{settings().folder}/{NOTES}", os.O_WRONLY | os.O_APPEND)
        try:
            os.write(notes, f"{json.dumps([kind, text])}\n".encode())
        finally:
            os.close(notes)
