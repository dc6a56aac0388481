"""Which axis of the grid goes to x, to colour and to panels. One choice serves every figure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trainmark.analysis.grouping import grouped
from trainmark.analysis.labels import Labels, level
from trainmark.analysis.summary import Row, Summary
from trainmark.records.manifest import Layout
from trainmark.report.figures.canvas import LOOKS, NEUTRAL, Look
from trainmark.spec.cell import axes_of

MOST_CATEGORIES = 8
# By kind, and whether there are several replicas, so that all of a paper's studies look alike.
_USUAL_COLOURS = {
    ("gpu", False): LOOKS[0].colour,
    ("gpu", True): LOOKS[1].colour,
    ("tpu", False): LOOKS[2].colour,
    ("tpu", True): LOOKS[2].colour,
    ("cpu", False): LOOKS[4].colour,
    ("cpu", True): LOOKS[5].colour,
}


@dataclass(frozen=True)
class Arrangement:
    labels: Labels
    x: str | None  # None: the cells are listed one under another
    colour: str | None
    others: list[str]  # all that vary but the colour's, the panels' first
    looks: dict[object, Look]

    def look(self, row: Row) -> Look:
        return self.looks[level(row.of, self.colour)] if self.colour else NEUTRAL

    def legend(self, rows: Iterable[Row]) -> dict[Look, str]:
        if self.colour is None:
            return {}
        found = {self.look(row): self.labels.phrase(row.of, [self.colour]) for row in rows}
        return {look: found[look] for look in self.looks.values() if look in found}


def arrange(summary: Summary, layout: Layout | None = None) -> Arrangement:
    rows, varying, layout = summary.rows, summary.labels.varying, layout or summary.manifest.layout
    axes = axes_of(row.of.cell for row in rows)
    x, colour, panel = (a if a in axes else None for a in (layout.x, layout.colour, layout.panel))
    if x is None and "batch" not in (colour, panel) and "batch" in varying and _sweeps_batch(rows):
        x = "batch"
    if x and x != "batch" and len(group(rows, [x])) > MOST_CATEGORIES:
        x = None
    # Networks differ too much to share a panel, so they take the colour last.
    # In a list, neighbours differ by their colour, so that goes to what the study compares.
    compared = [] if x else list(summary.manifest.baseline)
    preferred = [*compared, "device", *summary.manifest.baseline, *axes[3:], "batch"]
    free = [axis for axis in preferred if axis in varying and axis != panel]
    wishes = [colour, *sorted(free, key=lambda axis: axis == x)]
    if varying == ["network"]:
        wishes.append("network")
    colour = next(
        (axis for axis in wishes if axis and len(group(rows, [axis])) <= len(LOOKS)), None
    )
    others = sorted((axis for axis in varying if axis != colour), key=lambda axis: axis != panel)
    return Arrangement(summary.labels, x, colour, others, _looks(rows, colour) if colour else {})


def _looks(rows: list[Row], axis: str) -> dict[object, Look]:
    firsts = {level(alike[0].of, axis): alike[0].of.shape for alike in group(rows, [axis])}
    owners: dict[str, object] = {}
    for name, shape in firsts.items() if axis == "device" else ():
        owners.setdefault(_USUAL_COLOURS[shape.meant_kind, shape.total_replicas != 1], name)
    usual = {name: colour for colour, name in owners.items()}
    spare = [look.colour for look in LOOKS if look.colour not in owners]
    # A second CPU should not look like another study's GPU.
    free = iter(
        sorted(spare, key=lambda colour: bool(owners) and colour in _USUAL_COLOURS.values())
    )
    return {
        name: look._replace(colour=usual.get(name) or next(free))
        for name, look in zip(firsts, LOOKS, strict=False)
    }


def group(rows: Iterable[Row], axes: Sequence[str]) -> list[list[Row]]:
    """The rows that share their values on `axes`, nested in that order, as the grid lists them."""
    seen: dict[object, int] = {}

    def place(row: Row, axis: str) -> int:
        order = seen.setdefault((axis, level(row.of, axis)), len(seen))
        return row.of.cell.batch if axis == "batch" else order

    groups = grouped((tuple(place(row, axis) for axis in axes), row) for row in rows)
    return [groups[key] for key in sorted(groups)]


def _sweeps_batch(rows: list[Row]) -> bool:
    networks = group(rows, ["network"])
    return bool(rows) and all(len({row.of.cell.batch for row in one}) > 1 for one in networks)
