"""The answer on one screen, as JSON, or as Markdown."""

import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import typer

from trainmark.analysis.cause import in_words, shares_of
from trainmark.analysis.grouping import grouped
from trainmark.analysis.labels import one_line
from trainmark.analysis.settling import rounds_for_ratio, rounds_for_times
from trainmark.report.chart import Bar, in_characters
from trainmark.report.tables.display import Column, Field, Table, markdown
from trainmark.stats.intervals import Estimate
from trainmark.stats.rounding import ratio_in_words, with_interval
from trainmark.tools.scripts.view import (
    bounded,
    command_in_markdown,
    in_markdown,
    plain_table,
    settling_line,
    warnings_of,
)
from trainmark.tools.why.causes import ADVICE, cause_line
from trainmark.tools.why.inquiry import Answer
from trainmark.tools.why.trials import Trial

_MOST_RANKS = 4  # that get a line each
_WORTH_MORE_ROUNDS = 0.1  # a gain that they should show or rule out


def content(answer: Answer) -> dict[str, object]:
    diagnosis, setup = answer.diagnosis, answer.split.setup
    return {
        "command": answer.name,
        **bounded("step_ms", answer.baseline.step_ms),
        "shares": answer.shares,
        "ranks": [{"rank": each.rank, "shares": shares_of([each])} for each in answer.split.ranks],
        "cause": diagnosis.cause,
        "cause_share": diagnosis.share,
        "cause_disturbance": answer.disturbance or None,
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


def as_json(answer: Answer, folder: Path, typed: Sequence[str] = ()) -> str:
    return json.dumps(content(answer) | {"folder": str(folder)}, indent=2, allow_nan=False)


def as_text(answer: Answer, folder: Path, typed: Sequence[str] = ()) -> str:
    ending = [
        *remarks(answer),
        *settling(answer, typed, folder),
        f"Report: {folder / 'report.html'}",
    ]
    parts = [
        "\n".join([*verdict(answer), conclusion(answer)]),
        _chart(answer),
        "\n".join(details(answer)),
        plain_table(table_of(answer)) if answer.fixes else "",
        "\n".join(ending),
    ]
    return "\n\n".join(filter(None, parts))


def as_markdown(answer: Answer, folder: Path, typed: Sequence[str] = ()) -> str:
    def listed(lines: Iterator[str]) -> str:
        return "\n".join(f"- {in_markdown(line)}" for line in lines)

    table = markdown(table_of(answer)).partition("\n\n")[2].strip() if answer.fixes else ""
    parts = [f"**{in_markdown(conclusion(answer))}**", listed(findings(answer)), table]
    parts += [listed(remarks(answer)), *map(command_in_markdown, settling(answer, typed, None))]
    return "\n\n".join(filter(None, parts))


def _chart(answer: Answer) -> str:
    shares = [(phase, share) for phase, share in answer.shares.items() if share >= 0.005]
    bars = [Bar(phase, Estimate(share), f"{share:.0%}") for phase, share in shares]
    lines = in_characters(bars, shutil.get_terminal_size().columns, sys.stdout.encoding)
    return "\n".join([f"{_step(answer)}:", *lines])


def settling(answer: Answer, typed: Sequence[str], folder: Path | None) -> list[str]:
    trials = filter(None, [*answer.trials, *answer.ceilings, answer.together])
    ratios = [trial.speedup for trial in trials if trial.speedup]
    unknown = [ratio for ratio in ratios if ratio.low is None or ratio.is_too_wide]
    wanted = [rounds_for_ratio(ratio, _WORTH_MORE_ROUNDS) for ratio in unknown]
    wanted += rounds_for_times([answer.baseline.step_ms])
    return [settling_line(max(wanted), typed, folder)] if wanted else []


def tell_progress(answer: Answer, coming: list[str]) -> None:
    """The cause is known minutes before the fixes are."""
    if answer.trials:
        typer.echo(f"\nTiming afresh: {coming[0]}.", err=True)
    else:
        # No step time yet: the next runs measure it better, and two would only confuse.
        found = [*verdict(answer), f"A step: {in_words(answer.shares)}.", *details(answer)]
        typer.echo("\n".join(["", *found, f"Trying: {', '.join(coming)}.", ""]), err=True)


def findings(answer: Answer) -> Iterator[str]:
    yield from verdict(answer)
    yield f"{_step(answer)}: {in_words(answer.shares)}."
    yield from details(answer)


def _step(answer: Answer) -> str:
    step_ms = answer.baseline.step_ms
    return f"A step takes {with_interval(step_ms, ' ms')}" if step_ms else "A step"


def verdict(answer: Answer) -> Iterator[str]:
    yield cause_line(answer.diagnosis)
    if where := answer.diagnosis.where:
        yield f"Place: {one_line(str(where))}."
    if answer.disturbance:
        yield f"This cause may be wrong. {answer.disturbance} Ask again on a quiet machine."


def details(answer: Answer) -> Iterator[str]:
    if len(ranks := answer.split.ranks) > 1:
        by_wait = sorted(ranks, key=lambda rank: sum(rank.seconds["communication"]))
        for rank in ranks if len(ranks) <= _MOST_RANKS else (by_wait[0], by_wait[-1]):
            yield f"Rank {rank.rank}: {in_words(shares_of([rank]))}."
    if answer.split.setup and (breaks := answer.split.setup.graph_breaks):
        yield f"The compiled graph breaks at {one_line('; '.join(map(str, breaks[:3])))}."
    for trial in answer.ceilings:
        if trial.speedup and trial.speedup.tells_nothing:
            yield f"The runs cannot tell how fast it is with {trial.suggestion.words}."
        elif trial.speedup and trial.speedup.low is not None:
            figure = ratio_in_words(trial.speedup)
            yield f"With {trial.suggestion.words}, it is {figure} times as fast."


def table_of(answer: Answer) -> Table:
    def column(heading: str, texts: list[str], numeric: bool = False) -> Column:
        return Column(heading, [Field(one_line(text)) for text in texts], numeric=numeric)

    fixes = answer.fixes
    return Table(
        "",
        [
            column("Fix", [each.name for each in fixes]),
            column("Speed-up", [ratio_in_words(e.speedup) for e in fixes if e.speedup], True),
            column("Audit", [each.row.audit.verdict for each in fixes]),
            column("Change", [each.change for each in fixes]),
        ],
        [],
    )


def remarks(answer: Answer) -> Iterator[str]:
    for trial in answer.fixes:
        if trial.row.audit.verdict != "agrees":
            yield f"Check `{trial.name}` yourself. {trial.row.audit.detail}"
    for why, names in grouped((t.objection + t.at, f"`{t.name}`") for t in answer.rejected).items():
        yield f"Not recommended, {', '.join(names)}: {why}."
    yield from warnings_of([(answer.name, answer.baseline)], {})


def conclusion(answer: Answer) -> str:
    together, advice = answer.together, ADVICE[answer.diagnosis.cause]
    if not together:
        tried = "No fix was shown to help. " if answer.trials else "None of the fixes applies. "
        return f"{tried}This is untested advice: {advice}" if answer.is_tried else advice
    subject = "the fixes together" if len(answer.fixes) > 1 else "the fix"
    figure = ratio_in_words(together.speedup) if together.speedup else ""
    if together.minutes_saved is None:
        return (
            f"Timed afresh, {subject} could not be confirmed: {together.objection}"
            f"{together.at}. Make one change, and test it with `trainmark bench`."
        )
    if together.speedup and together.speedup.is_too_wide:
        return f"Timed afresh with {subject}, it is {figure} times as fast."
    return (
        f"Timed afresh with {subject}, it is {figure} times as fast. "
        f"That saves {together.minutes_saved:.0f} minutes of each hour."
    )


def _sentence(words: str) -> str:
    return words and f"{words[0].upper()}{words[1:]}."
