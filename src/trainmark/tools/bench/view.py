"""The outcome as a sentence, bars and a table, as JSON, or as a pull request's comment."""

import json
import shutil
import sys
from collections.abc import Iterator, Sequence

from trainmark.analysis.cautions import reason_and_log
from trainmark.analysis.findings import some_of
from trainmark.analysis.grouping import grouped
from trainmark.analysis.labels import status_words
from trainmark.paths import StudyFolder
from trainmark.report.chart import Bar, in_characters
from trainmark.report.tables.display import Column, Field, Table, markdown
from trainmark.stats.intervals import Estimate
from trainmark.stats.rounding import ratio_in_words, rounded, with_interval
from trainmark.tools.bench.outcome import Measured, Outcome
from trainmark.tools.scripts.view import (
    bounded,
    command_in_markdown,
    in_markdown,
    plain_table,
    report_line,
    settling_line,
    warnings_of,
)


def as_json(outcome: Outcome, folder: StudyFolder, typed: Sequence[str] = ()) -> str:
    content = {
        "verdict": outcome.verdict,
        "exit_status": outcome.exit_status,
        "threshold_percent": outcome.threshold_percent,
        "answer": sentence(outcome),
        "folder": str(folder.root),
        "rounds_to_settle": outcome.rounds_to_settle,
        "commands": list(map(_command, outcome.commands)),
    }
    return json.dumps(content, indent=2, allow_nan=False)


def _command(each: Measured) -> dict[str, object]:
    row = each.row
    watched = [run.record.watched for run in row.of.counted if run.record.watched]
    return {
        "name": each.name,
        "status": row.of.status,
        "reason": row.of.reason,
        "runs": len(row.of.counted),
        "commit": watched[0].commit if watched else None,
        **bounded("step_ms", row.step_ms),
        "samples_per_step": row.samples_per_step,
        **bounded("samples_per_s", row.samples_per_s),
        "tokens_per_s": row.tokens_per_s and row.tokens_per_s.value,
        "input_wait_share": row.input_wait_share and row.input_wait_share.value,
        **bounded("speedup", each.speedup),
        "speedup_verdict": row.verdict,
        "audit": row.audit.verdict,
        "audit_detail": row.audit.detail,
        "warnings": [caution.finding for caution in row.cautions],
    }


def as_text(outcome: Outcome, folder: StudyFolder, typed: Sequence[str] = ()) -> str:
    table, rounds = _table(outcome), outcome.rounds_to_settle
    settling = [settling_line(rounds, typed, folder.root)] if rounds else []
    lines = [*table.notes, *_remarks(outcome, folder), *settling, *report_line(folder)]
    parts = [sentence(outcome), _chart(outcome), "\n".join([plain_table(table), *lines])]
    return "\n\n".join(filter(None, parts))


def as_markdown(outcome: Outcome, folder: StudyFolder, typed: Sequence[str] = ()) -> str:
    table, rounds = markdown(_table(outcome)).partition("\n\n")[2], outcome.rounds_to_settle
    remarks = (f"- {in_markdown(text)}" for text in _remarks(outcome, None))
    said = "\n".join([f"**{in_markdown(sentence(outcome))}**", "", table, *remarks]).rstrip()
    return (
        f"{said}\n\n{command_in_markdown(settling_line(rounds, typed, None))}" if rounds else said
    )


def _chart(outcome: Outcome) -> str:
    """Without what computes something else, or what the runs cannot place."""
    shown = [
        (each.name, each.speedup if each.finding != "baseline" else Estimate(1))
        for each in outcome.commands
        if each.speedup and not each.speedup.tells_nothing and each.finding != "differs"
    ]
    bars = [Bar(name, ratio, rounded(ratio.value)) for name, ratio in shown if ratio]
    if len(bars) < 2:
        return ""
    lines = in_characters(bars, shutil.get_terminal_size().columns, sys.stdout.encoding)
    return "\n".join(["Speed against the baseline, more is better", *lines])


def _table(outcome: Outcome) -> Table:
    def speedup(each: Measured) -> str:
        if each.finding == "baseline":
            return "baseline" * (each.row.of.status == "ok")
        return ratio_in_words(each.speedup) if each.speedup else ""

    commands = outcome.commands
    rows = [each.row for each in commands]
    timed = [row if row.of.status == "ok" else None for row in rows]
    numbers: dict[str, list[object]] = {
        "Step (ms)": [row and row.step_ms and with_interval(row.step_ms) for row in timed],
        "Samples/step": [
            row and row.samples_per_step and f"{row.samples_per_step:,.4g}" for row in timed
        ],
        "Samples/s": [
            row and row.samples_per_s and rounded(row.samples_per_s.value) for row in timed
        ],
        "Tokens/s": [row and row.tokens_per_s and rounded(row.tokens_per_s.value) for row in timed],
        "Speed-up": list(map(speedup, commands)) if len(commands) > 1 else [],
    }
    columns = [Column("Command", [Field(each.name) for each in commands])]
    if None in timed:
        columns.append(Column("Status", [Field(status_words(row.of.status)) for row in rows]))
    for heading, texts in numbers.items():
        if any(texts):
            columns.append(
                Column(heading, [Field(str(text or "")) for text in texts], numeric=True)
            )
    if len(commands) > 1:
        audits = [row.audit.verdict if row else "" for row in timed]
        columns.append(Column("Audit", [Field(text) for text in ["", *audits[1:]]]))
    runs = max(len(row.of.counted) for row in rows)
    has_intervals = any("[" in field.text for column in columns[1:] for field in column.fields)
    return Table("", columns, [f"Brackets hold 95% intervals over {runs} rounds."] * has_intervals)


def _remarks(outcome: Outcome, folder: StudyFolder | None) -> Iterator[str]:
    audits = []
    for each in outcome.commands:
        of = each.row.of
        if of.status != "ok" and of.counted:
            said = reason_and_log(of.counted[-1].record) if folder else of.reason
            yield (
                f"`{each.name}`: "
                f"{said.replace(' See logs/', f' See {folder and folder.root}/logs/')}"
            )
        elif each.finding != "baseline" and each.row.audit.verdict != "agrees" and of.counted:
            audits.append((each.row.audit.detail, f"`{each.name}`"))
    yield from (f"{some_of(names)}: {detail}" for detail, names in grouped(audits).items())
    yield from warnings_of([(each.name, each.row) for each in outcome.commands], outcome.slacks)


def sentence(outcome: Outcome) -> str:
    baseline, *others = outcome.commands
    if (status := baseline.row.of.status) != "ok":
        which = "The baseline" if others else "The command"
        return f"{which} could not be timed ({status_words(status)})."
    if not others:
        rate = baseline.row.samples_per_s
        speed = f", or {with_interval(rate)} samples a second" if rate else ""
        return f"A step takes {with_interval(baseline.row.step_ms, ' ms')}{speed}."  # type: ignore[arg-type]
    gravity = ["differs", "lost", "slower"]
    grave = [each for kind in gravity for each in others if each.finding == kind]
    told = (
        grave[0]
        if grave
        else max(others, key=lambda each: each.speedup.value if each.speedup else 0)
    )
    if told.finding == "lost":
        return f"`{told.name}` could not be timed ({status_words(told.row.of.status)})."
    audit = {
        "agrees": "and computes the same",
        "disagrees": "but it computes something else",
        "unknown": "and whether it computes the same is unknown",
    }[told.row.audit.verdict]
    said = f"`{told.name}` {_speed(told, outcome)}, {audit}."
    sound = (each for each in others if each.row.audit.verdict == "agrees" and each is not told)
    if grave and (faster := next((each for each in sound if each.row.verdict == "faster"), None)):
        said += f" `{faster.name}` {_speed(faster, outcome)}, and computes the same."
    if outcome.verdict != "inconclusive":
        return said
    return (
        f"{said} A slowdown of {outcome.threshold_percent:g}% can be neither shown nor ruled out."
    )


def _speed(each: Measured, outcome: Outcome) -> str:
    if (ratio := each.speedup) is None:
        return "has no speed-up yet"
    if ratio.tells_nothing:
        return "may be faster or slower (the runs cannot tell)"
    figure = f"{ratio_in_words(ratio)} times as fast as the baseline"
    if each.row.verdict == "same":
        return f"is as fast as the baseline, within {100 * outcome.summary.verdicts.resolution:g}%"
    if each.row.verdict in ("faster", "slower"):
        return f"is {each.row.verdict}, {'' if ratio.is_too_wide else 'at '}{figure}"
    return f"is not shown to be faster or slower, at {figure}"
