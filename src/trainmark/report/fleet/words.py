"""The sentences that the terminal and the page share."""

from trainmark.analysis.comparison import PASS, REGRESSION
from trainmark.analysis.findings import some_of
from trainmark.analysis.fleet.check import Checked
from trainmark.analysis.fleet.measured import natural
from trainmark.analysis.grouping import grouped
from trainmark.spec.errors import counted
from trainmark.stats.rounding import rounded

KIND_WORDS = {"gpu": "GPU", "node": "node", "link": "link"}


def conclusion(checked: Checked) -> str:
    unclear = len(checked.having("unclear"))
    if checked.exit_status == REGRESSION:
        named = [*checked.slow_nodes, *checked.slow_units]
        kinds = grouped((KIND_WORDS[each.part.kind], each) for each in named)
        found = ", ".join(counted(len(same), kind) for kind, same in kinds.items())
        said = f"Slow: {found}."
        said += f" Too noisy to tell: {counted(unclear, 'more unit')}." if unclear else ""
    elif checked.exit_status == PASS:
        said = f"None of the {len(checked.having('ok')):,} units that were compared is slow."
    elif checked.has_two_speeds:
        said = "Cannot tell: there are two speeds. Add --model COL or --same-model."
    elif unclear:
        said = (
            f"Too noisy to tell for {unclear} of {len(checked.worst)} units. Measure them again, "
            "or raise --threshold."
        )
    elif checked.judgements:
        said = "Too little data to tell: most units were not measured."
    else:
        said = "Too little data to tell: no two measured units are of one model."
    for standing in ("not measured", "not compared"):
        if rows := checked.having(standing):
            said += f" {standing.capitalize()}: {counted(len(rows), 'unit')}."
    return said


def left_out(checked: Checked) -> dict[str, list[str]]:
    """The names of the units that have no verdict, under the reason."""
    rows = [*checked.having("not measured"), *checked.having("not compared")]
    rows.sort(key=lambda row: natural(row.part.name))
    return grouped((f"{row.standing.capitalize()}: {row.reason}", row.part.name) for row in rows)


def spared(checked: Checked) -> list[str]:
    hosts = grouped((checked.spared[host], host) for host in sorted(checked.spared, key=natural))
    return [f"Not excluded: {some_of(names, 8)}. {reason}" for reason, names in hosts.items()]


def group_lines(checked: Checked) -> list[str]:
    lines = []
    fleet = checked.fleet
    for group in fleet.groups:
        if (judgement := checked.judgements.get(group.name)) is None:
            continue
        centre = "the faster one's" if len(judgement.units) == 2 else "the median"
        line = (
            f"In {group.name}, {len(judgement.units):,} units were compared, and {centre} "
            f"{fleet.measure} is {rounded(fleet.as_given(judgement.centre))}."
        )
        if speeds := sorted(filter(None, (unit.bus_gb_per_s for unit in group.units))):
            line += f" That is a bus bandwidth of {rounded(speeds[len(speeds) // 2])} GB/s."
        if reach := judgement.named_from:
            line += f" A unit with steady runs stands out from {rounded(reach)} times that time."
        else:
            line += " So few runs give no interval."
        lines.append(line)
    return lines
