"""`make run` after its set-up: its time, its warnings and the width of its intervals."""

import csv
import re
import shlex
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.harness import Bench, ratio, show
from trainmark.records.record import new_id

HERE = Path(__file__).parents[1]
MOST_SECONDS, MOST_WARNINGS, WIDEST = 180, 3, 0.05


class Outcome(NamedTuple):
    seconds: float
    width: float  # of the median speed-up's interval, from end to end, as a share of its value
    warnings: list[str]
    untold: int  # warnings that only the report has


def run(bench: Bench) -> None:
    """With --against, another checkout takes turns with this one."""
    checkouts = {"here": HERE} | ({"there": bench.against} if bench.against else {})
    for checkout in checkouts.values():
        _set_up(checkout)
    outcomes = bench.interleaved(
        {name: partial(_make_run, name, path, bench.folder) for name, path in checkouts.items()}
    )
    seconds = {name: [each.seconds for each in runs] for name, runs in outcomes.items()}
    widths = {name: [each.width for each in runs] for name, runs in outcomes.items()}
    show("seconds", seconds["here"], at_most=MOST_SECONDS)
    show("median width", widths["here"], at_most=WIDEST)
    counts = [len(each.warnings) + each.untold for each in outcomes["here"]]
    _show_counts("warnings", counts, f"at most {MOST_WARNINGS}", max(counts) <= MOST_WARNINGS)
    if bench.against:
        show("seconds, here / there", ratio(seconds["here"], seconds["there"]))
        show("width, here / there", ratio(widths["here"], widths["there"]))


def beside_a_busy_loop(bench: Bench) -> None:
    _set_up(HERE)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as loop:
        try:
            outcomes = [_make_run("busy", HERE, bench.folder) for _ in range(bench.rounds)]
        finally:
            loop.kill()
    counts = [sum("Other processes used" in line for line in each.warnings) for each in outcomes]
    _show_counts("warnings of a busy machine", counts, "exactly 1", set(counts) == {1})


def _show_counts(what: str, counts: list[int], target: str, is_met: bool) -> None:
    listed = ", ".join(map(str, counts))
    print(f"  {what}: {listed}; target {target}: {'met' if is_met else 'not met'}", flush=True)


def _set_up(checkout: Path) -> None:
    """So that no round pays for installing."""
    subprocess.run(["make", "setup"], cwd=checkout, check=True, stdout=subprocess.DEVNULL)


def _make_run(name: str, checkout: Path, scratch: Path) -> Outcome:
    results, started = scratch / new_id(), time.perf_counter()
    arguments = shlex.join(["--config", "runtime=host", f"results={results}"])
    command = ["make", "run", f"ARGS={arguments}"]
    finished = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    if finished.returncode:
        raise RuntimeError(f"make run failed in {checkout}:\n{finished.stderr[-3000:]}")
    seconds = time.perf_counter() - started
    with (results / "quick/tables/summary.csv").open() as stream:
        widths = [
            (float(row["speedup_high"]) - float(row["speedup_low"])) / float(row["speedup"])
            for row in csv.DictReader(stream)
            if row["speedup_low"] and row["speedup_verdict"] != "baseline"
        ]
    said = finished.stdout + finished.stderr
    warnings = re.findall(r"^Warning: .*", said, re.MULTILINE)
    untold = sum(map(int, re.findall(r"The report has (\d+) more warning", said)))
    shown = ", ".join(f"{width:.1%}" for width in widths)
    print(f"  {name}: {seconds:.0f} s, median width {median(widths):.1%} of {shown}", flush=True)
    print("".join(f"    {line}\n" for line in warnings), end="", flush=True)
    return Outcome(seconds, median(widths), warnings, untold)
