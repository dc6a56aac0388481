"""report.html: one file that needs no network."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, Template

from trainmark.analysis.answer import absent_hardware, answers, left_out, not_measured
from trainmark.analysis.cause import in_words, shares_of
from trainmark.analysis.evidence import EVIDENCE, software_of
from trainmark.analysis.findings import doubts_about, some_of, which
from trainmark.analysis.grouping import distinct
from trainmark.analysis.labels import status_words
from trainmark.analysis.load import CellRuns
from trainmark.analysis.run import observed
from trainmark.analysis.settling import settling
from trainmark.analysis.summary import Row, Summary
from trainmark.records.forecast import CellForecast
from trainmark.records.record import Record
from trainmark.report.chart import charts, whisker
from trainmark.report.forecasts import beside_forecasts
from trainmark.report.tables.display import REHEARSAL, Column, Table, summary_table
from trainmark.spec.run import RunSpec
from trainmark.stats.rounding import rounded, with_interval

_MOST_OPS = 5


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    width_in: float
    files: dict[str, bytes]  # by suffix


def page_template(name: str, package: str = "trainmark.report") -> Template:
    """From the package's templates/, which may build on the report's."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader("trainmark.report")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"some_of": some_of, "with_interval": with_interval}
    environment.filters |= {"which": which, "whisker": whisker}
    environment.filters["base64"] = lambda data: b64encode(data).decode()
    return environment.get_template(name)


def report_html(
    summary: Summary, pictures: list[Picture], forecasts: Sequence[CellForecast] = ()
) -> str:
    absent, unmeasured = not_measured(summary)
    skipped = {row for rows in absent_hardware(summary) for row in rows}
    is_spare = [row in skipped and len(skipped) < len(summary.rows) for row in summary.rows]
    table = summary_table(summary)
    return page_template("report.html").render(
        manifest=summary.manifest,
        rehearsal=REHEARSAL if summary.manifest.rehearsal else None,
        answers=answers(summary),
        left_out=left_out(summary),
        problems=summary.results.problems,
        notes=summary.results.notes,
        absent=absent,
        unmeasured=unmeasured,
        warnings=doubts_about(summary),
        measured=sum(bool(row.of.runs) for row in summary.rows),
        settling=settling(summary),
        charts=charts(summary),
        is_spare=is_spare,
        pictures=pictures,
        forecasts=beside_forecasts(summary, forecasts),
        table=table,
        column_classes=[_classes(column, table, is_spare) for column in table.columns],
        cells=[
            (summary.labels.cell(row.of), status_words(row.of.status), row, _evidence(row))
            for row in summary.rows
            if row.of.runs
        ],
        provenance=_provenance(summary.results.cells),
    )


def _classes(column: Column, table: Table, is_spare: list[bool]) -> str:
    """A `spare` column waits until it is asked for, and so does a `wide` one on a phone."""
    shown = {field.text for field, spare in zip(column.fields, is_spare, strict=True) if not spare}
    has_rate = any(other.heading == "Samples/s" for other in table.columns)
    classes = {
        "number": column.numeric,
        "spare": not column.essential or shown == {"ok"},
        "wide": column.heading == "Step (ms)" and has_rate,
        "interval": column.numeric and any("[" in text for text in shown),
    }
    return " ".join(name for name, holds in classes.items() if holds)


def _evidence(row: Row) -> dict[str, str]:
    of, records = row.of, [run.record for run in row.of.counted]
    facts = {"Cell": of.name, "Reason": of.reason, "Hardware": of.hardware or ""}
    for column, (heading, _) in EVIDENCE.items():
        seen = observed(of.counted, column)
        asked = getattr(of.cell, column.removeprefix("ran_"), None)
        facts[heading] = f"{seen} (from auto)" if seen and asked == "auto" else seen
    ops = next((record.evidence.top_ops for record in records if record.evidence), {})
    heaviest = sorted(ops, key=lambda op: -ops[op])[:_MOST_OPS]
    facts["Top ops by time"] = ", ".join(f"{op} {ops[op]:.0%}" for op in heaviest)
    if ranks := [rank for record in records if record.split for rank in record.split.ranks]:
        facts["Split of a step"] = in_words(shares_of(ranks))
    facts["Equivalence audit"] = f"{row.audit.verdict.capitalize()}. {row.audit.detail}"
    if row.speedup and row.speedup.over is not of:
        over = f"{row.verdict} against {row.speedup.over.name}"
        facts["Speed-up"] = "; ".join([over, *row.speedup_notes])
    if row.scaling:
        facts["Scaling"] = "; ".join([f"against {row.scaling.over.name}", *row.scaling.notes])
    facts["Parameters"] = f"{row.parameters:,}" if row.parameters else ""
    facts["Forward FLOPs a sample"] = rounded(row.forward_flops) if row.forward_flops else ""
    facts["Remarks"] = " ".join(map(str, row.cautions))
    facts["Records"] = f"runs/{of.key}/"
    return {heading: text for heading, text in facts.items() if text}


def _provenance(cells: list[CellRuns]) -> dict[str, str]:
    """Each value that any run had."""
    records = [run.record for of in cells for run in of.runs]
    seen = distinct(map(_facts, records))
    invocations = {record.launch.invocation for record in records} - {None}
    summary = {
        "Records": str(len(records)),
        "Invocations": str(len(invocations) or ""),
        "First start": min(filter(None, (record.started_at for record in records)), default=""),
        "Last end": max((record.ended_at or "" for record in records), default=""),
    }
    summary |= {name: some_of(values, 12, "; ") for name, values in seen.items()}
    return {name: text for name, text in summary.items() if text}


def _facts(record: Record) -> dict[str, str]:
    machine, launch, origin = record.machine, record.launch, record.origin
    facts = {
        "Hardware": machine.hardware,
        "CPU": machine.cpu,
        "Hosts": machine.host,
        "Exclusive nodes": {True: "yes", False: "no", None: None}[launch.exclusive],
        "Imported from": origin and f"{origin.file} ({origin.layout})",
        **({} if origin else _setup(record.spec)),
        **software_of(record),
        "image": launch.image_digest,
        **machine.settings,
    }
    return {name: value for name, value in facts.items() if value}


def _setup(spec: RunSpec) -> dict[str, str]:
    data, training = spec.data, spec.training
    lengths = {"epochs": training.epochs, "steps": training.steps, "seconds": training.seconds}
    optimizer = (f"{name} {value}" for name, value in vars(training.optimizer).items() if value)
    return {
        "Data": f"{data.name}, {data.train_samples:,} training and {data.test_samples:,} test "
        f"samples, digest {data.digest[:12]}",
        "Length": ", ".join(f"{value:,} {unit}" for unit, value in lengths.items() if value),
        "Optimizer": ", ".join(optimizer).removeprefix("name "),
        "Seed": str(spec.seed),
    }
