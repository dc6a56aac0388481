"""`trainmark fleet`: timings in; a verdict, its files and its exit status out."""

from pathlib import Path

from trainmark.analysis.findings import some_of
from trainmark.analysis.fleet.check import Checked, check_fleet
from trainmark.analysis.fleet.measured import Fleet
from trainmark.analysis.labels import one_line
from trainmark.report.fleet.files import all_notes, exclude_txt, fleet_json, units_csv
from trainmark.report.fleet.page import fleet_html
from trainmark.report.fleet.words import KIND_WORDS, conclusion, group_lines, left_out, spared
from trainmark.report.verdict_folder import write_folder
from trainmark.stats.rounding import with_interval

_MOST_LINES, _MOST_UNCLEAR = 40, 5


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
