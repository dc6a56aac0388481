"""The study's answer in sentences: what trains each network fastest, and how sure that is."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from trainmark.analysis.findings import Finding, some_of, unmeasured
from trainmark.analysis.grouping import grouped
from trainmark.analysis.search import search_paragraphs, winning_yaml
from trainmark.analysis.speedup import (
    Rate,
    Speedup,
    by_way,
    epoch_rate,
    target_rate,
    throughput,
    way_of,
)
from trainmark.analysis.summary import Row, Summary
from trainmark.stats.intervals import Estimate
from trainmark.stats.rounding import ratio_in_words, with_interval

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
            "The timings of a command cover its own loop and input pipeline, without evaluation."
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
    groups = by_way(sound, lambda row: row.of)
    if len(groups) > 1:
        yield [
            "Its settings were timed in different ways, and only those timed alike are compared."
        ]
    for group in groups or [[]]:
        among = f"Timed {way_of(*(row.of for row in group))}: " * (len(groups) > 1)
        for first, *rest in _rankings(group, summary):
            yield [among + first, *rest]
    if unsound := [_name(row, summary) for row in measured if row.audit.verdict == "disagrees"]:
        yield [f"Left out, as they disagree in the equivalence audit: {_listed(unsound)}."]


def _rankings(sound: list[Row], summary: Summary) -> Iterator[list[str]]:
    rates = {row: row.samples_per_s for row in sound if row.samples_per_s}
    epochs = {row: row.epoch_s for row in sound if row.epoch_s and not row.samples_per_s}
    if rates:
        best = max(rates, key=lambda row: rates[row].value)
        contest = _Contest("best throughput", " samples/s", throughput, rates)
        yield [*_rank_in_words(best, contest, summary), _gain(best, summary)]
    if epochs:
        best = min(epochs, key=lambda row: epochs[row].value)
        contest = _Contest("shortest epoch", " s", epoch_rate, epochs, "takes", _TIMED)
        among = "This compares only the histories that have no step times." if rates else ""
        yield [*_rank_in_words(best, contest, summary), _gain(best, summary), among]
    if not rates and not epochs:
        yield ["No setting has a timing to compare."]
    if any(row.reached for row in sound):
        yield _to_target(sound, summary)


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
    contest = _Contest(title, " s", target_rate, reliable or times, entrant=_TIMED)
    best = min(contest.values, key=lambda row: times[row].value)
    said = _rank_in_words(best, contest, summary, f"; {best.reached_target} runs reached it")
    return said if reliable else [*said, "No setting reached the target in all of its runs."]


def _rank_in_words(best: Row, contest: _Contest, summary: Summary, aside: str = "") -> list[str]:
    """The first sentence stands alone, so it names a winner only if the runs show one."""
    others = (row for row in contest.values if row is not best)
    found = {row: summary.verdicts.lead(best.of, row.of, contest.rate) for row in others}
    leads = {row: lead for row, lead in found.items() if lead}
    ranked = sorted(leads, key=lambda row: leads[row].ratio.value)
    value, name = with_interval(contest.values[best], contest.unit), _name(best, summary)
    claim = f"{contest.title} {contest.verb} {value}, with {name}{aside}"
    if not leads:
        return [f"The {claim}."]
    if near := {row: leads[row] for row in ranked if leads[row].verdict != "faster"}:
        if any(lead.ratio.low is not None for lead in leads.values()):
            return _no_winner(best, near, contest, summary, slower=len(leads) - len(near))
        runs = "one run" if all(lead.ratio.n == 1 for lead in leads.values()) else "so few runs"
        opening = f"With {runs} a setting, the {claim}, but no other is shown to be slower."
    else:
        opening = f"The {claim}."
    second = leads[ranked[0]]
    return [
        opening,
        f"It is {ratio_in_words(second.ratio, _TIMES)} as fast as the next, "
        f"{_name(ranked[0], summary)}{_in_brackets(list(second.notes))}.",
        "" if near else f"Every other {contest.entrant} is clearly slower.",
    ]


def _no_winner(
    best: Row, near: dict[Row, Speedup], contest: _Contest, summary: Summary, slower: int
) -> list[str]:
    """Only what is shown to be within the resolution of the best ties with it."""
    rows = [best, *near]
    names = [_name(row, summary) for row in rows]
    few = some_of(names, _FEW_NAMED, "; ")
    same = [_name(row, summary) for row, lead in near.items() if lead.verdict == "same"]
    within = f"within {100 * summary.verdicts.resolution:g}%"
    if is_tie := len(same) == len(near):
        opening = f"{len(rows)} settings tie for the {contest.title}, {within}: {few}."
    else:
        opening = (
            f"The runs cannot tell which of {len(rows)} settings has the {contest.title}: {few}."
        )
    last = max(rows, key=lambda row: abs(contest.values[row].value - contest.values[best].value))
    ends = [with_interval(contest.values[row], contest.unit) for row in (best, last)]
    return [
        opening,
        f"The rest of them are {_listed(names[_FEW_NAMED:])}." * (len(names) > _FEW_NAMED + 1),
        f"They measure from {ends[0]} to {ends[1]}.",
        f"The first ties with {_listed(same)}, {within}." if same and not is_tie else "",
        f"Every other {contest.entrant} is clearly slower than {names[0]}." * bool(slower),
    ]


def _gain(best: Row, summary: Summary) -> str:
    """A ratio that may as well be 1 is left to the table."""
    if best.speedup is None or best.verdict not in ("faster", "slower", "no interval"):
        return ""
    other = best.speedup.over
    over = summary.labels.phrase(other, summary.labels.axes[1:])
    if other.cell.network != best.of.cell.network:
        over = summary.labels.phrase(other, summary.labels.varying)
    return (
        f"With {_name(best, summary)}, training has {ratio_in_words(best.speedup.ratio, _TIMES)} "
        f"the speed of its baseline, {over}{_in_brackets(best.speedup_notes)}."
    )


def _name(row: Row, summary: Summary) -> str:
    return summary.labels.phrase(row.of, summary.labels.axes[1:])


def _listed(names: list[str]) -> str:
    return some_of(names, _MOST_NAMED, "; ")


def _in_brackets(remarks: list[str]) -> str:
    return f" ({'; '.join(remarks)})" if remarks else ""
