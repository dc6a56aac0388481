"""What the runs cannot tell yet, and how many rounds would settle it."""

import json
import math
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from trainmark.analysis.search import outcome_of
from trainmark.analysis.speedup import target_rate
from trainmark.analysis.spending import Pace, duration_words, spent_s
from trainmark.analysis.summary import Summary
from trainmark.records.manifest import OF_COMMANDS
from trainmark.stats import sequential
from trainmark.stats.intervals import Estimate, repeats_needed

MOST_ROUNDS = 50
_OPEN = "what the runs cannot tell"
_WIDEST_MARGIN = 0.5  # well within what still means something


@dataclass(frozen=True)
class Settling:
    words: str  # they lead up to the command
    command: str = ""

    def __str__(self) -> str:
        return f"{self.words} {self.command}".strip()


def rounds_for_ratio(ratio: Estimate, resolution: float) -> int:
    """To narrow it to half of its distance from 1, as the next runs may find less than these."""
    margin = max(resolution, math.expm1(abs(math.log(ratio.value)) / 2))
    return _rounds(ratio, min(margin, _WIDEST_MARGIN))


def rounds_for_times(times: Iterable[Estimate | None]) -> list[int]:
    return [_rounds(time, _WIDEST_MARGIN) for time in times if time and time.is_too_wide]


def _rounds(estimate: Estimate, margin: float) -> int:
    """Two more at least, since so few runs say little about their own noise."""
    return max(repeats_needed(estimate, margin) or 0, estimate.n + 2)


def lead_in(rounds: int, time: str = "", what: str = _OPEN) -> str:
    if rounds > MOST_ROUNDS:
        return (
            f"At this noise, {MOST_ROUNDS} rounds may not settle {what}. On a quiet machine, try:"
        )
    return f"To settle {what}{time and f', in about {time}'}:"


def rounds_to_settle(summary: Summary) -> int | None:
    """None if every comparison has its verdict, and every interval means something."""
    resolution, is_automatic = summary.verdicts.resolution, summary.manifest.auto_repeats
    # Automatic repeats serve only the comparisons with the baseline.
    gains = [gain for _, gain in [*summary.gains, *(() if is_automatic else summary.leads)]]
    ratios = [g.ratio for g in gains if g.verdict == "not settled" or g.ratio.is_too_wide]
    times = [row.step_ms or row.epoch_s for row in summary.rows if row.of.status == "ok"]
    if not is_automatic:
        wanted = [rounds_for_ratio(ratio, resolution) for ratio in ratios]
        return max([*wanted, *rounds_for_times(times)], default=None)
    if not summary.manifest.baseline:
        ratios = [t.times(1 / t.value) for t in times if t and (t.margin or 1) > resolution]
    return max((_next_look(ratio, resolution) for ratio in ratios), default=None)


def _rounds_for_the_target(summary: Summary) -> Iterator[int]:
    """A time to target is noisy, so it must not set the price of settling a speed."""
    for rows in summary.rankings:
        always = (row for row in rows if row.reached and len(set(row.reached)) == 1)
        times = {row: row.time_to_target_s.value for row in always if row.time_to_target_s}
        ranked = sorted(times, key=times.__getitem__)
        for row in ranked[1:]:
            lead = summary.verdicts.lead(ranked[0].of, row.of, target_rate)
            if lead and lead.verdict == "not settled":
                yield rounds_for_ratio(lead.ratio, summary.verdicts.resolution)


def _next_look(ratio: Estimate, resolution: float) -> int:
    if ratio.margin is None:
        return sequential.FIRST_LOOK
    return sequential.rounds_to_settle(ratio, resolution) or sequential.LAST_LOOK


def settling(summary: Summary) -> Settling | None:
    """Finished runs are kept, so the command makes only those that are missing."""
    manifest = summary.manifest
    cells = [of for of in summary.results.cells if of.status == "ok" and not of.imported]
    # A rehearsal measures nothing, and a fleet decides itself what to measure again.
    if not cells or manifest.rehearsal or any(of.shape.unit for of in cells):
        return None
    records = [run.record for of in summary.results.cells for run in of.runs]
    spent_min = max(spent_s(records) / 60, manifest.budget_minutes or 0)
    if search := outcome_of(summary):
        if not (manifest.budget_minutes and (search.race_runs or search.fresh_runs)):
            return None
        twice = {"budget_minutes": math.ceil(2 * spent_min)}
        return Settling("To go on with twice the budget:", run_command(manifest.name, twice))
    needed, what = rounds_to_settle(summary), _OPEN
    if needed is None and not manifest.auto_repeats:
        # Its noise is mostly the training's own, which no quieter machine would lessen.
        within_reach = (n for n in _rounds_for_the_target(summary) if n <= MOST_ROUNDS)
        needed, what = max(within_reach, default=None), "more about the time to the target"
    if needed is None:
        return None
    rounds = max(min(needed, MOST_ROUNDS), manifest.repeats)
    if manifest.description == OF_COMMANDS:
        return Settling(f"{lead_in(needed)} the same command, with", f"--repeats {rounds}")
    missing = (of.counted[0].record.spec for of in cells for _ in range(len(of.counted), rounds))
    if not (seconds := Pace(records).seconds(missing)):
        return None
    keys = {} if manifest.auto_repeats else {"repeats": rounds}
    if manifest.budget_minutes:
        keys["budget_minutes"] = math.ceil(spent_min + 1.5 * seconds / 60)
    words = lead_in(needed, duration_words(seconds), what)
    return Settling(words, run_command(manifest.name, keys))


def run_command(study: str, keys: dict[str, int], *others: str) -> str:
    pairs = [f"studies.{study}.{key}={value}" for key, value in keys.items()]
    if "." in study:  # it would be read as two keys
        pairs = [f"studies={json.dumps({study: keys})}"]
    name = study if study[0].isalpha() else json.dumps(study)  # or YAML may read a number
    return f"trainmark run --config {shlex.join([f'run={name}', *others, *pairs])}"
