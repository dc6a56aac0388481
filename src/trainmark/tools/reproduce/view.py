"""A reproduction in a few lines for the terminal, and whole as a page."""

from collections import Counter

from trainmark.analysis.findings import some_of
from trainmark.analysis.labels import one_line
from trainmark.report.page import page_template
from trainmark.report.tables.display import REHEARSAL
from trainmark.spec.errors import counted
from trainmark.stats.intervals import Estimate
from trainmark.stats.rounding import with_interval
from trainmark.tools.reproduce.results import NOTHING
from trainmark.tools.reproduce.verdict import DIFFERS, HOLDS, UNDECIDED, Claim, Reproduction

_TIMES = "\N{MULTIPLICATION SIGN}"
_MOST_LINES = 10
_OPENINGS = {
    HOLDS: "The study reproduces.",
    DIFFERS: "The study does not reproduce.",
    UNDECIDED: "Nothing contradicts the study, but not all of it could be confirmed.",
}


def conclusion(found: Reproduction) -> list[str]:
    cells = Counter(cell.agreement.verdict for cell in found.cells)
    agreeing, total = cells["agrees"], counted(len(found.cells), "cell")
    results = f"The results agree in {agreeing} of {total}."
    if cells[NOTHING] == len(found.cells):
        results = "The original has no losses, so there was nothing to compare in its results."
    elif not agreeing:
        results = "No cell's results were confirmed."
    elif found.run_failed:
        results = f"Of what is stored here, {agreeing} of {total} had the original's results."
    verdicts = Counter(claim.verdict for claim in found.claims)
    tally = ", ".join(f"{verdict}: {count}" for verdict, count in verdicts.items())
    speed = f"The original shows {counted(len(found.claims), 'clear lead')} in speed ({tally})."
    no_claim = "The original shows no setting to be clearly faster than another."
    opening = _OPENINGS[found.exit_status]
    if found.exit_status == UNDECIDED and found.run_failed:
        opening = "The run here failed, so the study is not confirmed."
    elif found.exit_status == UNDECIDED and not (agreeing or verdicts["holds"]):
        opening = "Nothing of the study could be confirmed."
    elif found.exit_status == HOLDS and not agreeing:
        opening = "The study's leads in speed hold."
    return [opening, results, speed if found.claims else no_claim]


def objections(found: Reproduction) -> list[str]:
    """Each cell and claim that was not confirmed, the contradicted ones first."""
    said = [
        (verdict != "differs", f"{cell.theirs.of.name}: {verdict}. {cell.agreement.detail}")
        for cell in found.cells
        if (verdict := cell.agreement.verdict) != "agrees"
        and (verdict != NOTHING or found.exit_status != HOLDS)
    ]
    said += [
        (claim.verdict not in ("reversed", "weaker"), _claim_in_words(claim))
        for claim in found.claims
        if claim.verdict != "holds"
    ]
    return [one_line(text) for _, text in sorted(said, key=lambda pair: pair[0])]


def _claim_in_words(claim: Claim) -> str:
    here = f", and is {_ratio(claim.ours)} here" if claim.ours else ""
    return (
        f"{claim.faster.name} over {claim.slower.name}: {claim.verdict}. "
        f"It was {_ratio(claim.theirs)} as fast{here}."
    )


def _ratio(estimate: Estimate | None) -> str:
    return with_interval(estimate, _TIMES) if estimate else ""


def _differences(found: Reproduction) -> list[str]:
    return [
        one_line(text if len(cells) == len(found.cells) else f"{text} ({some_of(cells)})")
        for text, cells in found.differences.items()
    ]


def terminal_lines(found: Reproduction) -> list[str]:
    lines = objections(found)
    if (rest := len(lines) - _MOST_LINES) > 0:
        lines = [*lines[:_MOST_LINES], f"The page has {rest} more."]
    differed = some_of(_differences(found), joint="; ") or "nothing that the records hold"
    return [" ".join(conclusion(found)), *lines, f"What differed: {differed}."]


def page_html(found: Reproduction, report: str) -> str:
    return page_template("reproduction.html", "trainmark.tools.reproduce").render(
        found=found,
        rehearsal=REHEARSAL if found.rehearsal else None,
        conclusion=conclusion(found),
        objections=objections(found),
        differences=_differences(found),
        report=report,
        ratio=_ratio,
        interval=lambda estimate: with_interval(estimate) if estimate else "",
        number=lambda estimate: f"{estimate.value:.4g}" if estimate else "",
    )
