"""An original study beside its reproduction: results, claims of speed, and what differed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from trainmark.analysis.compare_changes import changes
from trainmark.analysis.grouping import grouped
from trainmark.analysis.load import CellRuns
from trainmark.analysis.summary import Row, Summary
from trainmark.reproduce.claims import Claim, claims
from trainmark.reproduce.results import NOTHING, Agreement, agreement
from trainmark.spec.cell import always_compiles
from trainmark.stats.intervals import ERROR

HOLDS, DIFFERS, UNDECIDED = 0, 1, 3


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
