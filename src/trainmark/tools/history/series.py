"""When each cell's speed changed over a series of study folders, and what changed with it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from trainmark.analysis.findings import some_of
from trainmark.analysis.grouping import grouped
from trainmark.analysis.labels import status_words
from trainmark.analysis.load import PENDING, CellRuns, Results
from trainmark.analysis.run import Run, known
from trainmark.analysis.speedup import by_way, way_of
from trainmark.records.faults import fault_of
from trainmark.spec.cell import Cell
from trainmark.spec.errors import UserError
from trainmark.tools.compare.comparison import PASS, REGRESSION, TOO_NOISY, changes
from trainmark.tools.history.change_points import Step, Trend, find_changes

Verdict = Literal["regression", "lost", "inconclusive", "pass", "faster", "new", "dropped"]


@dataclass(frozen=True)
class Folder:
    name: str
    started_at: str | None  # of its last run
    rehearsal: bool
    cells: list[CellRuns]
    problems: list[str]


@dataclass(frozen=True)
class Point:
    place: int  # among all folders
    folder: Folder
    row: CellRuns

    @property
    def times(self) -> list[float]:
        return known(run.step_ms for run in self.row.counted) if self.row.status == "ok" else []


@dataclass(frozen=True)
class Traced:
    name: str
    points: list[Point]  # those with a timing
    verdict: Verdict
    reason: str = ""
    trend: Trend | None = None
    step_changes: list[list[str]] = field(default_factory=list)  # for each step
    drift_changes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class History:
    threshold_percent: float
    folders: list[Folder]
    cells: list[Traced]
    notes: list[str]

    @property
    def exit_status(self) -> int:
        verdicts = Counter(cell.verdict for cell in self.cells)
        if verdicts["regression"] or verdicts["lost"]:
            return REGRESSION
        if verdicts["inconclusive"] or not verdicts["pass"] + verdicts["faster"]:
            return TOO_NOISY
        return PASS


def as_folder(name: str, results: Results) -> Folder:
    starts = (run.record.started_at for row in results.cells for run in row.runs)
    last = max(filter(None, starts), default=None)
    return Folder(name, last, results.manifest.rehearsal, results.cells, results.problems)


def trace(given: Sequence[Folder], threshold_percent: float, alike_hosts: bool = False) -> History:
    """With `alike_hosts`, all hosts with the same models of hardware count as one machine."""
    if len(given) < 2:
        raise UserError("a history needs two study folders or more, such as nightly/*/quick.")
    if len({folder.rehearsal for folder in given}) > 1:
        odd = some_of([folder.name for folder in given if folder.rehearsal])
        raise UserError(f"only some folders are rehearsals: {odd}. Leave them out.")
    folders = _by_time(given)
    notes = [f"In {folder.name}, {problem}" for folder in folders for problem in folder.problems]
    if [folder.name for folder in folders] != [folder.name for folder in given]:
        notes.append("The folders are taken in the order in which they were measured.")
    by_cell, left_out = _points(folders)
    series = {cell: _series(points, alike_hosts) for cell, points in by_cell.items()}
    tested = sum(len(points) > 1 for own in series.values() for _, points in own)
    cells = [
        traced
        for cell, own in series.items()
        for traced in _at_present(
            [_traced(name, points, threshold_percent, tested) for name, points in own],
            by_cell[cell],
            len(folders),
        )
    ]
    if any(len(own) > 1 for own in series.values()):
        notes.append("Each machine, and each way of timing, is compared only with itself.")
    if any(len(own) > len(_series(by_cell[cell], True)) for cell, own in series.items()):
        notes.append("If hosts with the same hardware are equally fast, say so with --alike-hosts.")
    return History(threshold_percent, folders, cells, notes + left_out)


def _by_time(folders: Sequence[Folder]) -> list[Folder]:
    """A folder without a date, in which nothing ran, stays behind the one given before it."""
    dates = [""]
    for folder in folders:
        dates.append(folder.started_at or dates[-1])
    return [folders[n] for n in sorted(range(len(folders)), key=lambda n: dates[n + 1])]


def _points(folders: list[Folder]) -> tuple[dict[Cell, list[Point]], list[str]]:
    points: list[Point] = []
    left_out: list[tuple[str, str]] = []
    seen: set[tuple[str, float | None]] = set()
    for place, folder in enumerate(folders):
        for row in folder.cells:
            fresh = tuple(run for run in row.runs if (run.record.id, run.step_ms) not in seen)
            seen |= {(run.record.id, run.step_ms) for run in fresh}
            if row.imported:
                left_out.append(("Imported histories have no step time", folder.name))
                continue
            if len(fresh) < len(row.runs):
                left_out.append(("Copies of earlier records say nothing new", folder.name))
            points.append(Point(place, folder, replace(row, runs=fresh)))
    notes = [
        f"{why}, and are left out. They are in {some_of(names)}."
        for why, names in grouped(dict.fromkeys(left_out)).items()
    ]
    return grouped((point.row.cell, point) for point in points), notes


def _series(points: list[Point], alike_hosts: bool) -> list[tuple[str, list[Point]]]:
    """A cell's timed points by name, apart for each machine and each way of timing."""

    def machine_of(run: Run) -> tuple[str | None, ...]:
        machine = run.record.machine
        # The mending of a fault in trainmark would look like a change, too.
        version = "earlier trainmark" if fault_of(run.record) else None
        return machine.hardware, machine.cpu, None if alike_hosts else machine.host, version

    by_machine = grouped(
        (machine, replace(point, row=replace(point.row, runs=tuple(runs))))
        for point in points
        for machine, runs in grouped((machine_of(run), run) for run in point.row.runs).items()
    )
    found = [
        ((*machine, f"timed {way_of(*(point.row for point in alike))}"), alike)
        for machine, own in by_machine.items()
        for alike in by_way((point for point in own if point.times), lambda point: point.row)
    ]
    columns = zip(*(traits for traits, _ in found), strict=True)
    telling = [n for n, values in enumerate(columns) if len(set(values)) > 1]

    def name(traits: tuple[str | None, ...]) -> str:
        words = ", ".join(dict.fromkeys(filter(None, (traits[n] for n in telling))))
        return points[0].row.cell.name + f" ({words})" * bool(words)

    return [(name(traits), alike) for traits, alike in found]


def _traced(name: str, points: list[Point], threshold_percent: float, tested: int) -> Traced:
    if len({point.place for point in points}) < 2:
        return Traced(name, points, "new", "It is ok in only one folder.")
    trend = find_changes([point.times for point in points], tested)
    return Traced(
        name,
        points,
        *_verdict(trend, threshold_percent),
        trend,
        [_changes_at(step, points) for step in trend.steps],
        changes(points[0].row, points[-1].row) if trend.drift else [],
    )


def _at_present(series: list[Traced], all_points: list[Point], folders: int) -> list[Traced]:
    """The verdicts of one cell's series, given what the last folder holds of the cell."""
    end = max((traced.points[-1].place for traced in series), default=0)
    latest = [traced for traced in series if traced.points[-1].place == end]
    # Machines may be measured in turn. One that has missed its turn is no longer in use.
    before = [point.place for traced in latest for point in traced.points if point.place < end]
    turn_began = max(before, default=end - 1)

    def judged(traced: Traced) -> Traced:
        last = traced.points[-1]
        final = [
            p for p in all_points if (p.place, p.row.hardware) == (folders - 1, last.row.hardware)
        ]
        if final and not any(point.row.status == "ok" for point in final):
            return _absent(traced, final[0], folders)
        if last.place <= turn_began:
            reason = f"It was last measured like this in {last.folder.name}."
            return replace(traced, verdict="dropped", reason=reason)
        if last.place < end:
            return traced
        if not before and any(other.points[0].place < end for other in series):
            reason = "No earlier folder has it on this machine, timed in this way."
            traced = replace(traced, verdict="inconclusive", reason=reason)
        return traced if end == folders - 1 else _absent(traced, all_points[-1], folders)

    found = [judged(traced) for traced in series]
    if end < folders - 2 and all_points[-1].place < folders - 1:  # it has left the study
        return [replace(traced, verdict="dropped") for traced in found]
    return found


def _absent(traced: Traced, last: Point, folders: int) -> Traced:
    """For a cell of which the last folder has no timing."""
    since = f"It was last ok in {traced.points[-1].folder.name}."
    if last.place < folders - 1:
        # A cell that was taken out of the study raises the alarm once, and not for ever.
        return replace(traced, verdict="lost", reason=f"{since} The last has no run of it.")
    if last.row.status == "ok":
        stale: Verdict = "regression" if traced.verdict == "regression" else "inconclusive"
        return replace(traced, verdict=stale, reason="The last folder has no new timing of it.")
    status = f"Its status in the last folder: {status_words(last.row.status)}."
    reason = "" if last.row.status == PENDING else last.row.reason
    return replace(traced, verdict="lost", reason=f"{since} {status} {reason}".strip())


def _changes_at(step: Step, points: list[Point]) -> list[str]:
    """Across all the folders in which the step may lie, since its cause may be in any of them."""
    found = changes(points[step.earliest - 1].row, points[step.latest].row)
    named = {change.partition(":")[0] for change in found}
    exact = changes(points[step.at - 1].row, points[step.at].row)
    return found + [change for change in exact if change.partition(":")[0] not in named]


def _verdict(trend: Trend, threshold_percent: float) -> tuple[Verdict, str]:
    now, limit = trend.now, 1 + threshold_percent / 100
    changed = bool(trend.steps or trend.drift)
    if now.high is None:
        return "inconclusive", "So few runs give no interval."
    if changed and now.value > limit and now.excludes(1):
        if _may_be_a_one_off(trend):
            return "inconclusive", "Only the last folder is slow, as single ones were before."
        return "regression", ""
    if now.high >= 2 * limit - 1:
        return "inconclusive", f"A slowdown of {2 * threshold_percent:g}% is not ruled out."
    return "faster" if changed and now.high < 1 else "pass", ""


def _may_be_a_one_off(trend: Trend) -> bool:
    """The last folder alone is over the threshold, and the history has had half as bad a night."""
    if not trend.steps or trend.steps[-1].at < len(trend.levels) - 1:
        return False
    jump = trend.steps[-1].ratio.value
    worst = max((trend.levels[n] / trend.fitted[n] for n in trend.one_offs), default=1)
    return trend.now.value <= jump * 1.000001 and worst**2 > jump > 1
