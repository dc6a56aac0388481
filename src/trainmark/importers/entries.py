"""What a logger wrote at single steps, and the epoch that each such entry belongs to."""

import itertools
import math
from dataclasses import dataclass, replace

from trainmark.spec.errors import UserError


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
