"""From what a logger wrote at single steps to a table with one row per epoch."""

import itertools
import math
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import Any

import pandas as pd

from trainmark.parsing.table import plain
from trainmark.spec.errors import UserError
from trainmark.tools.imports.headers import HELD_OUT, TIMES, match_headers, quantity_of
from trainmark.tools.imports.settings import Columns, Settings
from trainmark.tools.imports.values import SPREAD, Span, check_length, spread

_CLOCKED = "Its epoch times are the gaps between its events, so they include any evaluation."


@dataclass(frozen=True)
class Entry:
    place: str
    step: float
    epoch: float | None
    values: dict[str, float]
    weight: float = 1  # the steps that its training values are the mean of
    clock: tuple[float, float] | None = None  # when its file was opened, and when it was written

    @property
    def number(self) -> int:
        """Its epoch as a whole number: at 1.5 epochs, the second is under way."""
        return math.ceil(self.epoch or 0)


def with_epochs(log: list[Entry], rates: set[str], notes: list[str]) -> list[Entry]:
    """An entry that names no epoch takes it from a neighbour. `rates` name learning rates."""
    first = next(entry for entry in log if entry.epoch is not None or entry.values.keys() - rates)
    announced = not first.values  # each epoch's number is logged before its values
    done: list[Entry] = []
    waiting: list[Entry] = []
    before = None
    for entry in log:
        if entry.epoch is not None:
            done += [*(replace(each, epoch=entry.epoch) for each in waiting), entry]
            waiting, before = [], entry
        elif before and (announced or (entry.step == before.step and not waiting)):
            done.append(replace(entry, epoch=before.epoch))
        else:
            waiting.append(entry)
    if waiting:
        notes.append(f"{places(waiting)} (after the last epoch)")
    return done


def latest(log: list[Entry], resumed: bool | None, notes: list[str]) -> list[Entry]:
    """In order, and without the work that a resumed run did again."""

    def position(entry: Entry) -> tuple[int, float]:
        return entry.number, entry.step

    written = [(position(entry), name) for entry in log for name in entry.values]
    backwards = all(position(a) >= position(b) for a, b in itertools.pairwise(log))
    if len(set(written)) == len(written):
        return sorted(log, key=position)
    if backwards and position(log[0]) != position(log[-1]):
        log = log[::-1]
    kept: list[Entry] = []
    files: dict[tuple[tuple[int, float], str], float] = {}  # the one that each value came from
    for entry in log:
        file = entry.clock[0] if entry.clock else 0
        logged = {(position(entry), name): file for name in entry.values}
        again = any(files.get(key, file) != file for key in logged)
        files |= logged
        if kept and (position(entry) < position(kept[-1]) or again):
            if resumed is False or (not resumed and position(entry) <= position(kept[0])):
                raise UserError(
                    f"its steps start again at {entry.place}, as when another run is appended. "
                    "Import each run on its own, or add --set resumed=true to keep the later."
                )
            lost = []
            while kept and position(kept[-1]) >= position(entry):
                lost.append(kept.pop())
            files = logged
            notes += [f"{places(lost[::-1])} (done again after resuming)"] if lost else []
        kept.append(entry)
    return kept


def places(log: list[Entry]) -> str:
    return " to ".join(dict.fromkeys([log[0].place, log[-1].place]))


def by_epoch(
    log: list[Entry], settings: Settings, *, progress: bool = False, spans: list[Span] | None = None
) -> pd.DataFrame:
    """With `progress`, an epoch of 1.0 is the end of the first, as transformers counts."""
    notes: list[str] = []
    names = list(dict.fromkeys(name for entry in log for name in entry.values))
    columns = _columns(names, settings.column)
    if settings.times == "ignore":
        columns = {quantity: name for quantity, name in columns.items() if quantity not in TIMES}
    wanted = set(columns.values())
    notes += [name for name in names if name not in wanted]
    if wanted or spans:
        log, progress = _placed(log, settings, notes, progress=progress)
    log = [replace(e, values={n: v for n, v in e.values.items() if n in wanted}) for e in log]
    # The last entry tells how far a timed run got, even if it holds nothing else.
    kept = [entry for entry in log if entry.values or (spans and entry is log[-1])]
    log = latest(kept, settings.resumed, notes)
    if not progress:
        log = _without_final_test(log, {columns.get(quantity) for quantity in HELD_OUT}, notes)
    epochs = {n: list(entries) for n, entries in itertools.groupby(log, lambda e: e.number)}
    rows = {n: _row(entries, columns) for n, entries in epochs.items()}
    attrs: dict[str, Any] = {"layout": "steps", "notes": notes, "warnings": [], "assumed": {}}
    attrs["stated"] = {"epochs_from": 1} if progress else {}
    name = next((columns[quantity] for quantity in TIMES if quantity in columns), None)
    timed = [entry for entry in log if name in entry.values]
    if name and (progress or len({entry.number for entry in timed}) < len(timed)):
        _add_times(rows, name, logged_spans(timed, name, settings, progress), attrs)
    elif not name and spans:
        _add_times(rows, settings.column.epoch_s or "epoch_s", spans, attrs)
    elif not name and (clocked := clock_spans(log, progress)):
        _add_times(rows, "epoch_s", clocked, attrs)
        attrs["warnings"].append(_CLOCKED)
        attrs["assumed"]["includes_evaluation"] = True
    attrs["steps"] = _steps(epochs, progress)
    index = [f"{places(epochs[n])} (epoch {n})" if n in epochs else f"epoch {n}" for n in rows]
    frame = [{settings.column.epoch or "epoch": n} | row for n, row in rows.items()]
    headers = list(dict.fromkeys(header for row in frame for header in row))
    table = pd.DataFrame([[row.get(h) for h in headers] for row in frame], index, headers, object)
    table.attrs.update(attrs.items())
    return table


def _columns(names: list[str], chosen: Columns) -> dict[str, str]:
    """Each quantity's name. A test after training gives way to the validation during it."""
    chosen = chosen.model_copy(update={"epoch": None})
    quantities = {name: quantity_of(name, chosen) for name in names}
    validated = {quantity for name, quantity in quantities.items() if "test" not in plain(name)}
    names = [n for n in names if "test" not in plain(n) or quantities[n] not in validated]
    positions = match_headers(names, chosen, quantities)
    return {quantity: names[n] for quantity, n in positions.items() if quantity != "epoch"}


def _placed(
    log: list[Entry], settings: Settings, notes: list[str], *, progress: bool
) -> tuple[list[Entry], bool]:
    """Every entry with its epoch, and whether those count progress."""
    for entry in log:
        if not (abs(entry.step) < 1e18 and (entry.epoch or 0) >= 0):
            raise UserError(f"{entry.place}: its step or its epoch is impossible. Correct it.")
        check_length(entry.epoch or 0)
    if all(entry.epoch is None for entry in log):
        log, progress = _counted(log, settings.steps_per_epoch), True
    else:
        names, usual = {name for entry in log for name in entry.values}, Columns()
        rates = {name for name in names if quantity_of(name, usual) == "learning_rate"}
        log = with_epochs(log, rates, notes)
        progress = progress or any((entry.epoch or 0) % 1 for entry in log)
    if progress:  # what is logged before the first step ends belongs to the first epoch
        log = [entry if entry.epoch else replace(entry, epoch=1e-9) for entry in log]
    return log, progress


def _counted(log: list[Entry], steps_per_epoch: int | None) -> list[Entry]:
    if steps_per_epoch is None:
        raise UserError(
            "it counts steps, and does not say where an epoch ends. Add --set steps_per_epoch=N, "
            "where N is 1 if its steps are epochs."
        )
    from_zero = steps_per_epoch == 1 and any(entry.step == 0 for entry in log)
    log = [replace(entry, step=entry.step + from_zero) for entry in log]
    check_length(max(entry.step for entry in log) / steps_per_epoch)
    return [replace(entry, epoch=entry.step / steps_per_epoch) for entry in log]


def _without_final_test(
    log: list[Entry], held_out: set[str | None], notes: list[str]
) -> list[Entry]:
    """Lightning logs a test after training under the number of an epoch that never ran."""
    before = [entry for entry in log if entry.number < log[-1].number]
    after = log[len(before) :]
    names = {name for entry in after for name in entry.values}
    if not before or not names <= held_out:
        return log
    last = before[-1]
    if names.isdisjoint(name for entry in before for name in entry.values):
        return [*before, *(replace(entry, epoch=last.epoch, clock=None) for entry in after)]
    if last.number + 1 < last.step <= after[-1].step <= last.step + 1:
        notes.append(f"{places(after)} (an evaluation after training)")
        return before
    return log


def _row(entries: list[Entry], columns: dict[str, str]) -> dict[str, float]:
    """The mean of the training values, and the last of any other."""
    row = {}
    for quantity, name in columns.items():
        logged = {e.step: (e.values[name], e.weight) for e in entries if name in e.values}
        if logged:
            *_, (row[name], _) = logged.values()
        # A loss that overflowed once and came back has not diverged.
        if len(logged) > 1 and quantity in ("loss", "accuracy") and abs(row[name]) < 1e200:
            values, weights = zip(*(p for p in logged.values() if abs(p[0]) < 1e200), strict=True)
            row[name] = float(f"{fmean(values, weights):.15g}")
    return row


def _add_times(
    rows: dict[int, dict[str, float]], name: str, spans: list[Span], attrs: dict[str, Any]
) -> None:
    for row in rows.values():
        row.pop(name, None)
    for epoch, seconds in spread(spans).items():
        rows.setdefault(epoch, {})[name] = seconds
    attrs["stated"]["times"] = "each"
    if any(end - begin > 1 for begin, end, _ in spans):
        attrs["warnings"].append(SPREAD)


def _steps(epochs: dict[int, list[Entry]], progress: bool) -> tuple[int, int] | None:
    """The steps of a whole epoch and of the last, if the last was cut short."""
    ends = [entries[-1] for entries in epochs.values()]
    if not ends:
        return None
    if progress:
        done = ends[-1].epoch or 1
        whole = round(ends[-1].step / done)
        last = round(whole * (done % 1))
        return (whole, last) if 0 < last < whole * 0.99 else None
    lengths = [(b.step - a.step) / (b.number - a.number) for a, b in itertools.pairwise(ends)]
    *earlier, final = lengths if len(lengths) > 1 else [ends[0].step, *lengths]
    cut = earlier and 0 < final < min(earlier) * 0.9
    return (round(median(earlier)), round(final)) if cut else None


def _between(entries: list[Entry], seconds: list[float], progress: bool) -> list[Span]:
    ends = [entry.epoch or 0 for entry in entries]
    begins = [0 if progress else ends[0] - 1, *ends]
    return list(zip(begins, ends, seconds, strict=False))


def logged_spans(timed: list[Entry], name: str, settings: Settings, progress: bool) -> list[Span]:
    if settings.times is None:
        raise UserError(
            f"its {name} is logged within epochs. Add --set times=cumulative if it is the time "
            "so far, --set times=each if it is the time since the row before, or "
            "--set times=ignore."
        )
    times = [entry.values[name] for entry in timed]
    if settings.times == "cumulative":
        times = [b - a if b >= a else b for a, b in itertools.pairwise([0, *times])]
    return _between(timed, times, progress)


def clock_spans(log: list[Entry], progress: bool) -> list[Span]:
    """From when the entries were written. The time between two files was not training."""
    clocked = [entry for entry in log if entry.clock]
    clocks = [entry.clock for entry in log if entry.clock]
    if not clocks:
        return []
    pairs = list(itertools.pairwise([(math.nan, math.nan), *clocks]))
    seconds = [now - (then if file == opened else opened) for (file, then), (opened, now) in pairs]
    spans = _between(clocked, seconds, progress)
    opening = [file != opened for (file, _), (opened, _) in pairs]
    later = (span for span, first in zip(spans, opening, strict=True) if not first)
    paces = [time / (end - begin) for begin, end, time in later if end > begin]
    # A file that was opened late, or goes on from a checkpoint, did not see all the work before it.
    least = median(paces) / 2 if paces else 0
    within = not progress and len({entry.step for entry in clocked}) > len(
        {e.number for e in clocked}
    )

    def is_unseen(begin: float, end: float, time: float) -> bool:
        return not time or (not within and time < least * (end - begin))

    return [
        (begin, end, math.nan if first and is_unseen(begin, end, time) else time)
        for (begin, end, time), first in zip(spans, opening, strict=True)
    ]
