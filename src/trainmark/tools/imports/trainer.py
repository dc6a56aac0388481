"""The log of the transformers Trainer, from trainer_state.json or from its event files."""

import math
from dataclasses import replace
from typing import Any

import pandas as pd

from trainmark.spec.errors import UserError
from trainmark.tools.imports.settings import Columns, Settings
from trainmark.tools.imports.steps import Entry, by_epoch
from trainmark.tools.imports.structured import load_json
from trainmark.tools.imports.values import Span

# A state, or its `log_history` saved alone.
START = r'(?s)\s*(\{.*"log_history"\s*:|\[\s*\{(?=.*"step").*"(train|eval)_runtime"\s*:)'
_SUMMARY = ("train_runtime", "train_loss", "train_steps_per_second", "train_samples_per_second")


def read_trainer_state(text: str, chosen: Columns) -> pd.DataFrame:
    state = load_json(text)
    logged = state.get("log_history") if isinstance(state, dict) else state
    if not isinstance(logged, list) or not logged:
        raise UserError(
            "its log_history is empty. Import the state of a later checkpoint, or lower "
            "logging_steps and train again."
        )
    log = [_entry(f"entry {number}", each) for number, each in enumerate(logged, 1)]
    table = trainer_table(log, Settings(column=chosen))
    texts = (key for each in logged for key, value in each.items() if _number(value) is None)
    table.attrs["notes"] += dict.fromkeys(key for key in texts if key != "epoch")
    table.attrs["layout"] = "transformers"
    return table


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _entry(place: str, logged: Any) -> Entry:
    pairs = logged.items() if isinstance(logged, dict) else ()
    values = {key: number for key, value in pairs if (number := _number(value)) is not None}
    if "step" not in values:
        raise UserError(f"{place} of its log_history has no step. Use the file as it was saved.")
    step = values.pop("step")
    return Entry(place, step, values.pop("epoch", None if step else 0), values)


def trainer_table(log: list[Entry], settings: Settings) -> pd.DataFrame:
    notes: list[str] = []
    warnings: list[str] = []
    log = _weighted(_during_training(log, notes))
    summary = next((entry for entry in reversed(log) if "train_runtime" in entry.values), None)
    spans = _runtime(log, summary, warnings) if summary else []
    if summary:
        notes += [name for name in _SUMMARY[1:] if name in summary.values]
        log = [_without_summary(entry) for entry in log]
    # The events of a resumed run have clocks, which cover all its parts.
    if len({entry.clock[0] for entry in log if entry.clock and "loss" in entry.values}) > 1:
        spans, warnings = [], []
    table = by_epoch(log, settings, progress=True, spans=spans)
    table.attrs["notes"] += notes
    table.attrs["warnings"] += warnings
    if summary and spans:
        table.attrs["assumed"]["includes_evaluation"] = True
        # Start-up is spread over all epochs, so the first is no different.
        table.attrs["assumed"]["first_epoch_compiles"] = spans[0][1] < 1
        if steps := summary.values.get("train_steps_per_second"):
            table.attrs["mean_batch"] = summary.values.get("train_samples_per_second", 0) / steps
    return table


def _without_summary(entry: Entry) -> Entry:
    if "train_runtime" not in entry.values:
        return entry
    return replace(entry, values={n: v for n, v in entry.values.items() if n not in _SUMMARY})


def _during_training(log: list[Entry], notes: list[str]) -> list[Entry]:
    """A later evaluation may be of the best model or of other data, so it only fills a gap."""
    kept: list[Entry] = []
    ended = None
    scores: dict[tuple[float, str], float] = {}
    for entry in log:
        own = {(entry.step, name): value for name, value in entry.values.items()}
        own = {
            key: v for key, v in own.items() if not key[1].endswith(("runtime", "second", "_time"))
        }
        if not entry.step:
            notes.append(f"{entry.place} (before training)")
        elif entry.step != ended or scores.keys().isdisjoint(own):
            kept.append(entry)
            scores |= own
        elif not own.items() <= scores.items():
            notes.append(f"{entry.place} (an evaluation after training)")
        if "train_runtime" in entry.values:
            ended = entry.step
    return kept


def _weighted(log: list[Entry]) -> list[Entry]:
    """Each logged loss is the mean of the steps since the one before."""
    weighted, before = [], 0.0
    for entry in log:
        if "loss" in entry.values:
            entry, before = replace(entry, weight=max(entry.step - before, 1)), entry.step
        weighted.append(entry)
    return weighted


def _runtime(log: list[Entry], summary: Entry, warnings: list[str]) -> list[Span]:
    """`train_runtime` covers only the part of a run since it was last resumed."""
    seconds, end = summary.values["train_runtime"], summary.epoch or 0
    if not (0 < seconds < math.inf and end > 0):
        return []
    pace = summary.values.get("train_steps_per_second", math.inf)
    # Both are rounded, the pace to three decimals.
    if 0 < (pace + 0.001) * seconds * 1.01 + 0.5 < summary.step:
        start = max(summary.step - round(pace * seconds), 0)
        warnings.append(f"It was resumed near step {start:.0f}, and has no times before that.")
        return [(end * start / summary.step, end, seconds)]
    # Older versions divide the last part's losses by all the steps, and do not say where it began.
    total = sum(entry.values["loss"] * entry.weight for entry in log if "loss" in entry.values)
    if 0 < summary.values.get("train_loss", math.inf) < 0.9 * total / summary.step - 1e-4:
        warnings.append(
            "Its train_loss is well below its logged losses, as after resuming. Its train_runtime "
            "would cover only the last part, and is left out."
        )
        return []
    return [(0, end, seconds)]
