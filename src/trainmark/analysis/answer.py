"""The study's answer in sentences: what trains each network fastest, and how sure that is."""

from collections.abc import Iterator
from dataclasses import dataclass

from trainmark.analysis.findings import some_of
from trainmark.analysis.grouping import grouped
from trainmark.analysis.run import Run
from trainmark.analysis.speedup import Rate, epoch_rate, speedup, throughput
from trainmark.analysis.summary import Row, Summary
from trainmark.stats.intervals import Estimate
from trainmark.stats.rounding import with_interval

_TIMES = "\N{MULTIPLICATION SIGN}"
_MOST_NAMED = 20


@dataclass(frozen=True)
class Answer:
    network: str
    paragraphs: list[str]


def answers(summary: Summary) -> list[Answer]:
    by_network = grouped((row.of.cell.network, row) for row in summary.rows)
    return [
        Answer(summary.labels.value(rows[0].of, "network"), list(_paragraphs(rows, summary)))
        for rows in by_network.values()
    ]


def left_out(summary: Summary) -> list[str]:
    """What the timings do not cover."""
    sentences = []
    if any(of.runs and not of.imported for of in summary.results.cells):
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


def _paragraphs(rows: list[Row], summary: Summary) -> Iterator[str]:
    measured = [row for row in rows if row.of.status == "ok"]
    # A cell that computes something else is no answer, however fast.
    sound = [row for row in measured if row.audit.verdict != "disagrees"]
    rates = {row: row.samples_per_s for row in sound if row.samples_per_s}
    epochs = {row: row.epoch_s for row in sound if row.epoch_s and not row.samples_per_s}
    if rates:
        best = max(rates, key=lambda row: rates[row].value)
        yield (
            f"The best throughput is {with_interval(rates[best], ' samples/s')}, with "
            f"{_name(best, summary)}.{_gain(best, summary)}"
            f"{_rivals(best, list(rates), throughput, summary)}"
        )
    if epochs:
        best = min(epochs, key=lambda row: epochs[row].value)
        yield (
            f"Among histories without step times, the shortest epoch takes "
            f"{with_interval(epochs[best], ' s')}, with {_name(best, summary)}."
            f"{_gain(best, summary)}{_rivals(best, list(epochs), epoch_rate, summary)}"
        )
    if not rates and not epochs:
        yield "No setting has a timing to compare."
    if any(row.reached for row in sound):
        yield _to_target(sound, summary)
    if unsound := [_name(row, summary) for row in measured if row.audit.verdict == "disagrees"]:
        yield f"Left out, as they disagree in the equivalence audit: {_listed(unsound)}."


def _to_target(rows: list[Row], summary: Summary) -> str:
    assert summary.manifest.goal
    target = f"{summary.manifest.goal.metric:g} test {summary.metric_words}"
    times: dict[Row, Estimate] = {row: row.time_to_target_s for row in rows if row.time_to_target_s}
    if not any(row.reached and row.reached[0] for row in rows):
        return f"The target of {target} was not reached."
    if not times:
        return f"The target of {target} was reached, but the histories hold no times."
    # The time of the few runs that got there would flatter a setting that often fails to.
    reliable = [row for row in times if row.reached and row.reached[0] == row.reached[1]]
    best = min(reliable or times, key=lambda row: times[row].value)
    among = " among settings that always reached it" if 0 < len(reliable) < len(times) else ""
    return (
        f"The best time to {target}{among} is {with_interval(times[best], ' s')}, with "
        f"{_name(best, summary)}; {best.reached_target} runs reached it."
        f"{_rivals(best, list(times), _target_rate, summary)}"
    )


def _target_rate(run: Run) -> float | None:
    return run.time_to_target_s and 1 / run.time_to_target_s


def _gain(best: Row, summary: Summary) -> str:
    if best.speedup is None:
        return ""
    if best.verdict == "baseline":
        return " That is a baseline setting."
    over = summary.labels.phrase(best.speedup.over, summary.labels.axes[1:])
    remarks = ["no clear difference"] * (best.verdict == "no clear difference") + best.speedup_notes
    return (
        f" That is {with_interval(best.speedup.ratio, _TIMES)} the speed of its baseline, {over}"
        f"{_in_brackets(remarks)}."
    )


def _rivals(best: Row, rows: list[Row], rate: Rate, summary: Summary) -> str:
    leads = {
        row: lead for row in rows if row is not best and (lead := speedup(best.of, row.of, rate))
    }
    if not leads:
        return ""
    ranked = sorted(leads, key=lambda row: leads[row].ratio.value)
    second = leads[ranked[0]]
    text = (
        f" It is {with_interval(second.ratio, _TIMES)} as fast as the next, "
        f"{_name(ranked[0], summary)}{_in_brackets(list(second.notes))}."
    )
    close = [row for row in ranked if (leads[row].ratio.low or 0) <= 1]
    if all(lead.ratio.low is None for lead in leads.values()):
        return f"{text} One run a setting gives no interval, so no other is shown to be slower."
    if not close:
        return f"{text} Every other setting with such a time is clearly slower."
    return f"{text} Not clearly slower: {_listed([_name(row, summary) for row in close])}."


def _name(row: Row, summary: Summary) -> str:
    return summary.labels.phrase(row.of, summary.labels.axes[1:])


def _listed(names: list[str]) -> str:
    return some_of(names, _MOST_NAMED, "; ")


def _in_brackets(remarks: list[str]) -> str:
    return f" ({'; '.join(remarks)})" if remarks else ""
