"""How often the policies err, and what they cost, on made-up noise. Nothing is trained.

python -m benchmarks.policies [--tries 10000] [CURVES.yaml ...]

The files are milabench's tables of throughput and memory by batch size.
"""

import argparse
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import cycle
from pathlib import Path

import numpy as np
import yaml
from scipy.signal import lfilter

from trainmark.plan.largest_batch import ladder, largest
from trainmark.stats import race, sequential
from trainmark.stats.intervals import geometric_mean

RESOLUTION = 0.02
FRESH_ROUNDS = 3
GRID_CELLS = 48
Random = np.random.Generator


@dataclass(frozen=True)
class Noise:
    """In the logarithm of a run's speed."""

    own: float  # the standard deviation of each process's luck, which has heavy tails
    drift: float  # and of the machine's speed, which wanders
    shared: bool  # the runs of a round take turns, and so meet the same drift
    stalls: float = 0.01  # the share of runs that lose some five times `own` at once

    def draw(self, random: Random, cells: int, rounds: int) -> np.ndarray:
        shape = cells, rounds
        luck = self.own * random.standard_t(4, shape) / math.sqrt(2)
        lost = (random.random(shape) < self.stalls) * random.exponential(5 * self.own, shape)
        steps = random.normal(0, self.drift * 0.6, rounds if self.shared else cells * rounds)
        drift = lfilter([1], [1, -0.8], steps)
        if not self.shared:  # one after the other, in a shuffled order
            drift = random.permuted(drift.reshape(rounds, cells), axis=1).T
        return luck - lost + drift


def in_turns(ratio_deviation: float) -> Noise:
    """With its stalls, a run scatters by 1.22 times `own`."""
    return Noise(ratio_deviation / math.sqrt(2) / 1.22, drift=0.15, shared=True)


IN_SEQUENCE = Noise(0.05, drift=0.15, shared=False)


def compare(random: Random, noise: Noise, truth: float, most_rounds: int) -> dict[str, float]:
    """Two cells under `repeats: auto`, with a budget for so many rounds."""
    speeds = noise.draw(random, 2, most_rounds)
    ratios = (truth * np.exp(speeds[0] - speeds[1])).tolist()
    ratio = sequential.estimate(ratios[: sequential.FIRST_LOOK])
    while ratio.n < most_rounds and (more := sequential.more_rounds_for(ratio, RESOLUTION)):
        ratio = sequential.estimate(ratios[: ratio.n + more])
    verdict = sequential.verdict(ratio, RESOLUTION)
    verdicts = {each: each == verdict for each in ("same", "faster", "slower", "not settled")}
    return verdicts | {"covers": not ratio.excludes(truth), "mean rounds": ratio.n}


def search(random: Random, noise: Noise, speeds: np.ndarray, most_rounds: int = 33) -> dict:
    """Every run takes the same time. The full grid runs each cell as often as the winner ran."""
    truth = np.log(speeds)
    hidden = truth[:, None] + noise.draw(random, len(truth), most_rounds + FRESH_ROUNDS)
    scores = np.full((len(truth), most_rounds), np.nan)
    wave = race.next_runs(scores[:, :1], RESOLUTION)
    while wave and (rounds := wave[-1][1] + 1) <= most_rounds:
        runs = tuple(np.transpose(wave))
        scores[runs] = hidden[runs]
        wave = race.next_runs(scores[:, :rounds], RESOLUTION)
    found, ran = race.ranking(scores, RESOLUTION), np.isfinite(scores)
    winner, baseline = found.leader, 0
    fresh = np.exp(hidden[winner] - hidden[baseline])[-FRESH_ROUNDS:]
    gain = geometric_mean(fresh.tolist(), 1 - (race.GAIN_ERROR if baseline in found.tied else 0.05))
    return {
        "best kept": truth.argmax() in (winner, *found.tied),
        "winner within 2%": speeds.max() / speeds[winner] <= 1 + RESOLUTION,
        "gain covers": winner == baseline or not gain.excludes(speeds[winner] / speeds[baseline]),
        "finished": not wave,
        "mean tied": len(found.tied),
        "mean runs": ran.sum() + 2 * FRESH_ROUNDS,
        "mean runs of the full grid": len(truth) * (ran.any(axis=0).sum() + FRESH_ROUNDS),
    }


def seek_batch(random: Random, memory: Callable[[int], float], cap: float) -> dict[str, float]:
    """A process's peak varies by 1%, and a whole epoch needs 2% more than its first steps."""

    @cache
    def fits(size: int, is_whole: bool) -> bool:
        return memory(size) * (1 + 0.02 * is_whole) * random.lognormal(0, 0.01) <= cap

    size = largest(ladder(1, 1_000_000), lambda n: fits(n, False), lambda n: fits(n, True))
    again = fits.__wrapped__  # in another process
    return {
        "the first timed run fits": again(size, True),
        "1.5 times is oom": not again(math.ceil(1.5 * size), True),
        "mean probes": fits.cache_info().currsize,
    }


def made_up_grid(random: Random) -> np.ndarray:
    """Six batch sizes, whose speed levels off, and three switches that each gain or lose."""
    batches = 2.0 ** np.arange(4, 10)
    speeds = batches / (batches + random.uniform(4, 64))
    for _ in range(3):
        speeds = np.outer(speeds, [1, random.lognormal(0, 0.2)]).ravel()
    return speeds * random.lognormal(0, 0.01, GRID_CELLS)


def averages(once: Callable[[Random], dict[str, float]], tries: int) -> dict[str, float]:
    random, totals = np.random.default_rng(0), Counter()
    for _ in range(tries):
        totals.update({name: float(value) for name, value in once(random).items()})
    return {name: total / tries for name, total in totals.items()}


Case = tuple[str, Callable[[Random], dict[str, float]]]


def made_up_cases() -> Iterator[Case]:
    for deviation in (0.007, 0.01, 0.015):
        for truth, rounds in ((1, 11), (1, 15), (1, 250), (1.03, 11)):
            yield (
                f"ratio {truth}, in turns with {deviation:.1%} a round, up to {rounds} rounds",
                lambda r, d=deviation, t=truth, n=rounds: compare(r, in_turns(d), t, n),
            )
    for truth in (1, 1.03):
        yield (
            f"ratio {truth}, in sequence, up to 60 rounds",
            lambda r, truth=truth: compare(r, IN_SEQUENCE, truth, 60),
        )
    barely = np.append(np.ones(GRID_CELLS - 1), 1.001)
    yield "search of 48, in turns", lambda r: search(r, in_turns(0.015), made_up_grid(r))
    yield "search of 48, in sequence", lambda r: search(r, IN_SEQUENCE, made_up_grid(r))
    yield "search of 48 that are alike, in turns", lambda r: search(r, in_turns(0.015), barely)


def measured_cases(path: Path) -> Iterator[Case]:
    tables = {
        name: [row for row in entry["observations"] if row["perf"] > 0]
        for name, entry in yaml.safe_load(path.read_text()).items()
        if isinstance(entry, dict) and entry.get("observations")
    }
    speeds = {name: [row["perf"] for row in rows] for name, rows in tables.items()}
    bert = [speed for name in speeds if name.startswith("bert") for speed in speeds[name]]
    grid = np.array(bert)[np.linspace(0, len(bert) - 1, min(len(bert), GRID_CELLS)).astype(int)]
    curves = cycle([np.array(own) for own in speeds.values() if len(own) > 3])
    memories = cycle(list(filter(None, map(_memory_line, tables.values()))))
    noise = in_turns(0.015)

    def with_any_cap(random: Random) -> dict[str, float]:
        memory, most = next(memories)
        return seek_batch(random, memory, random.uniform(1.1 * memory(4), max(most, 2 * memory(4))))

    yield f"{path.stem}: search of {len(grid)} BERT cells", lambda r: search(r, noise, grid)
    yield f"{path.stem}: search of each curve", lambda r: search(r, noise, next(curves))
    yield f"{path.stem}: largest batch", with_any_cap


def _memory_line(rows: list[dict]) -> tuple[Callable[[int], float], float] | None:
    """Megabytes by batch size, and the most that was seen. None if they do not grow with it."""
    sizes, used = [r["batch_size"] for r in rows], [float(r["memory"].split()[0]) for r in rows]
    if len(set(sizes)) < 3 or max(used) < 2 * min(used):
        return None
    slope, base = np.polyfit(sizes, used, 1)
    return (lambda size: max(base, 0) + slope * size, max(used)) if slope > 0 else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curves", nargs="*", type=Path)
    parser.add_argument("--tries", type=int, default=10_000)
    parser.add_argument("--only", default="", help="the cases whose names hold this text")
    arguments = parser.parse_args()
    measured = (case for path in arguments.curves for case in measured_cases(path))
    for name, once in (*made_up_cases(), *measured):
        if arguments.only in name:
            found = averages(once, arguments.tries).items()
            shown = (f"{k} {v:.1f}" if k.startswith("mean") else f"{k} {v:.1%}" for k, v in found)
            print(f"{name}\n    {', '.join(shown)}", flush=True)


if __name__ == "__main__":
    main()
