"""The answer as a page, with a stacked bar of the step and a plot of the fixes."""

from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from trainmark.analysis.cause import shares_of
from trainmark.report.figures import canvas
from trainmark.report.page import Picture, page_template
from trainmark.spec.home import each_text
from trainmark.spec.secrets import known_secrets
from trainmark.stats.rounding import ratio_in_words
from trainmark.tools.conventions import write_folder
from trainmark.tools.why import view
from trainmark.tools.why.inquiry import Answer
from trainmark.tools.why.trials import Trial
from trainmark.watcher.phases import PHASES

_PITCH_IN = 0.24
_MOST_RANKS, _MOST_LINES = 16, 8
_LEAST_LABELLED = 0.05
_LOOKS = dict(zip(PHASES, [*canvas.LOOKS[:5], canvas.LOOKS[-1]], strict=True))
_KINDS = {
    "recommended": canvas.LOOKS[2],
    "rejected": canvas.LOOKS[-1],
    "the most to gain": canvas.LOOKS[1],
    "timed afresh": canvas.LOOKS[0],
}


def write_page(answer: Answer, folder: Path) -> None:
    with canvas.paper_style():
        pictures = [
            Picture(
                name, caption, canvas.PAGE_IN, {s: canvas.encode(figure, s) for s in ("png", "pdf")}
            )
            for name, caption, figure in _drawings(answer)
        ]
    said = {
        "name": answer.name,
        "verdict": list(view.verdict(answer)),
        "findings": list(view.findings(answer))[len(list(view.verdict(answer))) :],
        "conclusion": view.conclusion(answer),
        "remarks": [*view.remarks(answer), *view.settling(answer, (), None)],
        "fixes": [[field.text for field in line] for line in view.table_of(answer).lines],
        "lines": _heaviest_lines(answer),
    }
    stages = [
        "cause",
        *["fixes"] * bool(answer.trials or answer.ceilings),
        *["together"] * bool(answer.together),
    ]
    page = page_template("why.html", __package__).render(
        **each_text(said, known_secrets().filtered), pictures=pictures, stages=stages
    )
    files = {
        f"figures/{p.name}.{suffix}": data for p in pictures for suffix, data in p.files.items()
    }
    write_folder(folder, "why", {"report.html": page.encode(), **files})


def _heaviest_lines(answer: Answer) -> list[list[str]]:
    found = [
        (line.seconds / sum(map(sum, rank.seconds.values())), rank.rank, line)
        for rank in answer.split.ranks
        for line in rank.lines
    ]
    heaviest = sorted(found, key=lambda each: -each[0])[:_MOST_LINES]
    return [
        [f"{share:.0%}", str(rank), line.phase, str(line.place)]
        for share, rank, line in heaviest
        if share >= 0.01
    ]


def _drawings(answer: Answer) -> Iterator[tuple[str, str, Figure]]:
    yield "split", "Where the time of a step goes, in a pass after the timed one.", _split(answer)
    kinds = answer.fixes, answer.rejected, answer.ceilings, filter(None, [answer.together])
    if trials := [(kind, each) for kind, own in zip(_KINDS, kinds, strict=True) for each in own]:
        yield "fixes", "Each fix against the script as it is, with its interval.", _fixes(trials)


def _split(answer: Answer) -> Figure:
    by_wait = sorted(answer.split.ranks, key=lambda rank: sum(rank.seconds["communication"]))
    ranks = sorted(by_wait[:_MOST_RANKS], key=lambda rank: rank.rank)
    figure = canvas.new_figure(canvas.PAGE_IN, len(ranks) * _PITCH_IN + 0.55)
    ax = figure.add_subplot()
    for y, rank in enumerate(ranks):
        left = 0.0
        for phase, share in shares_of([rank]).items():
            ax.barh(
                y, share, left=left, color=_LOOKS[phase].colour, edgecolor="white", linewidth=0.5
            )
            if share >= _LEAST_LABELLED:
                colour = "black" if phase != "input" else "white"
                ax.text(left + share / 2, y, f"{share:.0%}", ha="center", va="center", color=colour)
            left += share
    ax.set(xlim=(0, 1), ylim=(len(ranks) - 0.5, -0.5), xlabel="Share of a step")
    ax.set_yticks(range(len(ranks)), [f"Rank {rank.rank}" for rank in ranks])
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    keys = [canvas.key(phase, look._replace(marker="s")) for phase, look in _LOOKS.items()]
    is_cut = len(by_wait) > len(ranks)
    return canvas.finish(figure, keys, [f"These are the {_MOST_RANKS} slowest ranks."] * is_cut)


def _fixes(trials: list[tuple[str, Trial]]) -> Figure:
    figure = canvas.new_figure(canvas.PAGE_IN, len(trials) * _PITCH_IN + 0.55)
    ax = figure.add_subplot()
    ratios = [trial.speedup for _, trial in trials if trial.speedup]
    # An interval from three rounds can be so wide that it would flatten the others.
    most = max([1.0, *(min(each.high or each.value, 2 * each.value) for each in ratios)])
    for y, (kind, trial) in enumerate(trials):
        if ratio := trial.speedup:
            ends = ratio.low or ratio.value, ratio.high or ratio.value
            ax.plot(ends, (y, y), color=_KINDS[kind].colour)
            ax.plot(ratio.value, y, **canvas.marker_style(_KINDS[kind]))
    ax.axvline(1, color=canvas.GREY, linewidth=0.6, linestyle="--")
    ax.set(xlim=(0, 1.08 * most), ylim=(len(trials) - 0.5, -0.5), xlabel="Speed-up")
    ax.set_yticks(range(len(trials)), [canvas.wrapped(trial.name, 32, 2) for _, trial in trials])
    figures = [ratio_in_words(t.speedup) if t.speedup else "not timed" for _, t in trials]
    ax.secondary_yaxis("right").set_ticks(range(len(trials)), figures)
    ax.grid(axis="x")
    kinds = dict.fromkeys(kind for kind, _ in trials)
    return canvas.finish(figure, [canvas.key(kind, _KINDS[kind]) for kind in kinds], [])
