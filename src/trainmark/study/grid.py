"""Expanding a study's grid into cells. Errors name the key; the caller adds the study."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from trainmark.spec.cell import AXES, COUNTED, LARGEST, Cell, Framework, always_compiles, as_level
from trainmark.spec.errors import UserError, suggestion
from trainmark.study.axes import Selector
from trainmark.study.config import Device, StudyConfig

MAX_CELLS = 50_000
MAX_RUNS = 500_000
EVERY_DEVICE = "all"
Values = dict[str, list[Any]]


@dataclass(frozen=True)
class Grid:
    cells: tuple[Cell, ...]
    baseline: dict[str, Any]


def known_name(written: str, known: Collection[str], key: str, noun: str) -> str:
    """The name as it is defined, whatever the case it was written in."""
    if written in known:
        return written
    for name in known:
        if name.lower() == written.strip().lower():
            return name
    raise UserError(f"{key}: unknown {noun} '{written}'. {suggestion(written, known)}")


def expand(
    study: StudyConfig,
    devices: Mapping[str, Device],
    networks: Collection[str],
    implied: Callable[[str], Framework | None] = lambda network: None,
) -> Grid:
    """`implied` gives the framework of a network that has only one."""

    def values(selector: Selector, key: str) -> Values:
        single = [name for name, device in devices.items() if not device.each]
        return _named_values(selector, key, {"device": list(devices), "network": networks}, single)

    axes = {"batch": [COUNTED]} if study.grid.batch is None else {}
    axes = values(study.grid, "grid") | axes
    _check_size(axes, study.least_repeats)
    if study.grid.replica_batch and study.grid.batch:
        raise UserError("grid: it has both batch and replica_batch. Keep one of them.")
    if study.grid.replica_batch and study.baseline and study.baseline.batch:
        raise UserError("baseline.batch: the grid has replica_batch. Name one of its values.")

    def as_it_runs(levels: dict[str, Any]) -> Cell:
        """Where a value cannot be had, the cell says what runs. It may then equal its neighbour."""
        unstated = {
            "framework": implied(levels["network"]) or "tensorflow",
            "jit": "compile_mode" in axes,
        }
        cell = Cell("", "", 1).moved(unstated | levels)
        if cell.replica_batch:
            cell = replace(cell, batch=cell.replica_batch * _replicas_of(cell.device, devices))
        if always_compiles(cell.framework, devices[cell.device].kind):
            return replace(cell, jit=True)
        has_twin = not cell.jit and True in axes.get("jit", ())
        return replace(cell, compile_mode="default") if has_twin else cell

    points = itertools.product(*axes.values())
    every = dict.fromkeys(as_it_runs(dict(zip(axes, point, strict=True))) for point in points)
    excluded: set[Cell] = set()
    for selector in study.exclude:
        rule = values(selector, "exclude")
        matched = {cell for cell in every if _matches(cell, rule)}
        if not matched:
            raise UserError(
                f"exclude: {_shown(rule)} matches no cell. Use values of the grid, or remove it."
            )
        excluded |= matched
    cells = tuple(cell for cell in every if cell not in excluded)
    if not cells:
        raise UserError("exclude: it leaves the grid empty. Exclude less.")
    return Grid(cells, _baseline(values(study.baseline or Selector(), "baseline"), cells))


def _replicas_of(name: str, devices: Mapping[str, Device]) -> int:
    device = devices[name]
    if not device.shape.total_replicas or device.each in ("node", "pair"):
        raise UserError(
            f"grid.replica_batch: device '{name}' counts its replicas as it runs. Use `batch`."
        )
    return device.shape.total_replicas


def _named_values(
    selector: Selector, key: str, names: Mapping[str, Collection[str]], every_device: list[str]
) -> Values:
    values: Values = selector.model_dump(exclude_none=True)
    for axis, known in names.items():
        if axis == "device" and values.get(axis) == [EVERY_DEVICE] and EVERY_DEVICE not in known:
            values[axis] = list(every_device)
        elif axis in values:
            values[axis] = [known_name(name, known, f"{key}.{axis}", axis) for name in values[axis]]
    if "batch" in values:
        values["batch"] = [LARGEST if size == "max" else size for size in values["batch"]]
    # By their text, since 1, 1.0 and true are equal to Python.
    return {
        axis: list({repr(level): level for level in map(as_level, listed)}.values())
        for axis, listed in values.items()
    }


def _check_size(axes: Values, repeats: int) -> None:
    for axis in (*AXES[:3], *axes):
        if not axes.get(axis):
            raise UserError(f"grid.{axis}: it has no values, so the grid is empty. Add one.")
    cells = math.prod(len(listed) for listed in axes.values())
    if cells > MAX_CELLS:
        raise UserError(f"grid: {cells:,} cells are over the limit of {MAX_CELLS:,}. Split it.")
    if cells * repeats > MAX_RUNS:
        raise UserError(
            f"repeats: {cells * repeats:,} runs are over the limit of {MAX_RUNS:,}. Use fewer."
        )


def _matches(cell: Cell, rule: Values) -> bool:
    return all(cell.value(axis) in listed for axis, listed in rule.items())


def _baseline(rule: Values, cells: tuple[Cell, ...]) -> dict[str, Any]:
    for axis, listed in rule.items():
        if len(listed) != 1:
            raise UserError(f"baseline.{axis}: it has {len(listed)} values. Give exactly one.")
    if not any(_matches(cell, rule) for cell in cells):
        raise UserError(
            f"baseline: {_shown(rule)} matches no cell. Use values of the grid, or set "
            "`baseline: null`."
        )
    return {axis: listed[0] for axis, listed in rule.items()}


def _shown(rule: Values) -> str:
    pairs = (
        f"{axis}: {listed[0] if len(listed) == 1 else listed}" for axis, listed in rule.items()
    )
    return f"{{{', '.join(pairs)}}}"
