"""Which cells may be set against one another: those whose runs were timed in the same way."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from trainmark.analysis.load import CellRuns
from trainmark.records.faults import fault_of
from trainmark.records.record import Record
from trainmark.records.timing_method import timed_alike, timed_as

Item = TypeVar("Item")


def are_alike(row: CellRuns, other: CellRuns) -> bool:
    return _agree(_ways(_records(row)), _ways(_records(other)))


def way_of(*rows: CellRuns) -> str:
    """It completes "It was timed"."""
    ways = _ways(record for row in rows for record in _records(row))
    return max(ways, key=len, default="by another program")


def earlier_fault(row: CellRuns) -> str | None:
    """Between two folders, the mending of a fault in trainmark would look like a change."""
    return next(filter(None, map(fault_of, _records(row))), None)


def by_way(items: Iterable[Item], row_of: Callable[[Item], CellRuns]) -> list[list[Item]]:
    """In groups within which all are alike."""
    groups: list[tuple[dict[str, Record], list[Item]]] = []
    for item in items:
        own = _ways(_records(row_of(item)))
        group = next((group for group in groups if _agree(group[0], own)), None)
        if group is None:
            groups.append(group := ({}, []))
        group[0].update(_ways([*group[0].values(), *own.values()]))
        group[1].append(item)
    return [members for _, members in groups]


def _records(row: CellRuns) -> list[Record]:
    return [run.record for run in row.counted]


def _ways(records: Iterable[Record]) -> dict[str, Record]:
    """The shortest run of each way stands for it, as a long one also suits other ways."""
    timed = (record for record in records if record.timing.window_s)
    return {timed_as(r): r for r in sorted(timed, key=lambda r: -sum(r.timing.window_s))}


def _agree(ways: dict[str, Record], others: dict[str, Record]) -> bool:
    return all(timed_alike(one, other) for one in ways.values() for other in others.values())
