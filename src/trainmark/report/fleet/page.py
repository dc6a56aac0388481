"""fleet.html: the verdict, and a map of all nodes and GPUs, in one file that needs no network."""

from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from trainmark.analysis.findings import some_of
from trainmark.analysis.fleet.check import Checked
from trainmark.analysis.fleet.measured import natural
from trainmark.analysis.fleet.rows import Row
from trainmark.analysis.grouping import grouped
from trainmark.report.fleet.files import all_notes, hosts
from trainmark.report.fleet.words import KIND_WORDS, conclusion, group_lines, left_out, spared
from trainmark.stats.rounding import with_interval


@dataclass(frozen=True)
class Square:
    look: str  # a CSS class
    text: str
    title: str


def fleet_html(checked: Checked) -> str:
    pages = Environment(
        loader=PackageLoader("trainmark.report"), autoescape=True, undefined=StrictUndefined
    )
    pages.trim_blocks = pages.lstrip_blocks = True
    pages.filters |= {"with_interval": with_interval, "some_of": some_of}
    return pages.get_template("fleet.html").render(
        checked=checked,
        conclusion=conclusion(checked),
        kinds=KIND_WORDS,
        hosts=hosts(checked),
        left_out=left_out(checked),
        spared=spared(checked),
        nodes=_map(checked),
        slow_nodes={node.part.name for node in checked.slow_nodes},
        notes=[*group_lines(checked), *all_notes(checked)],
    )


def _map(checked: Checked) -> dict[str, dict[str, list[Square]]]:
    """Each node's squares, by the kind of unit. A link shows at both of its ends."""
    kinds = list(KIND_WORDS)
    rows = sorted(checked.worst, key=lambda r: (kinds.index(r.part.kind), natural(r.part.name)))
    by_node = grouped((node, row) for row in rows for node in row.part.nodes)
    return {
        node: grouped((row.part.kind, _square(row, checked)) for row in by_node[node])
        for node in sorted(by_node, key=natural)
    }


def _square(row: Row, checked: Checked) -> Square:
    title = f"{row.part.name}: {row.standing}"
    if row.ratio is None or row.standing == "not compared":
        return Square("absent", "\N{EN DASH}", f"{title}. {row.reason}")
    percent = round(100 * (row.ratio.value - 1))
    text = f"{percent:+d}" if percent else "0"
    if percent >= 100:
        text = f"{row.ratio.value:.2g}\N{MULTIPLICATION SIGN}" if percent < 9000 else "99+"
    look: str = row.standing
    if look == "ok" and percent > checked.threshold_percent / 2:
        look = "ok behind"
    return Square(look, text, f"{title}, {with_interval(row.ratio)} in {row.group}")
