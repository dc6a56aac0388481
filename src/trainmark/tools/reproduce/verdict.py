"""An original study beside its reproduction: results, claims of speed, and what differs."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from trainmark.analysis.grouping import grouped
from trainmark.analysis.load import CellRuns
from trainmark.analysis.speedup import Speedup, throughput
from trainmark.analysis.summary import Row, Summary
from trainmark.spec.cell import always_compiles
from trainmark.stats import sequential
from trainmark.stats.intervals import ERROR, Estimate
from trainmark.tools.compare.comparison import changes
from trainmark.tools.reproduce.results import NOTHING, Agreement, agreement

# No interval covers a machine's drift between invocations, so a lead may shrink by this factor.
DRIFT = 1.1

Kind = Literal["speed-up", "ranking"]
Verdict = Literal["holds", "consistent", "reversed", "weaker", "too noisy", "not checked"]
HOLDS, DIFFERS, UNDECIDED = 0, 1, 3


@dataclass(frozen=True)
class Claim:
    """That one cell is clearly faster than another."""

    kind: Kind
    faster: CellRuns
    slower: CellRuns
    theirs: Estimate
    ours: Estimate | None
    verdict: Verdict


def claims(
    original: Summary, here: Summary, counterparts: Mapping[CellRuns, CellRuns | None]
) -> list[Claim]:
    """`counterparts` has the cells that can be reproduced. The error rate is of all claims."""
    leads: dict[tuple[CellRuns, CellRuns], tuple[Kind, Estimate]] = {}
    for kind, faster, slower, lead in _clear_leads(original):
        if {faster, slower} <= counterparts.keys():
            leads.setdefault((faster, slower), (kind, lead))
    gains = {cells: _lead_here(here, cells, *map(counterparts.get, cells)) for cells in leads}

    def at(error: float) -> list[Claim]:
        found = []
        for cells, (kind, theirs) in leads.items():
            ours: Estimate | None = None
            verdict: Verdict = "not checked"
            if gain := gains[cells]:
                ours = _interval(gain, error)
                same_hardware = all(of.hardware == _hardware(counterparts[of]) for of in cells)
                verdict = judged(theirs, ours, same_hardware)
            found.append(Claim(kind, *cells, theirs, ours, verdict))
        return found

    # If each holds by itself, one false lead among them would have had to pass its own test.
    plain = at(ERROR)
    if all(claim.verdict == "holds" for claim in plain):
        return plain
    return at(ERROR / max(sum(map(bool, gains.values())), 1))


def _clear_leads(original: Summary) -> Iterator[tuple[Kind, CellRuns, CellRuns, Estimate]]:
    """Each cell with its baseline, and with the next in the ranking that it clearly beats."""
    for row in original.rows:
        if row.speedup and row.verdict == "faster":
            yield "speed-up", row.of, row.speedup.over, row.speedup.ratio
        elif row.speedup and row.verdict == "slower":
            yield "speed-up", row.speedup.over, row.of, _inverse(row.speedup.ratio)
    rates = {r.of: r.samples_per_s.value for r in original.rows if r.samples_per_s}
    ranked = sorted((of for of in rates if not of.imported), key=lambda of: -rates[of])
    for cells in grouped((of.cell.network, of) for of in ranked).values():
        for place, faster in enumerate(cells, start=1):
            for slower in cells[place:]:
                if lead := _clear_lead(original, faster, slower, math.comb(len(ranked), 2)):
                    yield "ranking", faster, slower, lead
                    break


def _clear_lead(
    original: Summary, faster: CellRuns, slower: CellRuns, pairs: int
) -> Estimate | None:
    gain = original.verdicts.lead(faster, slower, throughput)
    if gain and original.manifest.search:  # whose report judges no such pair
        ratio = _interval(gain, ERROR / pairs)
        return ratio if (ratio.low or 0) > 1 else None
    return gain.ratio if gain and gain.verdict == "faster" else None


def _inverse(ratio: Estimate) -> Estimate:
    low, high = (bound and 1 / bound for bound in (ratio.high, ratio.low))
    return Estimate(1 / ratio.value, low, high, ratio.n)


def _lead_here(
    here: Summary, cells: tuple[CellRuns, CellRuns], *ours: CellRuns | None
) -> Speedup | None:
    faster, slower = ours
    if not (faster and slower):
        return None
    # One kind of hardware cannot show that one kind beats another.
    if cells[0].hardware != cells[1].hardware and faster.hardware == slower.hardware:
        return None
    return here.verdicts.lead(faster, slower, throughput)


def _hardware(of: CellRuns | None) -> str | None:
    return of.hardware if of else None


def _interval(gain: Speedup, error: float) -> Estimate:
    return (
        sequential.interval(gain.logs, error) if gain.is_sequential else gain.logs.interval(error)
    )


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


@dataclass(frozen=True)
class CellCheck:
    theirs: Row
    ours: Row | None
    agreement: Agreement


@dataclass(frozen=True)
class Reproduction:
    name: str
    rehearsal: bool
    cells: list[CellCheck]
    claims: list[Claim]
    differences: dict[str, list[str]]  # such as "software, keras: 3.15 -> 3.16", with its cells
    notes: list[str]
    run_failed: bool = False

    @property
    def exit_status(self) -> int:
        verdicts: set[str] = {cell.agreement.verdict for cell in self.cells}
        verdicts |= {claim.verdict for claim in self.claims}
        if verdicts & {"differs", "reversed", "weaker"}:
            return DIFFERS
        # A cell with no losses, such as a command's, is confirmed only through its leads.
        in_a_lead = {of for claim in self.claims for of in (claim.faster, claim.slower)}
        is_compared = all(
            cell.agreement.verdict != NOTHING or cell.theirs.of in in_a_lead for cell in self.cells
        )
        is_shown = is_compared and verdicts <= {"agrees", "holds", NOTHING}
        return HOLDS if is_shown and not self.run_failed else UNDECIDED


def reproducible(original: Summary) -> list[Row]:
    return [row for row in original.rows if row.of.status == "ok" and not row.of.imported]


def check(
    original: Summary,
    here: Summary,
    devices: Mapping[str, str],
    notes: list[str],
    run_failed: bool = False,
) -> Reproduction:
    """`devices` has the name that each of the original's profiles has here."""
    by_cell = grouped((row.of.cell, row) for row in here.rows)

    def counterpart(of: CellRuns) -> Row | None:
        cell = replace(of.cell, device=devices.get(of.cell.device, of.cell.device))
        rows = by_cell[cell]
        if not rows and always_compiles(cell.framework, of.shape.kind):
            rows = by_cell[replace(cell, jit=False)]
        return min(rows, key=lambda row: row.of.status != "ok", default=None)

    pairs = [(row, counterpart(row.of)) for row in reproducible(original)]
    ours = {theirs.of: mine.of if mine else None for theirs, mine in pairs}
    changed = (
        (change, of.name)
        for of, mine in ours.items()
        if mine and mine.status == "ok"
        for change in changes(of, mine)
    )
    notes = [*notes, *(f"In the original, {problem}" for problem in original.results.problems)]
    if imported := [row.of.name for row in original.rows if row.of.imported]:
        notes.append(f"Imported histories cannot be run again: {', '.join(imported)}.")
    # A lead can be misjudged in only one direction, which leaves half of the error for the cells.
    error = ERROR / 2 / max(len(pairs), 1)
    return Reproduction(
        original.manifest.name,
        original.manifest.rehearsal,
        [
            CellCheck(theirs, mine, agreement(theirs.of, ours[theirs.of], error))
            for theirs, mine in pairs
        ],
        claims(original, here, ours),
        dict(grouped(changed)),
        notes,
        run_failed,
    )
