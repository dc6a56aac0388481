"""What the original shows of speed, and whether each of those claims holds here."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from trainmark.analysis.grouping import grouped
from trainmark.analysis.load import CellRuns
from trainmark.analysis.speedup import speedup
from trainmark.analysis.summary import Summary
from trainmark.stats.intervals import Estimate

# No interval covers a machine's drift between invocations, so a lead may shrink by this factor.
DRIFT = 1.1

Kind = Literal["speed-up", "ranking"]
Verdict = Literal["holds", "consistent", "reversed", "weaker", "too noisy", "not checked"]


@dataclass(frozen=True)
class Claim:
    """That one cell is clearly faster than another."""

    kind: Kind
    faster: CellRuns
    slower: CellRuns
    theirs: Estimate
    ours: Estimate | None
    verdict: Verdict


def claims(original: Summary, here: Mapping[CellRuns, CellRuns | None]) -> list[Claim]:
    """`here` has the cells that can be reproduced, each with its counterpart."""
    found: dict[tuple[CellRuns, CellRuns], Claim] = {}
    for kind, faster, slower in _pairs(original):
        lead = _clear_lead(faster, slower)
        if lead and {faster, slower} <= here.keys() and (faster, slower) not in found:
            ours, verdict = _checked(lead, (faster, slower), here[faster], here[slower])
            found[faster, slower] = Claim(kind, faster, slower, lead, ours, verdict)
    return list(found.values())


def _pairs(original: Summary) -> Iterator[tuple[Kind, CellRuns, CellRuns]]:
    """Each cell with its baseline, and with the next in the ranking that it clearly beats."""
    for row in original.rows:
        if row.speedup and row.verdict == "faster":
            yield "speed-up", row.of, row.speedup.over
        elif row.speedup and row.verdict == "slower":
            yield "speed-up", row.speedup.over, row.of
    rates = {r.of: r.samples_per_s.value for r in original.rows if r.samples_per_s}
    ranked = sorted((of for of in rates if not of.imported), key=lambda of: -rates[of])
    for cells in grouped((of.cell.network, of) for of in ranked).values():
        for place, faster in enumerate(cells, start=1):
            if slower := next((of for of in cells[place:] if _clear_lead(faster, of)), None):
                yield "ranking", faster, slower


def _clear_lead(faster: CellRuns, slower: CellRuns) -> Estimate | None:
    lead = speedup(faster, slower)
    return lead.ratio if lead and (lead.ratio.low or 0) > 1 else None


def _checked(
    theirs: Estimate,
    cells: tuple[CellRuns, CellRuns],
    faster: CellRuns | None,
    slower: CellRuns | None,
) -> tuple[Estimate | None, Verdict]:
    if not (faster and slower and (lead := speedup(faster, slower))):
        return None, "not checked"
    # One kind of hardware cannot show that one kind beats another.
    if cells[0].hardware != cells[1].hardware and faster.hardware == slower.hardware:
        return None, "not checked"
    same_hardware = [of.hardware for of in cells] == [faster.hardware, slower.hardware]
    return lead.ratio, judged(theirs, lead.ratio, same_hardware)


def judged(theirs: Estimate, ours: Estimate, same_hardware: bool) -> Verdict:
    """Other hardware may change the size of a lead, but should keep its direction."""
    if ours.low is None or ours.high is None or theirs.low is None:
        return "too noisy"
    if ours.high < 1:
        return "reversed"
    if ours.high * DRIFT < theirs.low and (same_hardware or ours.low <= 1):
        return "weaker"
    if ours.low > 1:
        return "holds"
    return "consistent" if ours.value > 1 else "too noisy"
