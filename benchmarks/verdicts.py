"""How often a whole report states a difference that is not there, and finds one that is.

python -m benchmarks.verdicts [--tries 1000] [--only TEXT]

Made-up records go through the real policies, analysis and sentences. Nothing is trained.
"""

import argparse
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product

import numpy as np

from trainmark.analysis.answer import answers
from trainmark.analysis.load import CellRuns, Results
from trainmark.analysis.run import measure
from trainmark.analysis.search import FIRST_FRESH, search_of
from trainmark.analysis.summary import Summary, summarise
from trainmark.plan.policies import wanted_runs
from trainmark.records.manifest import Manifest
from trainmark.records.record import History, Launch, Record, Timing
from trainmark.spec.cell import Cell
from trainmark.spec.run import DataSpec, RunSpec, Shape, Training
from trainmark.tools.compare.comparison import compare

Random = np.random.Generator
DATA = DataSpec("made-up", "0" * 64, (8,), 2, 3200, 100)
# Each cell's noise, as a multiple of the usual, by its place among so many. The baseline is first.
SPREADS: dict[str, Callable[[int], np.ndarray]] = {
    "equal": np.ones,
    "one cell 5x": lambda cells: np.where(np.arange(cells) == cells - 1, 5, 1),
    "baseline 5x": lambda cells: np.where(np.arange(cells) == 0, 5, 1),
    "1x to 10x": lambda cells: np.geomspace(1, 10, cells),
    "last two 5x": lambda cells: np.where(np.arange(cells) >= cells - 2, 5, 1),
    "stalls": np.ones,
}


@dataclass(frozen=True)
class Design:
    cells: int
    plan: str = "fixed"  # or auto, or search
    in_turns: bool = True
    spread: str = "equal"
    gain: float = 1.0  # of the second cell; all others are identical
    repeats: int = 3
    noise: float = 0.02  # of a run, in the logarithm of its speed
    most_rounds: int = 11  # that the budget allows for auto and search
    target: bool = False  # the report then ranks by time to target too
    networks: int = 1  # among which the cells are divided, each with its baseline

    @property
    def manifest(self) -> Manifest:
        return Manifest(
            name="made-up",
            repeats=self.repeats,
            baseline={"device": "d0"},
            interleave=self.in_turns,
            auto_repeats=self.plan == "auto",
            search="throughput" if self.plan == "search" else None,
            resolution=None if self.plan == "fixed" else 0.02,
            target_accuracy=0.5 if self.target else None,
        )

    def speeds(self, random: Random) -> np.ndarray:
        """By cell and round. The machine drifts by 5%, which only runs that take turns share."""
        shape = self.cells, self.most_rounds + self.repeats
        luck = random.normal(size=shape) * SPREADS[self.spread](self.cells)[:, None]
        if self.spread == "stalls":
            luck -= (random.random(shape) < 0.05) * random.exponential(5, shape)
        steps = random.normal(0, 0.03, shape[1] if self.in_turns else math.prod(shape))
        for n in range(1, len(steps)):
            steps[n] += 0.8 * steps[n - 1]
        if not self.in_turns:  # one after the other, in a shuffled order
            steps = random.permuted(steps.reshape(shape[::-1]), axis=1).T
        speeds = np.exp(self.noise * luck + steps)
        speeds[1] *= self.gain
        return speeds


@cache
def _spec(cell: int, in_a_network: int, repeat: int) -> RunSpec:
    shape, training = Shape("cpu"), Training(epochs=1)
    network, device = divmod(cell, in_a_network)
    return RunSpec(Cell(f"net{network}", f"d{device}", 32), shape, DATA, training, repeat=repeat)


def results_of(random: Random, design: Design) -> Results:
    speeds, manifest = design.speeds(random), design.manifest
    spec_of = partial(_spec, in_a_network=design.cells // design.networks)
    rows = [
        CellRuns(spec.cell, str(n), spec.shape, "ok", is_sequential=manifest.is_sequential)
        for n in range(design.cells)
        for spec in [spec_of(n, repeat=0)]
    ]
    rounds = 1 if design.plan == "search" else design.repeats
    wave = [(row.key, repeat) for repeat in range(rounds) for row in rows]
    while wave:
        for key, repeat in wave:
            cell = int(key)
            column = repeat if repeat < FIRST_FRESH else FIRST_FRESH - repeat - 1
            seconds = 1 / float(speeds[cell, column])
            epoch_s = seconds * random.lognormal(0, design.noise) if design.target else seconds
            record = Record(
                id=str(random.random()),
                status="ok",
                spec=spec_of(cell, repeat=repeat),
                launch=Launch("one", turns=f"round {repeat}" if design.in_turns else None),
                timing=Timing(window_steps=[100], window_s=[seconds], in_turns=design.in_turns),
                history=History([100], [epoch_s], val_accuracy=[0.9]),
            )
            runs = *rows[cell].runs, measure(record, manifest.goal)
            rows[cell] = replace(rows[cell], runs=runs)
        wave = _next_wave(rows, design)
    return Results(manifest, rows, [], [], [])


def _next_wave(rows: list[CellRuns], design: Design) -> list[tuple[str, int]]:
    if design.plan == "auto":
        taken = {row.key: {run.record.spec.repeat for run in row.runs} for row in rows}
        wanted = dict.fromkeys(wanted_runs(rows, design.manifest, taken))
        return [run for run in wanted if run[1] < design.most_rounds]
    if design.plan == "search":
        search = search_of(rows, design.manifest)
        return [run for run in search.race_runs if run[1] < design.most_rounds] or search.fresh_runs
    return []


def report(random: Random, design: Design) -> dict[str, float]:
    summary = summarise(results_of(random, design))
    text = " ".join(paragraph for answer in answers(summary) for paragraph in answer.paragraphs)
    runs = {"mean runs": sum(len(row.of.runs) for row in summary.rows)}
    if design.gain != 1:
        others = summary.rows[2:]
        is_alone = text.startswith("The best") or "Every other setting is clearly worse" in text
        return runs | {
            "marked faster": summary.rows[1].verdict == "faster",
            "named the best": is_alone and "d1" in text.partition(". ")[0],
            "another marked": any(row.verdict in ("faster", "slower") for row in others),
            "wrongly the same": design.gain >= 1.02 and summary.rows[1].verdict == "same",
        }
    slower = _search_errs(summary) if design.plan == "search" else "clearly slower" in text
    marked = any(row.verdict in ("faster", "slower") for row in summary.rows)
    whisker = any(row.speedup and row.speedup.ratio.excludes(1) for row in summary.rows)
    return runs | {
        "answer": slower,
        "table": marked,
        "either": slower or marked,
        "an interval excludes 1": whisker,
        "a tie": " tie for " in text,
    }


def _search_errs(summary: Summary) -> bool:
    search = search_of(summary.results.cells, summary.manifest)
    gained = search.gain is not None and search.gain.excludes(1)
    return gained or len(search.tied) < len(summary.rows) - 1


def comparison(random: Random, design: Design) -> dict[str, float]:
    """`trainmark compare`, with each run on its own. `gain` is the second cell's, in NEW."""

    def folder(gain: float) -> Results:
        return results_of(random, _Steady(**vars(design) | {"gain": gain}))

    found = compare(folder(1), folder(design.gain), 5)
    verdicts = [cell.verdict for cell in found.cells]
    if design.gain != 1:
        return {"regression found": verdicts[1] == "regression"}
    differs = bool({"regression", "faster"} & set(verdicts) or found.common_shift)
    return {"a difference": differs, "exit 1": found.exit_status == 1}


class _Steady(Design):
    """No interval covers a machine that drifts between two invocations."""

    def speeds(self, random: Random) -> np.ndarray:
        shape = self.cells, self.repeats
        luck = random.normal(size=shape) * SPREADS[self.spread](self.cells)[:, None]
        speeds = np.exp(self.noise * luck)
        speeds[1] *= self.gain
        return speeds


def rates(once: Callable[[Random], dict[str, float]], tries: int) -> dict[str, float]:
    random, totals = np.random.default_rng(0), Counter()
    for _ in range(tries):
        totals.update({name: float(value) for name, value in once(random).items()})
    return {name: total / tries for name, total in totals.items()}


def cases() -> Iterator[tuple[str, Callable[..., dict[str, float]], Design]]:
    default = Design(8, networks=2, target=True)
    yield "two networks and a target", report, default
    yield "two networks and a target, one cell 1.2x", report, replace(default, gain=1.2)
    yield "six networks, noise: last two 5x", report, Design(12, networks=6, spread="last two 5x")
    for plan, cells in product(("fixed", "auto", "search"), (2, 12, 100)):
        usual = Design(cells, plan)
        yield f"{plan}, in turns", report, usual
        yield f"{plan}, in sequence", report, replace(usual, in_turns=False)
        yield f"{plan}, noise: baseline 5x", report, replace(usual, spread="baseline 5x")
        yield f"{plan}, one cell 1.1x", report, replace(usual, gain=1.1)
        if plan == "fixed":
            for spread in ("one cell 5x", "1x to 10x", "stalls"):
                yield f"fixed, noise: {spread}", report, replace(usual, spread=spread)
            yield "fixed, one cell 1.2x", report, replace(usual, gain=1.2)
            yield (
                "fixed, 2 repeats, baseline 5x",
                report,
                replace(usual, repeats=2, spread="baseline 5x"),
            )
            yield "compare", comparison, usual
            yield "compare, noise: 1x to 10x", comparison, replace(usual, spread="1x to 10x")
            yield "compare, one cell 1.2x slower", comparison, replace(usual, gain=1 / 1.2)


def tries_for(design: Design, most: int) -> int:
    """Fewer for studies that are slow to simulate, and for power, which needs less precision."""
    fewer = (5 if design.cells > 12 else 1) * (4 if design.gain != 1 else 1)
    return max(most // fewer // (2 if design.plan != "fixed" and design.cells > 2 else 1), 40)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=1000, help="large studies get fewer")
    parser.add_argument("--only", default="", help="the cases whose names hold this text")
    arguments = parser.parse_args()
    for words, once, design in cases():
        if arguments.only in (name := f"{design.cells} cells, {words}"):
            tries = tries_for(design, arguments.tries)
            found = rates(partial(once, design=design), tries).items()
            shown = (f"{k} {v:.0f}" if k.startswith("mean") else f"{k} {v:.1%}" for k, v in found)
            print(f"{name}, {tries} tries: {', '.join(shown)}", flush=True)


if __name__ == "__main__":
    main()
