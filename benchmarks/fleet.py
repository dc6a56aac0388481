"""`trainmark fleet`: its error rates on simulated fleets, and its time for 10,000 GPUs.

The timings are made up, and are thrown away afterwards.
"""

from collections.abc import Sequence

import numpy as np
from scipy.stats import binomtest

from benchmarks.harness import Bench, python, show
from trainmark.stats.fleet import judge, suspects
from trainmark.tools.fleet.check import Checked, check_fleet
from trainmark.tools.fleet.timings import Fleet, Group, Measured, Part

GPUS, A_NODE, THRESHOLD = 1000, 4, 5.0
TRIALS_A_ROUND = 100
# The scatter of healthy GPUs, that of their runs, and the runs of each.
NOISES = ((0.01, 0.01, 1), (0.01, 0.02, 3), (0.0, 0.03, 5))
PARTS = [Part(f"n{n // A_NODE}:{n % A_NODE}", "gpu", (f"n{n // A_NODE}",)) for n in range(GPUS)]


def run(bench: Bench) -> None:
    random, trials = np.random.default_rng(0), range(TRIALS_A_ROUND * bench.rounds)
    for between, within, runs in NOISES:
        print(f"  {GPUS} GPUs scatter by {between:.0%}, and their {runs} runs by {within:.0%}")
        healthy = [_checked(random, between, within, runs).exit_status for _ in trials]
        show_share("healthy, anything named", [status == 1 for status in healthy], 0.05)
        show_share("healthy, too noisy to tell", [status == 3 for status in healthy])
        slowed = [_fate(_checked(random, between, within, runs, 1.1)) for _ in trials]
        named, excluded = zip(*slowed, strict=True)
        show_share("one GPU 10% slow, named", named, at_least=0.95)
        show_share("its node excluded", excluded)
    noisy = [_checked(random, 0, 0.2, 2).exit_status == 3 for _ in trials]
    show_share("two runs that scatter by 20%, too noisy to tell", noisy, at_least=0.95)
    print("  two nodes whose runs scatter by 15%, measured again from 3 runs up to 6")
    tiny = range(10 * len(trials))
    show_share("healthy, one named", [_two_nodes(random, 1) for _ in tiny], 0.05)
    show_share("one twice as slow, named", [_two_nodes(random, 2) for _ in tiny], at_least=0.95)

    times = random.lognormal(0, 0.01, (10_000, 3))
    rows = (f"n{gpu // 8},{gpu % 8},{time:.6f}\n" for (gpu, _), time in np.ndenumerate(times))
    (bench.folder / "big.csv").write_text("node,gpu,time\n" + "".join(rows))
    command = ("-m", "trainmark", "fleet", "big.csv", "--node=node", "--unit=gpu", "--time=time")
    seconds = [python(*command, cwd=bench.folder).seconds for _ in range(bench.rounds)]
    show("10,000 GPUs of 3 runs, s", seconds, at_most=10)


def show_share(what: str, hits: Sequence[bool], at_most: float = 1, at_least: float = 0) -> None:
    test = binomtest(sum(hits), len(hits))
    low, high = test.proportion_ci()
    said = f"    {what}: {test.statistic:.1%} of {len(hits)} ({low:.1%} to {high:.1%})"
    if (at_least, at_most) != (0, 1):
        target = f"at least {at_least:.0%}" if at_least else f"at most {at_most:.0%}"
        said += (
            f"; target {target}: {'met' if at_least <= test.statistic <= at_most else 'not met'}"
        )
    print(said, flush=True)


def _checked(
    random: np.random.Generator, between: float, within: float, runs: int, slowdown: float = 1
) -> Checked:
    times = random.lognormal(0, between, (GPUS, 1)) * random.lognormal(0, within, (GPUS, runs))
    times[0] *= slowdown
    units = list(map(Measured, PARTS, times.tolist()))
    return check_fleet(Fleet("simulated", [Group("all", units)], "time"), THRESHOLD)


def _fate(checked: Checked) -> tuple[bool, bool]:
    """Whether the slow GPU or its node is named, and whether that node is excluded."""
    named = {each.part.name for each in [*checked.slow_units, *checked.slow_nodes]}
    return bool(named & {"n0", "n0:0"}), "n0" in checked.hosts_to_exclude


def _two_nodes(random: np.random.Generator, slowdown: float) -> bool:
    """As the study does it: it stops as soon as there is no suspect."""
    first, second = random.lognormal(0, 0.15, (2, 6)).tolist()
    for runs in range(3, 7):
        times = {"first": first[:runs], "second": [time * slowdown for time in second[:runs]]}
        if not suspects(times, THRESHOLD):
            break
    units = judge(times, THRESHOLD, least_runs=2).units
    named = [name for name, unit in units.items() if unit.verdict == "slow"]
    return named == ["second"] if slowdown > 1 else bool(named)
