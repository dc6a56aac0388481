"""A fleet's verdict for scripts: JSON, a table of all units, and the hosts to exclude."""

import re
from collections.abc import Iterator

from trainmark.analysis.comparison import PASS, REGRESSION, TOO_NOISY
from trainmark.analysis.fleet.check import Checked
from trainmark.analysis.fleet.measured import SENSORS, Measured, Part, natural
from trainmark.analysis.fleet.naming import Named
from trainmark.analysis.fleet.rows import Row
from trainmark.report.tables.columns import Value
from trainmark.report.tables.csv_files import csv_line
from trainmark.report.verdict_folder import as_json, ratio_fields
from trainmark.stats.intervals import Estimate

_OUTCOMES = {PASS: "pass", REGRESSION: "slow", TOO_NOISY: "inconclusive"}
# To SLURM or to a shell, any other name would be several hosts, a range, a file or a command.
_HOST = re.compile(r"\w[\w.-]*", re.ASCII)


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
    return as_json("fleet", content)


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
            "verdict": row.standing,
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
