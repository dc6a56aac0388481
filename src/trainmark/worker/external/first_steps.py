"""The ranks' accounts of their first steps, as the one value that a record keeps."""

import math
from collections import Counter
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from trainmark.records.first_steps import FirstSteps, Parameter

STEPS = 3
# Rounding in each precision, relatively. float32's is many units in the last place, so that a
# nudge tips more ReLUs than another order of summing does.
NUDGES = {"float32": 1e-6, "tf32": 2**-10, "float16": 2**-10, "bfloat16": 2**-8}
_MARKED_ROWS, _FEWEST_MARKED_ROWS = 32, 8
_NOT_FINITE = 1e30


def first_steps_of(ranks: list[dict[str, Any]]) -> FirstSteps:
    """The first rank speaks for the model, and all of them for the data."""
    first = ranks[0]
    steps = list(zip(*(rank["steps"] for rank in ranks), strict=False))
    settings: list[dict[str, float]] = []

    def parameter(raw: dict[str, Any]) -> Parameter:
        settings.extend(each for each in raw["settings"] if each not in settings)
        return Parameter(
            raw["name"],
            raw["shape"],
            _short(raw["weights"]),
            _short(raw["norms"]),
            list(map(_short, raw["gradients"])),
            list(map(_short, raw["updates"])),
            list(map(settings.index, raw["settings"])),
        )

    parameters = list(map(parameter, first["parameters"]))
    return FirstSteps(
        precision=first["precision"],
        samples=[sum(own["samples"] or 0 for own in step) for step in steps],
        passes=sum(len(own["losses"]) for own in steps[0]),
        loaded=first.get("loaded"),
        losses=_short(fmean(sum(own["losses"]) for own in step) for step in steps),
        unclipped=_short(first.get("unclipped", [])),
        batches=[{name: _bag(rows) for name, rows in _rows(step, "fed").items()} for step in steps],
        marks=sorted(set(_marks(steps))),
        sizes=[
            dict(zip(own["sizes"], _short(own["sizes"].values()), strict=True))
            for own in first["steps"]
        ],
        draws_in_model=_in_order(first.get("draws_in_model", [])),
        draws_between=_in_order(first.get("draws_between", [])),
        keeps_gradients=first.get("keeps_gradients"),
        modes=first.get("modes", {}),
        ranks_agree=len({rank["last_update"] for rank in ranks}) == 1 if len(ranks) > 1 else None,
        parameters=parameters,
        settings=settings,
    )


def _marks(steps: list[tuple[dict[str, Any], ...]]) -> Iterable[str]:
    """Digests that two runs share only if they began with the same samples."""
    for kind in ("fed", "seen"):
        for rows in _rows(steps[0], kind).values():
            if len(set(rows)) == len(rows) > 1:
                yield _bag(rows)
        for rows in _rows([step[0] for step in steps], kind).values():
            start = rows[:_MARKED_ROWS]
            repeats = any(start[n:] == start[:-n] for n in range(1, len(start) // 2 + 1))
            is_varied = max(Counter(start).values()) <= 0.8 * len(start)
            if len(start) >= _FEWEST_MARKED_ROWS and is_varied and not repeats:
                yield _in_order(start)


def _rows(parts: Iterable[dict[str, Any]], kind: str) -> dict[str, list[int]]:
    rows: dict[str, list[int]] = {}
    for part in parts:
        for name, own in part[kind].items():
            rows.setdefault(name, []).extend(own)
    return rows


def _bag(rows: list[int]) -> str:
    """The same for any order of the rows, and however often each was fed."""
    return _in_order(sorted(set(rows)))


def _in_order(numbers: list[int]) -> str:
    return f"{hash(tuple(numbers)) % 16**12:012x}" if numbers else ""


def _short(numbers: Iterable[float]) -> list[float]:
    return [float(f"{each:.8g}") if math.isfinite(each) else _NOT_FINITE for each in numbers]
