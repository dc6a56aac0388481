"""All that a run costs beyond compiling and training, through the real workflow."""

from datetime import datetime
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

from scipy.stats import ttest_rel

from benchmarks.harness import Bench, python, ratio, show
from trainmark.records.read import read_records
from trainmark.study.yaml_file import read_yaml

RUNS = 4


class Cost(NamedTuple):
    overhead_s: float
    step_s: float = 0.0


def run(bench: Bench) -> None:
    contenders = {
        "import": lambda: Cost(python("-c", "import tensorflow, keras").seconds),
        "host": lambda: _cost_of_a_run(bench, {}),
    }
    if container := bench.container and read_yaml(bench.container):
        contenders["container"] = lambda: _cost_of_a_run(bench, container)
    if bench.against:
        contenders["there"] = lambda: _cost_of_a_run(bench, {}, bench.against)
    costs = bench.interleaved(contenders)
    seconds = {name: [cost.overhead_s for cost in each] for name, each in costs.items()}
    show("import tensorflow, keras, s", seconds["import"])
    show("overhead of a run, s", seconds["host"])
    show("overhead / import", ratio(seconds["host"], seconds["import"]), at_most=1.25)
    if bench.against:
        show("overhead, here / there", ratio(seconds["host"], seconds["there"]), at_most=1)
        steps = ([cost.step_s for cost in costs[name]] for name in ("host", "there"))
        show("step, here / there", ratio(*steps), at_most=1)
    if container:
        low, high = ttest_rel(seconds["container"], seconds["host"]).confidence_interval()
        more = mean(seconds["container"]) - mean(seconds["host"])
        verdict = "met" if more <= 1 else "not met"
        verdict += ", but the interval does not settle it" if low <= 1 <= high else ""
        print(
            f"  more in a container, s: {more:.2f} ({low:.2f} to {high:.2f}); at most 1: {verdict}"
        )
    else:
        print("  in a container: not measured; pass --container CONFIG")


def _cost_of_a_run(bench: Bench, keys: dict[str, Any], checkout: Path | None = None) -> Cost:
    """The overhead lasts from a run's start to the next one's, less its compilation and steps."""
    grid = {"network": "mlp", "device": "cpu", "batch": 32}
    study = bench.configure({"grid": grid, "epochs": 5, "repeats": RUNS}, **keys)
    bench.snakemake(checkout=checkout)
    [records] = read_records(study.folder).records.values()
    gaps = []
    for one, following in pairwise(records):
        starts = [datetime.fromisoformat(str(record.started_at)) for record in (one, following)]
        timing = one.timing
        work_s = (timing.compile_s or 0) + (timing.warmup_s or 0) + sum(timing.window_s)
        gaps.append((starts[1] - starts[0]).total_seconds() - work_s)
    steps_s = (sum(r.timing.window_s) / sum(r.timing.window_steps) for r in records)
    return Cost(median(gaps), mean(steps_s))
