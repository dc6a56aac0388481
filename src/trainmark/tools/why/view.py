"""The answer on one screen, as JSON, or as Markdown."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import typer

from trainmark.analysis.cause import in_words, shares_of
from trainmark.analysis.labels import one_line
from trainmark.report.tables.display import Column, Field, Table, markdown
from trainmark.stats.rounding import with_interval
from trainmark.tools.scripts.view import bounded, in_markdown, plain_table, warnings_of
from trainmark.tools.why.causes import ADVICE, cause_line
from trainmark.tools.why.inquiry import Answer
from trainmark.tools.why.trials import Trial

_MOST_RANKS = 4  # that get a line each


def content(answer: Answer) -> dict[str, object]:
    diagnosis, setup = answer.diagnosis, answer.split.setup
    return {
        "command": answer.name,
        **bounded("step_ms", answer.baseline.step_ms),
        "shares": answer.shares,
        "ranks": [{"rank": each.rank, "shares": shares_of([each])} for each in answer.split.ranks],
        "cause": diagnosis.cause,
        "cause_share": diagnosis.share,
        "where": diagnosis.where and asdict(diagnosis.where),
        "rank": diagnosis.rank,
        "graph_breaks": list(map(asdict, setup.graph_breaks if setup else [])),
        "ceilings": list(map(_trial, answer.ceilings)),
        "fixes": list(map(_trial, answer.fixes)),
        "rejected": list(map(_trial, answer.rejected)),
        "together": answer.together and _trial(answer.together),
    }


def _trial(trial: Trial) -> dict[str, object]:
    place, row = trial.suggestion.place, trial.row
    return {
        "name": trial.name,
        "change": trial.change,
        "where": place and asdict(place),
        **bounded("speedup", trial.speedup),
        "audit": row.audit.verdict,
        "audit_detail": row.audit.detail,
        "lowers_precision": trial.suggestion.lowers_precision,
        "status": row.of.status,
        "reason": " ".join(filter(None, [_sentence(trial.objection), row.of.reason])),
        "minutes_saved_per_hour": trial.minutes_saved,
    }


def as_json(answer: Answer, folder: Path) -> str:
    return json.dumps(content(answer) | {"folder": str(folder)}, indent=2, allow_nan=False)


def as_text(answer: Answer, folder: Path) -> str:
    parts = [
        "\n".join(findings(answer)),
        plain_table(table_of(answer)) if answer.fixes else "",
        "\n".join([*remarks(answer), f"Report: {folder / 'report.html'}"]),
        conclusion(answer),
    ]
    return "\n\n".join(filter(None, parts))


def as_markdown(answer: Answer, folder: Path) -> str:
    def listed(lines: Iterator[str]) -> str:
        return "\n".join(f"- {in_markdown(line)}" for line in lines)

    table = markdown(table_of(answer)).partition("\n\n")[2].strip() if answer.fixes else ""
    parts = [listed(findings(answer)), table, listed(remarks(answer))]
    return "\n\n".join(filter(None, [*parts, f"**{in_markdown(conclusion(answer))}**"]))


def tell_progress(answer: Answer, coming: list[str]) -> None:
    """The cause is known minutes before the fixes are."""
    if answer.trials:
        typer.echo(f"\nTiming afresh: {coming[0]}.", err=True)
    else:
        typer.echo(
            "\n".join(["", *findings(answer), f"Trying: {', '.join(coming)}.", ""]), err=True
        )


def findings(answer: Answer) -> Iterator[str]:
    ranks, diagnosis, step_ms = answer.split.ranks, answer.diagnosis, answer.baseline.step_ms
    step = f"A step takes {with_interval(step_ms, ' ms')}" if step_ms else "A step"
    yield f"{step}: {in_words(answer.shares)}."
    if len(ranks) > 1:
        by_wait = sorted(ranks, key=lambda rank: sum(rank.seconds["communication"]))
        for rank in ranks if len(ranks) <= _MOST_RANKS else (by_wait[0], by_wait[-1]):
            yield f"Rank {rank.rank}: {in_words(shares_of([rank]))}."
    yield cause_line(diagnosis)
    if diagnosis.where:
        yield f"Place: {one_line(str(diagnosis.where))}."
    if answer.split.setup and (breaks := answer.split.setup.graph_breaks):
        yield f"The compiled graph breaks at {one_line('; '.join(map(str, breaks[:3])))}."
    for trial in answer.ceilings:
        if trial.speedup and trial.speedup.low is not None:
            figure = with_interval(trial.speedup)
            yield f"With {trial.suggestion.words}, it is {figure} times as fast."


def table_of(answer: Answer) -> Table:
    def column(heading: str, texts: list[str], numeric: bool = False) -> Column:
        return Column(heading, [Field(one_line(text)) for text in texts], numeric=numeric)

    fixes = answer.fixes
    return Table(
        "",
        [
            column("Fix", [each.name for each in fixes]),
            column("Speed-up", [with_interval(e.speedup) for e in fixes if e.speedup], True),
            column("Audit", [each.row.audit.verdict for each in fixes]),
            column("Change", [each.change for each in fixes]),
        ],
        [],
    )


def remarks(answer: Answer) -> Iterator[str]:
    for trial in answer.fixes:
        if trial.row.audit.verdict != "agrees":
            yield f"Check `{trial.name}` yourself. {trial.row.audit.detail}"
    for trial in answer.rejected:
        figure = f", at {with_interval(trial.speedup)}" if trial.speedup else ""
        yield f"Not `{trial.name}`: {trial.objection}{figure}."
    if any(each.speedup and each.speedup.low is None for each in answer.trials):
        yield "Give it more --repeats or a larger --budget-minutes."
    yield from warnings_of([(answer.name, answer.baseline)])


def conclusion(answer: Answer) -> str:
    together, advice = answer.together, ADVICE[answer.diagnosis.cause]
    if not together:
        tried = "No fix was shown to help. " if answer.trials else "None of the fixes applies. "
        return f"{tried * answer.is_tried}{advice}"
    subject = "the fixes together" if len(answer.fixes) > 1 else "the fix"
    figure = with_interval(together.speedup) if together.speedup else ""
    if together.minutes_saved is None:
        return (
            f"Timed afresh, {subject} could not be confirmed: {together.objection}"
            f"{figure and f', at {figure}'}. Make one change, and test it with `trainmark bench`."
        )
    return (
        f"Timed afresh with {subject}, it is {figure} times as fast. "
        f"That saves {together.minutes_saved:.0f} minutes of each hour."
    )


def _sentence(words: str) -> str:
    return words and f"{words[0].upper()}{words[1:]}."
