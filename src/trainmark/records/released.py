"""Released names from when planning had a reader of its own. They now give whole records."""

from dataclasses import dataclass, field
from typing import Any

from trainmark.records.read import current, read_runs
from trainmark.records.record import Cost, Disturbance, Launch, Machine, Record, Status

read_headers = read_runs


@dataclass(frozen=True)
class Header:
    id: str
    status: Status
    spec: Any
    reason: str = ""
    supersedes: list[str] = field(default_factory=list)
    machine: Machine = field(default_factory=Machine)
    launch: Launch = field(default_factory=Launch)
    cost: Cost = field(default_factory=Cost)
    disturbance: Disturbance = field(default_factory=Disturbance)


def standing(headers: list[Record]) -> list[Record]:
    return current(headers)
