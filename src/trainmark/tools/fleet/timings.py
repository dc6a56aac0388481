"""A fleet's timings, whether they come from a study folder or from a site's own table."""

import re
from dataclasses import dataclass, field, replace
from typing import Literal

from trainmark.analysis.findings import some_of
from trainmark.parsing.hosts import host_names
from trainmark.spec.errors import UserError

Kind = Literal["gpu", "node", "link"]
SENSORS = ("gpu_clock_mhz", "gpu_power_limit_w", "gpu_temperature_c", "gpu_link_width")


@dataclass(frozen=True)
class Part:
    """What is timed on its own: a GPU, a whole node, or the link between two nodes."""

    name: str
    kind: Kind
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Measured:
    part: Part
    times: list[float]  # one for each run
    sensors: dict[str, float] = field(default_factory=dict)  # the median of each of SENSORS
    throttling: tuple[str, ...] = ()
    driver: str | None = None
    uuid: str | None = None
    bus_gb_per_s: float | None = None


@dataclass(frozen=True)
class Group:
    """Units of one model that did the same work, so that they should be equally fast."""

    name: str
    units: list[Measured]
    may_be_mixed: bool = False  # nothing says that all its cards are of one model


@dataclass(frozen=True)
class Missing:
    part: Part
    reason: str
    work: str = ""


@dataclass(frozen=True)
class Fleet:
    name: str
    groups: list[Group]
    measure: str  # what the numbers are, such as "step_ms"
    is_rate: bool = False  # `times` holds the inverses of the numbers
    least_runs: int = 1  # before a unit may be named
    missing: list[Missing] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def as_given(self, time: float) -> float:
        return 1 / time if self.is_rate else time

    def on_nodes(self, host_list: str) -> "Fleet":
        """The units of these nodes, and the links between them."""
        try:
            wanted = host_names(host_list)
        except ValueError as error:
            raise UserError(f"--only-nodes: {error}") from error
        parts = [each.part for group in self.groups for each in group.units]
        known = {node for part in [*parts, *(m.part for m in self.missing)] for node in part.nodes}
        if unknown := [name for name in wanted if name not in known]:
            raise UserError(
                f"--only-nodes: there is no timing of {some_of(unknown)}. "
                f"It has {some_of(sorted(known, key=natural))}."
            )
        holds = set(wanted).issuperset
        groups = [
            replace(g, units=[u for u in g.units if holds(u.part.nodes)]) for g in self.groups
        ]
        return replace(
            self,
            groups=[group for group in groups if group.units],
            missing=[each for each in self.missing if holds(each.part.nodes)],
            notes=[*self.notes, f"Only {len(wanted):,} of {len(known):,} nodes are compared."],
        )


def natural(name: str) -> list[tuple[str, int, str]]:
    """A sort key that puts node2 before node10."""
    pieces = re.findall(r"([^0-9]*)0*([0-9]*)", name)
    return [(text, len(digits), digits) for text, digits in pieces]
