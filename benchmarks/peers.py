"""trainmark bench and four peers, on two scripts that differ by 3% and on two that do not.

Each peer times 600 steps of each script, which is about what trainmark's first three rounds do.
Not every tool gives a verdict, so all are also judged by one rule: a difference is found if the
tool's ratio is further from 1 than half of the planted difference.
"""

import json
import os
import random
import shlex
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from importlib.util import find_spec
from itertools import count, islice
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from scipy.stats import ttest_ind

from benchmarks.harness import BASELINES, Bench
from trainmark.records.record import new_id

SCRIPT, PLANTED, STEPS = BASELINES / "twin.py", 0.03, 600
HYPERFINE_RUNS = 3  # among which the steps are divided
BUDGET_MINUTES = 2  # of trainmark, whose own is 5
Pair = tuple[str, str]  # each script's EXTRA, in the order in which a tool is given them


class Reading(NamedTuple):
    ratio: float  # the second script's time over the first's
    differs: bool | None = None  # by the tool's own verdict, if it gives one


class Try(NamedTuple):
    truth: float
    ratio: float
    differs: bool | None
    seconds: float

    @property
    def by_the_rule(self) -> bool:
        return self._is_rightly_signed and abs(self.ratio - 1) > PLANTED / 2

    @property
    def by_its_verdict(self) -> bool:
        return self._is_rightly_signed and bool(self.differs)

    @property
    def _is_rightly_signed(self) -> bool:
        return self.truth == 1 or self.ratio > 1


def _output(folder: Path, *command: object, statuses: tuple[int, ...] = (0,)) -> str:
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    words = list(map(str, command))
    done = subprocess.run(words, cwd=folder, env=offline, capture_output=True, text=True)
    if done.returncode not in statuses:
        raise RuntimeError(f"{shlex.join(words)} failed:\n{(done.stdout + done.stderr)[-3000:]}")
    return done.stdout


def _commands(pair: Pair, steps: int) -> list[str]:
    return [shlex.join([sys.executable, str(SCRIPT), extra, str(steps)]) for extra in pair]


def _trainmark(pair: Pair, folder: Path) -> Reading:
    command = [sys.executable, "-m", "trainmark", "bench", *_commands(pair, STEPS), "--json"]
    said = _output(folder, *command, "--budget-minutes", BUDGET_MINUTES, statuses=(0, 1, 3))
    second = json.loads(said)["commands"][1]
    return Reading(1 / second["speedup"], second["speedup_verdict"] in ("faster", "slower"))


def _traceml(pair: Pair, folder: Path) -> Reading:
    """`traceml compare` calls a change of 3% a regression, which is just the planted one."""
    traceml = [sys.executable, "-m", "traceml_ai.launcher.cli"]
    for name, extra in zip("ab", pair, strict=True):
        options = ["--mode", "summary", "--logs-dir", folder, "--run-name", name]
        _output(folder, *traceml, "run", SCRIPT, *options, "--args", extra, STEPS, "traceml")
    summaries = [folder / name / "final_summary.json" for name in "ab"]
    _output(folder, *traceml, "compare", *summaries, "--output", folder / "compared")
    found = json.loads((folder / "compared.json").read_text())
    step = found["sections"]["step_time"]["metrics"]["step_time_ms"]
    # Its overall verdict is never sure without a GPU's memory, so its finding on steps counts.
    said = {
        each["status"] for each in found["verdict"]["findings"] if each["domain"] == "step_time"
    }
    differs = bool(said & {"REGRESSION", "IMPROVEMENT"})
    return Reading(step["rhs"] / step["lhs"], differs)


def _optimum(pair: Pair, folder: Path) -> Reading:
    said = (_output(folder, sys.executable, SCRIPT, extra, STEPS, "optimum") for extra in pair)
    first, second = (float(text.split()[-1]) for text in said)
    return Reading(second / first)


def _timer(pair: Pair, folder: Path) -> Reading:
    said = _output(folder, sys.executable, SCRIPT, ",".join(pair), STEPS, "timer")
    first, second = map(float, said.split()[-2:])
    return Reading(second / first)


def _hyperfine(pair: Pair, folder: Path) -> Reading:
    """It times whole processes, so start-up thins the difference. Its own scripts use this test."""
    options = ["--shell=none", "--runs", HYPERFINE_RUNS, "--export-json", "times.json"]
    _output(folder, "hyperfine", *options, *_commands(pair, STEPS // HYPERFINE_RUNS))
    first, second = json.loads((folder / "times.json").read_text())["results"]
    test = ttest_ind(first["times"], second["times"], equal_var=False)
    return Reading(second["mean"] / first["mean"], bool(test.pvalue < 0.05))


def _tools() -> dict[str, Callable[[Pair, Path], Reading]]:
    every = {
        "trainmark bench": (_trainmark, True, ""),
        "TraceML": (_traceml, find_spec("traceml_ai"), "traceml-ai"),
        "optimum-benchmark": (_optimum, find_spec("optimum_benchmark"), "optimum-benchmark"),
        "torch.utils.benchmark": (_timer, True, ""),
        "hyperfine": (_hyperfine, shutil.which("hyperfine"), "hyperfine"),
    }
    for name, (_, is_here, package) in every.items():
        if not is_here:
            print(f"  {name}: not measured; install {package}")
    return {name: tool for name, (tool, is_here, _) in every.items() if is_here}


def run(bench: Bench) -> None:
    """A round is one pass over the tools with the difference, and one with the twins."""
    tools, tries = _tools(), defaultdict[str, list[Try]](list)
    started = time.perf_counter()
    for number in count() if bench.minutes else islice(count(), 2 * bench.rounds):
        spent_min = (time.perf_counter() - started) / 60
        if bench.minutes and number >= 2 and spent_min * (number + 1) / number > bench.minutes:
            break
        extra, is_swapped = PLANTED * (number % 2 == 0), number // 2 % 2 == 1
        print(f"  round {number // 2 + 1}, {'3% apart' if extra else 'twins'}", flush=True)
        for name in random.Random(number).sample(list(tools), len(tools)):
            (folder := bench.folder / new_id()).mkdir()
            tries[name].append(last := _try(tools[name], extra, folder, is_swapped=is_swapped))
            verdict = {None: "", True: ", says they differ", False: ", finds none"}[last.differs]
            print(f"    {name}: {last.ratio - 1:+.1%}{verdict}, {last.seconds:.0f} s", flush=True)
        if number:
            print(table({name: tries[name] for name in tools}), flush=True)


def _try(
    tool: Callable[[Pair, Path], Reading], extra: float, folder: Path, *, is_swapped: bool
) -> Try:
    """Every other round has the slower script first, so that a steady drift favours no tool."""
    pair, started = ("0", f"{extra:.2f}"), time.perf_counter()
    ratio, differs = tool(pair[::-1] if is_swapped else pair, folder)
    return Try(
        1 + extra, 1 / ratio if is_swapped else ratio, differs, time.perf_counter() - started
    )


def table(tries: dict[str, list[Try]]) -> str:
    def found(own: list[Try]) -> str:
        by_rule = f"{sum(each.by_the_rule for each in own)} of {len(own)}"
        if own[0].differs is None:
            return by_rule
        return f"{by_rule} ({sum(each.by_its_verdict for each in own)} by its own verdict)"

    lines = ["| Tool | Mean error | Finds 3% | Finds a difference in twins | Median time |"]
    lines.append("|---|---|---|---|---|")
    for name, own in tries.items():
        error = fmean(abs(each.ratio / each.truth - 1) for each in own)
        apart, twins = ([each for each in own if (each.truth == 1) == alike] for alike in (0, 1))
        seconds = median(each.seconds for each in own)
        lines.append(
            f"| {name} | {error:.1%} | {found(apart)} | {found(twins)} | {seconds:.0f} s |"
        )
    return "\n".join(["", *lines, ""])
