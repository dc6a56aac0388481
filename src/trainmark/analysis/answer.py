"""The study's answer in sentences: what trains each network fastest, and how sure that is."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from trainmark.analysis.findings import Finding, some_of, unmeasured
from trainmark.analysis.grouping import grouped
from trainmark.analysis.run import Run
from trainmark.analysis.search_answer import search_paragraphs, winning_yaml
from trainmark.analysis.speedup import Rate, epoch_rate, speedup, throughput
from trainmark.analysis.summary import Row, Summary
from trainmark.stats.intervals import Estimate
from trainmark.stats.rounding import with_interval

_TIMED = "setting with such a time"
_TIMES = "\N{MULTIPLICATION SIGN}"
_MOST_NAMED = 20
_FEW_NAMED = 4


@dataclass(frozen=True)
class Answer:
    network: str
    paragraphs: list[str]
    in_short: list[str] = field(default_factory=list)  # the first sentence of each paragraph
    yaml: str = ""  # that sets a search's winner


@dataclass(frozen=True)
class _Contest:
    """What the settings of one network are ranked by."""

    title: str  # such as "best throughput"
    unit: str
    rate: Rate  # more is better
    values: Mapping[Row, Estimate]
    verb: str = "is"
    entrant: str = "setting"


def answers(summary: Summary) -> list[Answer]:
    """One for each network. A search has only its own, as luck flatters the best of its table."""
    if said := search_paragraphs(summary):
        return [Answer(summary.manifest.name, said, said, winning_yaml(summary))]
    by_network = grouped((row.of.cell.network, row) for row in summary.rows)
    found = []
    for rows in by_network.values():
        paragraphs = list(_paragraphs(rows, summary))
        whole = [" ".join(filter(None, sentences)) for sentences in paragraphs]
        network = summary.labels.value(rows[0].of, "network")
        found.append(Answer(network, whole, [sentences[0] for sentences in paragraphs]))
    return found


def left_out(summary: Summary) -> list[str]:
    """What the timings do not cover."""
    sentences = []
    measured = [of for of in summary.results.cells if of.runs and not of.imported]
    workloads = {of.runs[0].record.spec.workload for of in measured}
    if "external" in workloads:
        sentences.append(
            "The timings of a command cover its own loop around `timed`, with its input pipeline."
        )
    if workloads - {"external"}:
        sentences.append(
            "The timings leave out start-up, compilation, evaluation and your own input pipeline: "
            "the data was prepared before the clock started, with no decoding or augmentation. "
            "They describe these machines at the time of the runs."
        )
    if any(of.imported for of in summary.results.cells):
        sentences.append(
            "Imported times are as their files give them, and may include evaluation and input."
        )
    return sentences


def absent_hardware(summary: Summary) -> list[list[Row]]:
    """The rows of each device on which every cell was skipped, or could not have run anyway."""
    by_device = grouped((row.of.cell.device, row) for row in summary.rows)
    return [
        rows
        for rows in by_device.values()
        if not any(row.of.runs and row.of.status != "skipped" for row in rows)
        and {row.of.status for row in rows} - {"unsupported"} == {"skipped"}
    ]


def not_measured(summary: Summary) -> tuple[list[str], list[Finding]]:
    """A sentence for each absent device, and the other cells that are not ok."""
    absent = absent_hardware(summary)
    sentences = []
    for rows in absent:
        skipped = [row.of for row in rows if row.of.status == "skipped"]
        reasons = " ".join(dict.fromkeys(of.reason for of in skipped))
        sentences.append(f"Not run on {summary.labels.value(skipped[0], 'device')}: {reasons}")
    hidden = {row.of for rows in absent for row in rows}
    cells = [of for of in summary.results.cells if of not in hidden]
    return sentences, unmeasured(replace(summary, results=replace(summary.results, cells=cells)))


def _paragraphs(rows: list[Row], summary: Summary) -> Iterator[list[str]]:
    measured = [row for row in rows if row.of.status == "ok"]
    # A cell that computes something else is no answer, however fast.
    sound = [row for row in measured if row.audit.verdict != "disagrees"]
    rates = {row: row.samples_per_s for row in sound if row.samples_per_s}
    epochs = {row: row.epoch_s for row in sound if row.epoch_s and not row.samples_per_s}
    if rates:
        best = max(rates, key=lambda row: rates[row].value)
        contest = _Contest("best throughput", " samples/s", throughput, rates)
        yield [*_standing(best, contest, summary), _gain(best, summary)]
    if epochs:
        best = min(epochs, key=lambda row: epochs[row].value)
        contest = _Contest("shortest epoch", " s", epoch_rate, epochs, "takes", _TIMED)
        among = "This compares only the histories that have no step times." if rates else ""
        yield [*_standing(best, contest, summary), _gain(best, summary), among]
    if not rates and not epochs:
        yield ["No setting has a timing to compare."]
    if any(row.reached for row in sound):
        yield _to_target(sound, summary)
    if unsound := [_name(row, summary) for row in measured if row.audit.verdict == "disagrees"]:
        yield [f"Left out, as they disagree in the equivalence audit: {_listed(unsound)}."]


def _to_target(rows: list[Row], summary: Summary) -> list[str]:
    assert summary.manifest.goal
    target = f"{summary.manifest.goal.metric:g} test {summary.metric_words}"
    times: dict[Row, Estimate] = {row: row.time_to_target_s for row in rows if row.time_to_target_s}
    if not any(row.reached and row.reached[0] for row in rows):
        return [f"The target of {target} was not reached."]
    if not times:
        return [f"The target of {target} was reached, but the histories hold no times."]
    # The time of the few runs that got there would flatter a setting that often fails to.
    reliable = {row: times[row] for row in times if row.reached and len(set(row.reached)) == 1}
    among = " among settings that always reached it" if 0 < len(reliable) < len(times) else ""
    title = f"best time to {target}{among}"
    contest = _Contest(title, " s", _target_rate, reliable or times, entrant=_TIMED)
    best = min(contest.values, key=lambda row: times[row].value)
    said = _standing(best, contest, summary, f"; {best.reached_target} runs reached it")
    return said if reliable else [*said, "No setting reached the target in all of its runs."]


def _target_rate(run: Run) -> float | None:
    return run.time_to_target_s and 1 / run.time_to_target_s


def _standing(best: Row, contest: _Contest, summary: Summary, aside: str = "") -> list[str]:
    """The first sentence stands alone, so it names a winner only if the runs show one."""
    others = (row for row in contest.values if row is not best)
    leads = {row: lead for row in others if (lead := speedup(best.of, row.of, contest.rate))}
    ranked = sorted(leads, key=lambda row: leads[row].ratio.value)
    value, name = with_interval(contest.values[best], contest.unit), _name(best, summary)
    claim = f"{contest.title} {contest.verb} {value}, with {name}{aside}"
    if not leads:
        return [f"The {claim}."]
    if tied := [row for row in ranked if (leads[row].ratio.low or 0) <= 1]:
        if all(lead.ratio.low is None for lead in leads.values()):
            opening = f"With one run a setting, the {claim}, but no other is shown to be slower."
        else:
            return _tie([best, *tied], contest, summary, slower=len(leads) - len(tied))
    else:
        opening = f"The {claim}."
    second = leads[ranked[0]]
    return [
        opening,
        f"It is {with_interval(second.ratio, _TIMES)} as fast as the next, "
        f"{_name(ranked[0], summary)}{_in_brackets(list(second.notes))}.",
        "" if tied else f"Every other {contest.entrant} is clearly slower.",
    ]


def _tie(rows: list[Row], contest: _Contest, summary: Summary, slower: int) -> list[str]:
    names = [_name(row, summary) for row in rows]
    last = max(rows, key=lambda row: abs(contest.values[row].value - contest.values[rows[0]].value))
    ends = [with_interval(contest.values[row], contest.unit) for row in (rows[0], last)]
    rest = f"The rest of them are {_listed(names[_FEW_NAMED:])}." * (len(names) > _FEW_NAMED + 1)
    return [
        f"{len(rows)} settings tie for the {contest.title}: {some_of(names, _FEW_NAMED, '; ')}.",
        rest,
        f"They measure from {ends[0]} to {ends[1]}, and the runs cannot tell them apart.",
        f"Every other {contest.entrant} is clearly slower than {names[0]}." * bool(slower),
    ]


def _gain(best: Row, summary: Summary) -> str:
    """A ratio that may as well be 1 is left to the table."""
    if best.speedup is None or best.verdict not in ("faster", "slower", "no interval"):
        return ""
    over = summary.labels.phrase(best.speedup.over, summary.labels.axes[1:])
    return (
        f"With {_name(best, summary)}, training has {with_interval(best.speedup.ratio, _TIMES)} "
        f"the speed of its baseline, {over}{_in_brackets(best.speedup_notes)}."
    )


def _name(row: Row, summary: Summary) -> str:
    return summary.labels.phrase(row.of, summary.labels.axes[1:])


def _listed(names: list[str]) -> str:
    return some_of(names, _MOST_NAMED, "; ")


def _in_brackets(remarks: list[str]) -> str:
    return f" ({'; '.join(remarks)})" if remarks else ""
