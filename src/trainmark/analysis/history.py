"""When each cell's speed changed over a series of study folders, and what changed with it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from trainmark.analysis.compare_changes import changes
from trainmark.analysis.comparison import PASS, REGRESSION, TOO_NOISY
from trainmark.analysis.findings import some_of
from trainmark.analysis.grouping import grouped
from trainmark.analysis.labels import status_words
from trainmark.analysis.load import PENDING, CellRuns, Results
from trainmark.analysis.run import known
from trainmark.spec.errors import UserError
from trainmark.stats.change_points import Course, Step, find_changes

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
    course: Course | None = None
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


def trace(given: Sequence[Folder], threshold_percent: float) -> History:
    if len(given) < 2:
        raise UserError("a history needs two study folders or more, such as nightly/*/quick.")
    if len({folder.rehearsal for folder in given}) > 1:
        odd = some_of([folder.name for folder in given if folder.rehearsal])
        raise UserError(f"only some folders are rehearsals: {odd}. Leave them out.")
    folders = _by_time(given)
    notes = [f"In {folder.name}, {problem}" for folder in folders for problem in folder.problems]
    if [folder.name for folder in folders] != [folder.name for folder in given]:
        notes.append("The folders are taken in the order in which they were measured.")
    series, left_out = _series(folders)
    tested = sum(sum(bool(point.times) for point in points) > 1 for points in series.values())
    cells = [
        _traced(name, points, len(folders), threshold_percent, tested)
        for name, points in series.items()
        if any(point.times for point in points)
    ]
    return History(threshold_percent, folders, cells, notes + left_out)


def _by_time(folders: Sequence[Folder]) -> list[Folder]:
    """A folder without a date, in which nothing ran, stays behind the one given before it."""
    dates = [""]
    for folder in folders:
        dates.append(folder.started_at or dates[-1])
    return [folders[n] for n in sorted(range(len(folders)), key=lambda n: dates[n + 1])]


def _series(folders: list[Folder]) -> tuple[dict[str, list[Point]], list[str]]:
    """By a cell's axes, and also by hardware where one folder has it on several models."""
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
    rows = Counter((point.place, point.row.cell) for point in points)
    mixed = {cell for (_, cell), count in rows.items() if count > 1}

    def name(row: CellRuns) -> str:
        return f"{row.cell.name} ({row.hardware})" if row.cell in mixed else row.cell.name

    notes = [
        f"{why}, and are left out. They are in {some_of(names)}."
        for why, names in grouped(dict.fromkeys(left_out)).items()
    ]
    return grouped((name(point.row), point) for point in points), notes


def _traced(
    name: str, all_points: list[Point], folders: int, threshold_percent: float, tested: int
) -> Traced:
    points = [point for point in all_points if point.times]
    traced = Traced(name, points, "new", "It is ok in only one folder.")
    if len(points) > 1:
        course = find_changes([point.times for point in points], tested)
        traced = Traced(
            name,
            points,
            *_verdict(course, threshold_percent),
            course,
            [_changes_at(step, points) for step in course.steps],
            changes(points[0].row, points[-1].row) if course.drift else [],
        )
    last, since = all_points[-1], f"It was last ok in {points[-1].folder.name}."
    if last.place == folders - 1 and not last.times:
        if last.row.status == "ok":
            stale: Verdict = "regression" if traced.verdict == "regression" else "inconclusive"
            return replace(traced, verdict=stale, reason="The last folder has no new timing of it.")
        status = f"Its status in the last folder: {status_words(last.row.status)}."
        reason = "" if last.row.status == PENDING else last.row.reason
        return replace(traced, verdict="lost", reason=f"{since} {status} {reason}".strip())
    if last.place < folders - 1:
        # A cell that was taken out of the study raises the alarm once, and not for ever.
        verdict: Verdict = "lost" if points[-1].place == folders - 2 else "dropped"
        return replace(traced, verdict=verdict, reason=f"{since} The last has no run of it.")
    return traced


def _changes_at(step: Step, points: list[Point]) -> list[str]:
    """Across all the folders in which the step may lie, since its cause may be in any of them."""
    found = changes(points[step.earliest - 1].row, points[step.latest].row)
    named = {change.partition(":")[0] for change in found}
    exact = changes(points[step.at - 1].row, points[step.at].row)
    return found + [change for change in exact if change.partition(":")[0] not in named]


def _verdict(course: Course, threshold_percent: float) -> tuple[Verdict, str]:
    now, limit = course.now, 1 + threshold_percent / 100
    changed = bool(course.steps or course.drift)
    if now.high is None:
        return "inconclusive", "So few runs give no interval."
    if changed and now.value > limit and now.excludes(1):
        if _may_be_a_one_off(course):
            return "inconclusive", "Only the last folder is slow, as single ones were before."
        return "regression", ""
    if now.high >= 2 * limit - 1:
        return "inconclusive", f"A slowdown of {2 * threshold_percent:g}% is not ruled out."
    return "faster" if changed and now.high < 1 else "pass", ""


def _may_be_a_one_off(course: Course) -> bool:
    """The last folder alone is over the threshold, and the history has had half as bad a night."""
    if not course.steps or course.steps[-1].at < len(course.levels) - 1:
        return False
    jump = course.steps[-1].ratio.value
    worst = max((course.levels[n] / course.fitted[n] for n in course.one_offs), default=1)
    return course.now.value <= jump * 1.000001 and worst**2 > jump > 1
