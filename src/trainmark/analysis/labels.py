"""The words for axes, values and cells: the study's labels, or plain defaults."""

from collections.abc import Iterable, Mapping

from trainmark.analysis.load import CellRuns
from trainmark.spec.cell import AXES, always_compiles

_AXIS_NAMES = {"batch": "Batch size", "jit": "JIT", "rnn_kernel": "RNN kernel"}
# Values that say nothing away from their axis.
_PHRASES = {
    "batch": "batch {}",
    "jit": "JIT {}",
    "strategy": "{} strategy",
    "rnn_kernel": "{} kernel",
    "loop": "{} loop",
}
STATUS_WORDS = {"oom": "out of memory", "pending": "not measured yet", "timeout": "timed out"}


def as_typed(value: object) -> str:
    """An axis's value as a config has it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def status_words(status: str) -> str:
    return STATUS_WORDS.get(status, status)


def one_line(text: str) -> str:
    if not text.isprintable():
        text = "".join(character if character.isprintable() else " " for character in text)
    return " ".join(text.split())


class Labels:
    def __init__(self, chosen: Mapping[str, str], cells: list[CellRuns]) -> None:
        self._chosen = {key: one_line(label) for key, label in chosen.items() if label.strip()}
        self.varying = varying_axes(cells)
        # What names a cell in this study.
        self.axes = [axis for axis in AXES if axis in self.varying or axis in AXES[:3]]

    def axis(self, axis: str) -> str:
        return self._chosen.get(axis) or _AXIS_NAMES.get(axis) or axis.capitalize()

    def value(self, row: CellRuns, axis: str) -> str:
        """For use under or beside the axis's name."""
        value = getattr(row.cell, axis)
        plain = ("on" if value else "off") if axis == "jit" else one_line(str(value))
        text = self._chosen.get(as_typed(value), plain)
        return f"{text} ({one_line(row.variant)})" if axis == "device" and row.variant else text

    def phrase(self, row: CellRuns, axes: Iterable[str]) -> str:
        """Such as "mlp, gpu, batch 32"."""
        return ", ".join(
            self.value(row, axis)
            if as_typed(getattr(row.cell, axis)) in self._chosen
            else _PHRASES.get(axis, "{}").format(self.value(row, axis))
            for axis in axes
        )

    def cell(self, row: CellRuns) -> str:
        return self.phrase(row, self.axes)


def level(row: CellRuns, axis: str) -> object:
    """A row's place on an axis. A profile that met two models of hardware has two places."""
    return (row.cell.device, row.variant) if axis == "device" else getattr(row.cell, axis)


def varying_axes(cells: list[CellRuns]) -> list[str]:
    """`jit` is not a choice of the study's where only JAX and TPUs have it."""
    free = [row for row in cells if not always_compiles(row.cell.framework, row.shape.meant_kind)]
    return [
        axis
        for axis in AXES
        if len({level(row, axis) for row in (free if axis == "jit" else cells)}) > 1
    ]
