"""A rank's first steps, in few enough numbers to store. It works on tensors and on arrays."""

import math
import random
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from trainmark.watcher.channel import Report
from trainmark.watcher.stopwatch import stopwatch

SAMPLED, SKETCHED = 8192, 8  # elements of a tensor, and the numbers that they become
MOST_ROWS = 2048  # of one input in one step
_OF_A_ROW, _OF_ITS_START = 128, 8


def stride_for(size: int, most: int) -> int:
    """With no factor of the size, or it would keep to a few of the columns."""
    stride = math.ceil(size / most) or 1
    while stride > 1 and math.gcd(stride, size) > 1:
        stride += 1
    return stride


def row_digests(rows: Any) -> tuple[list[int], list[int]]:
    """Of each row of a matrix, and of its start, which padding and truncation leave alone."""
    whole = rows[:MOST_ROWS, :: stride_for(rows.shape[1], _OF_A_ROW)].tolist()
    starts = rows[:MOST_ROWS, :_OF_ITS_START].tolist()
    return [hash(tuple(row)) for row in whole], [hash(tuple(row)) for row in starts]


class FirstSteps:
    def __init__(self, as_matrix: Callable[[list[list[float]]], Any]) -> None:
        self._as_matrix = as_matrix
        self._signs: Any = None
        self.found: dict[str, Any] = {"precision": "float32", "steps": []}
        self.parameters: dict[int, dict[str, Any]] = {}
        self.step = self._new_step()
        stopwatch.additions.append(self._add_to)

    def sketch(self, sample: Any, size: int) -> list[float]:
        """It keeps distances: |sketch(a) - sketch(b)| is about |a - b|."""
        if self._signs is None:
            draw = random.Random(0).random
            signs = [[1.0 - 2 * (draw() < 0.5) for _ in range(SKETCHED)] for _ in range(SAMPLED)]
            self._signs = self._as_matrix(signs)
        scale = math.sqrt(size / max(1, len(sample)) / SKETCHED)
        return [scale * each for each in (sample @ self._signs[: len(sample)]).tolist()]

    def add_parameter(self, key: int, name: str, shape: Any, sample: Any) -> None:
        self.parameters[key] = {
            "name": name,
            "shape": list(shape),
            "weights": self.sketch(sample, math.prod(shape)),
            **{series: [] for series in ("norms", "gradients", "updates", "settings")},
        }

    def add_rows(self, kind: str, name: str, rows: Any) -> None:
        """`kind` is "fed" for what the model gets, and "seen" for what only shows the order."""
        whole, starts = row_digests(rows)
        self.step[kind][name] += whole
        self.step["seen"][f"{kind} {name} start"] += starts

    def end_step(self, samples: float | None) -> None:
        self.found["steps"].append(self.step | {"samples": samples})
        self.step = self._new_step()

    def _new_step(self) -> dict[str, Any]:
        return {"fed": defaultdict(list), "seen": defaultdict(list), "sizes": {}, "losses": []}

    def _add_to(self, report: Report) -> None:
        parameters = list(self.parameters.values()) if report.rank == 0 else []
        last = [each["updates"][-1:] for each in self.parameters.values()]
        weights = hash(tuple(number for own in last for sketch in own for number in sketch))
        report.first_steps = self.found | {"parameters": parameters, "last_update": weights}
