"""Three studies of one command: its cause, each fix by itself, and the winners together."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainmark.analysis.cause import Diagnosis, diagnose, shares_of
from trainmark.analysis.cautions import OTHER_CPU_SHARE, cautions_for, reason_and_log
from trainmark.analysis.labels import status_words
from trainmark.analysis.summary import Row
from trainmark.paths import StudyFolder
from trainmark.records.split import Split
from trainmark.spec.errors import UserError
from trainmark.stats.sequential import FIRST_LOOK
from trainmark.tools.scripts.options import Effort
from trainmark.tools.scripts.study import Variant, measure, rows_of
from trainmark.tools.why.resuming import abandon, begin, finish
from trainmark.tools.why.trials import RESOLUTION, Trial, asked_for, best_first, suggestions
from trainmark.watcher.fixes import EXPERIMENTS, FIXES
from trainmark.watcher.fixes.suggestion import Suggestion
from trainmark.watcher.phases import PHASES

_BUDGET_MINUTES, _FOR_THE_FIXES = 8.0, 0.65  # the rest is for the winners together
_AS_IT_IS = "as it is"


@dataclass(frozen=True)
class Answer:
    name: str  # the command, with no secret
    baseline: Row
    split: Split
    diagnosis: Diagnosis
    is_tried: bool = False  # whether fixes were looked for
    trials: list[Trial] = field(default_factory=list)
    ceilings: list[Trial] = field(default_factory=list)
    together: Trial | None = None
    disturbance: str = ""  # of the run that the cause rests on

    @property
    def shares(self) -> dict[str, float]:
        return shares_of(self.split.ranks)

    @property
    def fixes(self) -> list[Trial]:
        return best_first([trial for trial in self.trials if not trial.objection])

    @property
    def rejected(self) -> list[Trial]:
        return best_first([trial for trial in self.trials if trial.objection])


def inquire(
    command: str,
    folder: Path,
    effort: Effort,
    tries_fixes: bool,
    tell: Callable[[Answer, list[str]], None],
) -> Answer:
    """`tell` gets what is known so far, and the names of what is timed next."""

    def timed(
        stage: str, variants: list[Variant], own: Effort, **settings: Any
    ) -> list[tuple[str, Row]]:
        study = StudyFolder(folder / stage)
        try:
            return rows_of(measure(variants, study, own, **settings), variants)
        except UserError as error:
            abandon(folder)
            if not str(error).startswith("the runs did not finish"):
                raise
            raise UserError(
                f"the runs did not finish. What was measured is kept in {folder}, and the same "
                "command goes on from there."
            ) from error

    def against_the_script(
        stage: str, fixes: dict[str, tuple[str, ...]], share: float, audit: bool = True
    ) -> list[Row]:
        every = {_AS_IT_IS: (), **fixes}
        variants = [Variant(name, command, fixes=own) for name, own in every.items()]
        minutes = effort.budget_minutes or (0 if effort.repeats else _BUDGET_MINUTES)
        own = effort._replace(budget_minutes=share * minutes or None)
        rows = timed(stage, variants, own, resolution=RESOLUTION, audit=audit)
        rounds = max(len(row.of.runs) for _, row in rows)
        if rounds < FIRST_LOOK and not (effort.budget_minutes or effort.repeats):
            # The default budget gives way to a script that starts slowly, or all would be wasted.
            own = effort._replace(repeats=FIRST_LOOK)
            rows = timed(stage, variants, own, resolution=RESOLUTION, audit=audit)
        return [row for _, row in rows]

    begin(folder, command)
    first = [Variant(command, command, split=True)]
    ((name, row),) = timed("cause", first, effort._replace(repeats=1), audit=False)
    try:
        split = _split_of(row, folder / "cause")
    except UserError:
        finish(folder, command, {})  # the next try starts afresh
        raise
    answer = Answer(name, row, split, diagnose(split), tries_fixes, disturbance=_disturbance(row))
    if not (tries_fixes and split.setup):
        return answer

    # A fix may help only the rank that the others wait for.
    shares = {p: max(shares_of([rank])[p] for rank in split.ranks) for p in PHASES}
    suggested = suggestions((*FIXES, *EXPERIMENTS), split.setup, shares)
    if not suggested:
        return answer
    tell(answer, list(suggested))
    asked = {name: (asked_for(name, each),) for name, each in suggested.items()}
    baseline, *rows = against_the_script("fixes", dict(asked), _FOR_THE_FIXES)
    trials = [Trial(*pair, row) for pair, row in zip(suggested.items(), rows, strict=True)]
    answer = replace(
        answer,
        baseline=baseline if baseline.of.status == "ok" else row,
        trials=[trial for trial in trials if trial.name in FIXES],
        ceilings=[trial for trial in trials if trial.name in EXPERIMENTS],
    )
    if not answer.fixes:
        return answer

    # Afresh, also for a single winner: those that were chosen for their speed were partly lucky.
    winners = [trial for trial in answer.trials if not trial.objection]
    name = " + ".join(trial.name for trial in winners)
    tell(answer, [name])
    all_of_them = {name: tuple(asked[trial.name][0] for trial in winners)}
    _, row = against_the_script("together", all_of_them, 1 - _FOR_THE_FIXES, len(winners) > 1)
    row = row if len(winners) > 1 else replace(row, audit=winners[0].row.audit)
    lowers = any(trial.suggestion.lowers_precision for trial in winners)
    every = Suggestion("make each of the changes", lowers_precision=lowers)
    return replace(answer, together=Trial(name, every, row))


def _disturbance(row: Row) -> str:
    """Threads that wait for a busy core make any cause look like compute."""
    cautions = cautions_for(row.of, repeats=0, about_the_steps=False)
    grave = (c for c in cautions if c.is_of_the_machine and c.worst > OTHER_CPU_SHARE)
    return next((caution.of_any_cell for caution in grave), "")


def _split_of(row: Row, study: Path) -> Split:
    records = [run.record for run in row.of.counted]
    if row.of.status != "ok":
        said = reason_and_log(records[-1]) if records else row.of.reason
        said = said.replace(" See logs/", f" See {study}/logs/")
        raise UserError(f"the command could not be timed ({status_words(row.of.status)}). {said}")
    if split := records[-1].split:
        return split
    if "torch" not in records[-1].machine.software:
        raise UserError(
            "only the steps of a PyTorch script can be split. `trainmark bench` times this one, "
            "and gives its wait for input."
        )
    said = " ".join(records[-1].warnings) or "Let it train for longer."
    raise UserError(f"the command was timed, but its steps could not be split. {said}")
