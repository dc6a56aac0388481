"""`make run` here and in another checkout, by turns: its time and the width of its intervals."""

import csv
import subprocess
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.harness import Bench, ratio, show
from trainmark.records.record import new_id

HERE = Path(__file__).parents[1]


class Outcome(NamedTuple):
    seconds: float
    width: float  # of the median speed-up's interval, as a share of its value


def run(bench: Bench) -> None:
    checkouts = {"here": HERE} | ({"there": bench.against} if bench.against else {})
    for checkout in checkouts.values():  # so that no round pays for installing
        subprocess.run(["make", "setup"], cwd=checkout, check=True, stdout=subprocess.DEVNULL)
    outcomes = bench.interleaved(
        {name: partial(_make_run, name, path, bench.folder) for name, path in checkouts.items()}
    )
    seconds = {name: [each.seconds for each in runs] for name, runs in outcomes.items()}
    widths = {name: [each.width for each in runs] for name, runs in outcomes.items()}
    for name in checkouts:
        show(f"seconds {name}", seconds[name])
        show(f"width {name}", widths[name])
    if bench.against:
        show("seconds, here / there", ratio(seconds["here"], seconds["there"]), at_most=1)
        show("width, here / there", ratio(widths["here"], widths["there"]), at_most=0.25)


def _make_run(name: str, checkout: Path, scratch: Path) -> Outcome:
    results, started = scratch / new_id(), time.perf_counter()
    command = ["make", "run", f"ARGS=--config runtime=host results={results}"]
    finished = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    if finished.returncode:
        raise RuntimeError(f"make run failed in {checkout}:\n{finished.stderr[-3000:]}")
    seconds = time.perf_counter() - started
    with (results / "quick/tables/summary.csv").open() as stream:
        widths = [
            (float(row["speedup_high"]) - float(row["speedup_low"])) / float(row["speedup"])
            for row in csv.DictReader(stream)
            if row["speedup_low"] and row["device"] != "cpu"
        ]
    shown = ", ".join(f"{width:.0%}" for width in widths)
    print(f"  {name}: {seconds:.0f} s, median width {median(widths):.1%} of {shown}", flush=True)
    return Outcome(seconds, median(widths))
