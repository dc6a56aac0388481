"""The words for axes, values and cells: the study's labels, or plain defaults."""

from collections.abc import Iterable, Mapping

from trainmark.analysis.load import CellRuns
from trainmark.spec.cell import (
    AXES,
    COUNTED,
    LARGEST,
    REPLICA_BATCH,
    always_compiles,
    as_typed,
    axes_of,
)

_AXIS_NAMES = {"batch": "Batch size", "jit": "JIT", "rnn_kernel": "RNN kernel"}
_AXIS_NAMES |= {"accumulate": "Micro-batches", "compile_mode": "Compile mode"}
_AXIS_NAMES |= {REPLICA_BATCH: "Batch per replica"}
# Values that say nothing away from their axis.
_PHRASES = {
    "batch": "batch {}",
    "jit": "JIT {}",
    "strategy": "{} strategy",
    "rnn_kernel": "{} kernel",
    "loop": "{} loop",
    "accumulate": "accumulate {}",
    "checkpointing": "checkpointing {}",
    "compile_mode": "{} mode",
}
STATUS_WORDS = {"oom": "out of memory", "pending": "not measured yet", "timeout": "timed out"}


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
        is_counted = bool(cells) and all(row.cell.batch == COUNTED for row in cells)
        self.axes = list(dict.fromkeys([*AXES[: 3 - is_counted], *self.varying]))

    def axis(self, axis: str) -> str:
        plain = one_line(axis.partition(".")[2]) or _AXIS_NAMES.get(axis) or axis.capitalize()
        return self._chosen.get(axis) or "LoRA " * axis.startswith("lora.") + plain

    def metric(self, name: str) -> str:
        plain = name.upper() if name in ("mae", "mse") else name.replace("_", " ")
        return self._chosen.get(name) or plain

    def value(self, row: CellRuns, axis: str) -> str:
        """For use under or beside the axis's name."""
        value = row.cell.value(axis)
        plain = "unset" if value is None else one_line(as_typed(value))
        if isinstance(value, bool) and axis in AXES:
            plain = "on" if value else "off"
        elif axis == "batch" and value == LARGEST:
            plain = "max"
        text = self._chosen.get(as_typed(value), plain)
        return f"{text} ({one_line(row.variant)})" if axis == "device" and row.variant else text

    def phrase(self, row: CellRuns, axes: Iterable[str]) -> str:
        """Such as "mlp, gpu, batch 32"."""
        return ", ".join(
            self.value(row, axis)
            if as_typed(row.cell.value(axis)) in self._chosen
            else f"{self.axis(axis)} {self.value(row, axis)}"
            if axis not in AXES
            else _PHRASES.get(axis, "{}").format(self.value(row, axis))
            for axis in axes
        )

    def cell(self, row: CellRuns) -> str:
        return self.phrase(row, self.axes)


def level(row: CellRuns, axis: str) -> object:
    """A row's place on an axis. A profile that met two models of hardware has two places."""
    return (row.cell.device, row.variant) if axis == "device" else row.cell.value(axis)


def varying_axes(cells: list[CellRuns]) -> list[str]:
    """`jit` is not a choice of the study's where only JAX and TPUs have it."""
    free = [row for row in cells if not always_compiles(row.cell.framework, row.shape.meant_kind)]
    return [
        axis
        for axis in axes_of(row.cell for row in cells)
        if len({level(row, axis) for row in (free if axis == "jit" else cells)}) > 1
        if axis != "batch" or not all(row.cell.replica_batch for row in cells)
    ]
