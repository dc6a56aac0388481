"""A fleet's verdict for the terminal, as a page, and as files for scripts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainmark.analysis.findings import some_of
from trainmark.analysis.grouping import grouped
from trainmark.analysis.labels import one_line
from trainmark.report.page import page_template
from trainmark.report.tables.csv_files import Value, csv_line
from trainmark.spec.errors import counted
from trainmark.stats.intervals import Estimate
from trainmark.stats.rounding import rounded, with_interval
from trainmark.tools.compare.comparison import PASS, REGRESSION, TOO_NOISY
from trainmark.tools.conventions import marked_json, ratio_fields, write_folder
from trainmark.tools.fleet.check import Checked, Named, check_fleet
from trainmark.tools.fleet.rows import Row
from trainmark.tools.fleet.timings import SENSORS, Fleet, Measured, Part, natural

KIND_WORDS = {"gpu": "GPU", "node": "node", "link": "link"}
_OUTCOMES = {PASS: "pass", REGRESSION: "slow", TOO_NOISY: "inconclusive"}
# To SLURM or to a shell, any other name would be several hosts, a range, a file or a command.
_HOST = re.compile(r"\w[\w.-]*", re.ASCII)
_MOST_LINES, _MOST_UNCLEAR = 40, 5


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
    for verdict in ("not measured", "not compared"):
        if rows := checked.having(verdict):
            said += f" {verdict.capitalize()}: {counted(len(rows), 'unit')}."
    return said


def left_out(checked: Checked) -> dict[str, list[str]]:
    """The names of the units that have no verdict, under the reason."""
    rows = [*checked.having("not measured"), *checked.having("not compared")]
    rows.sort(key=lambda row: natural(row.part.name))
    return grouped((f"{row.verdict.capitalize()}: {row.reason}", row.part.name) for row in rows)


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


def hosts(checked: Checked) -> list[str]:
    return [name for name in checked.hosts_to_exclude if _HOST.fullmatch(name)]


def all_notes(checked: Checked) -> list[str]:
    odd = (name for name in checked.hosts_to_exclude if not _HOST.fullmatch(name))
    return [
        *checked.notes,
        *(f"{name!r} is not a host name, so it is left out of exclude.txt." for name in odd),
    ]


def exclude_txt(checked: Checked) -> str:
    return ",".join(names) + "\n" if (names := hosts(checked)) else ""


def fleet_json(checked: Checked) -> str:
    content = {
        "verdict": _OUTCOMES[checked.exit_status],
        "exit_status": checked.exit_status,
        "threshold_percent": checked.threshold_percent,
        "slow_nodes": [_named(each) for each in checked.slow_nodes],
        "slow_units": [_named(each) for each in checked.slow_units],
        "unclear": [_row(row) for row in checked.having("unclear")],
        "not_measured": [_row(row) for row in checked.having("not measured")],
        "not_compared": [_row(row) for row in checked.having("not compared")],
        "ok_units": len(checked.having("ok")),
        "exclude": hosts(checked),
        "not_excluded": [
            {"name": host, "reason": checked.spared[host]}
            for host in sorted(checked.spared, key=natural)
        ],
        "groups": [
            {
                "name": name,
                "units": len(judgement.units),
                "measure": checked.fleet.measure,
                "centre": checked.fleet.as_given(judgement.centre),
                "named_from": judgement.named_from,
            }
            for name, judgement in checked.judgements.items()
        ],
        "notes": all_notes(checked),
    }
    return marked_json("fleet", content)


def _place(part: Part, group: str, ratio: Estimate | None) -> dict[str, object]:
    where = {"kind": part.kind, "nodes": part.nodes, "group": group}
    return {"name": part.name, **ratio_fields(ratio), **where}


def _named(named: Named) -> dict[str, object]:
    return _place(named.part, named.group, named.ratio) | {"causes": named.causes}


def _row(row: Row) -> dict[str, object]:
    causes = [phrase for _, phrase in row.causes]
    return _place(row.part, row.group, row.ratio) | {"causes": causes, "reason": row.reason}


def units_csv(checked: Checked) -> str:
    lines = list(_lines(checked))
    return "".join(map(csv_line, [lines[0], *(line.values() for line in lines)]))


def _lines(checked: Checked) -> Iterator[dict[str, Value]]:
    slow_nodes = {node.part.name for node in checked.slow_nodes}
    for row in sorted(checked.rows, key=lambda row: (natural(row.part.name), row.group)):
        unit = row.measured or Measured(row.part, [])
        yield {
            "name": row.part.name,
            "kind": row.part.kind,
            "node": row.part.nodes[0],
            "partner": "".join(row.part.nodes[1:]),
            "group": row.group,
            "verdict": row.verdict,
            "on_slow_node": not slow_nodes.isdisjoint(row.part.nodes),
            **ratio_fields(row.ratio),
            "runs": len(unit.times),
            "value": row.time and checked.fleet.as_given(row.time),
            "bus_gb_per_s": unit.bus_gb_per_s,
            "causes": "; ".join(phrase for _, phrase in row.causes),
            "reason": row.reason,
            "gpu_uuid": unit.uuid,
            **{sensor: unit.sensors.get(sensor) for sensor in SENSORS},
            "driver": unit.driver,
        }


@dataclass(frozen=True)
class Square:
    look: str  # a CSS class
    text: str
    title: str


def fleet_html(checked: Checked) -> str:
    return page_template("fleet.html", "trainmark.tools.fleet").render(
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
    title = f"{row.part.name}: {row.verdict}"
    if row.ratio is None or row.verdict == "not compared":
        return Square("absent", "\N{EN DASH}", f"{title}. {row.reason}")
    percent = round(100 * (row.ratio.value - 1))
    text = f"{percent:+d}" if percent else "0"
    if percent >= 100:
        text = f"{row.ratio.value:.2g}\N{MULTIPLICATION SIGN}" if percent < 9000 else "99+"
    look: str = row.verdict
    if look == "ok" and percent > checked.threshold_percent / 2:
        look = "ok behind"
    return Square(look, text, f"{title}, {with_interval(row.ratio)} in {row.group}")


def run_fleet(
    fleet: Fleet, source: Path, into: Path, threshold_percent: float, as_json: bool
) -> int:
    checked = check_fleet(fleet, threshold_percent)
    texts = {
        "fleet.json": fleet_json(checked),
        "fleet.html": fleet_html(checked),
        "units.csv": units_csv(checked),
        "exclude.txt": exclude_txt(checked),
    }
    files = {name: text.encode(errors="replace") for name, text in texts.items()}
    write_folder(into, "fleet", files, source)
    print(texts["fleet.json"] if as_json else _text(checked, into), end="")
    return checked.exit_status


def _text(checked: Checked, into: Path) -> str:
    named = [*checked.slow_nodes, *checked.slow_units]
    lines = [*group_lines(checked), *all_notes(checked), ""]
    for each in named[:_MOST_LINES]:
        work = f" in {each.group}" if len(checked.judgements) > 1 else ""
        lines.append(
            f"Slow {KIND_WORDS[each.part.kind]} {each.part.name} takes "
            f"{with_interval(each.ratio)} times as long{work}."
        )
        lines += [f"- Likely cause: {cause}." for cause in each.causes]
    if len(named) > _MOST_LINES:
        lines.append(f"The page lists {len(named) - _MOST_LINES} more.")
    unclear = checked.having("unclear")
    for row in unclear[:_MOST_UNCLEAR]:
        hints = "; ".join(phrase for _, phrase in row.causes)
        ratio = f" at {with_interval(row.ratio)}" if row.ratio else ""
        shown = f"Its sensors show: {hints}." if hints else ""
        lines.append(f"Too noisy to tell: {row.part.name}{ratio}. {row.reason} {shown}")
    if unclear[_MOST_UNCLEAR:]:
        lines.append(f"The page lists {len(unclear) - _MOST_UNCLEAR} more that are too noisy.")
    lines += [f"{some_of(names, 8)}. {reason}" for reason, names in left_out(checked).items()]
    lines += spared(checked)
    lines += [""] if lines[-1] else []
    lines += [conclusion(checked), f"Page: {into / 'fleet.html'}"]
    if exclude_txt(checked):
        lines.append(f"Hosts for sbatch --exclude: {into / 'exclude.txt'}")
    return "".join(f"{one_line(line)}\n" for line in lines)
