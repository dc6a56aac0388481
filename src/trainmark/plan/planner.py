"""One wave of a study: what its policy asks for, why, and in what order. It touches no file."""

import math
import random
from collections import defaultdict
from dataclasses import dataclass, replace

from trainmark.analysis.grouping import grouped
from trainmark.analysis.spending import Pace, spent_s
from trainmark.plan.largest_batch import sized
from trainmark.plan.policies import Policy
from trainmark.plan.standing import CellPlan, Situation, Standing, why_again
from trainmark.records.manifest import Manifest
from trainmark.records.read import current
from trainmark.records.record import UNFINISHED
from trainmark.spec.cell import LARGEST
from trainmark.spec.run import RunSpec
from trainmark.study.study import Study

__all__ = ["CellPlan", "Situation", "why_again"]  # released here


@dataclass(frozen=True)
class PendingRun:
    cell: CellPlan
    repeat: int
    measure_ceiling: bool

    @property
    def name(self) -> str:
        return f"{self.cell.spec.key}-{self.repeat}"

    @property
    def supersedes(self) -> list[str]:
        return [record.id for record in self.cell.records if record.spec.repeat == self.repeat]


@dataclass(frozen=True)
class StudyPlan:
    study: Study
    cells: list[CellPlan]  # a probe stands for the cell whose batch it seeks

    def manifest(self) -> Manifest:
        lacks = {cell.spec.key: cell.lack for cell in self.cells}
        return self.study.manifest(lambda spec: lacks.get(spec.key))

    def pending(self) -> list[PendingRun]:
        """A repeat is a round: each cell once, in a seeded shuffled order."""
        has_ceiling = {
            _ceiling_key(cell)
            for cell in self.cells
            for record in current(cell.records)
            if record.cost.ceiling_flops_per_s and record.spec.repeat not in cell.repeats
        }
        rounds = defaultdict(list)
        for cell in self.cells:
            for repeat in cell.repeats:
                rounds[repeat].append(cell)
        runs = []
        for repeat, cells in sorted(rounds.items()):
            random.Random(f"{self.study.settings.seed} {repeat}").shuffle(cells)
            for cell in cells:
                measures = not cell.spec.probe and _ceiling_key(cell) not in has_ceiling
                runs.append(PendingRun(cell, repeat, measures))
                has_ceiling |= {_ceiling_key(cell)} if measures else set()
        return runs


def _ceiling_key(cell: CellPlan) -> tuple[str, str, str]:
    return cell.spec.cell.device, cell.spec.cell.precision, cell.spec.cell.framework


def plan_wave(study: Study, policy: Policy, situation: Situation) -> StudyPlan:
    """Probes come first and alone, so that every round holds all of its cells."""
    study, standings, seen = _with_batches(study, situation)
    able = [each for each in standings if each.refusal is None and not each.lack]
    if budget := study.settings.budget_minutes:
        study = replace(study, seconds_left=60 * budget - _spent_s(seen, situation))
    if not (wave := [each.spec for each in able if each.spec.probe]) and able:
        settled = {each.spec.key: each.settled for each in standings}
        wave = policy.next_wave(replace(study, specs=tuple(each.spec for each in able)), settled)
        # Or old rounds that the policy does not come to again would stay in the tables.
        stale = ((each.spec.key, n) for each in able for n in each.set_aside)
        wave += study.runs(stale) if study.is_sequential else []
    asked = _repeats(wave)
    granted = _repeats(_within_budget(wave, study, seen)) if budget else asked
    waits = any(run.probe for run in wave)
    plans = [
        each.plan(granted[_place(each.spec)], bool(asked[_place(each.spec)]), waits)
        for each in standings
    ]
    return StudyPlan(study, plans)


def _with_batches(
    study: Study, situation: Situation
) -> tuple[Study, list[Standing], list[Standing]]:
    """The study with the batches found so far, its cells' standings, and those of all tried."""
    seen: dict[str, Standing] = {}

    def standing(spec: RunSpec) -> Standing:
        if spec.key not in seen:
            seen[spec.key] = Standing(study, spec, situation)
        return seen[spec.key]

    specs, standings, largest, unsupported = {}, {}, set(), {}
    for written in study.specs:
        spec = written
        if written.cell.batch == LARGEST:
            spec = sized(written, lambda tried: standing(tried).settled)
        found = standing(spec)
        if spec.probe and (found.refusal or found.lack):
            found, refusal = standing(written), found.refusal
            if refusal:
                found.refusal = unsupported[written.key] = refusal
        elif spec is not written and not spec.probe:
            largest.add(spec.key)
        listed = written if spec.probe else spec
        specs[listed.key], standings[listed.key] = listed, found
    sized_study = replace(
        study, specs=tuple(specs.values()), largest=frozenset(largest), unsupported=unsupported
    )
    return sized_study, list(standings.values()), list(seen.values())


def _repeats(wave: list[RunSpec]) -> dict[object, list[int]]:
    return grouped((_place(run), run.repeat) for run in wave)


def _place(spec: RunSpec) -> object:
    """It tells a wave's cells apart as their keys would, without a hash for every run."""
    return spec.cell, spec.shape, spec.probe


def _spent_s(seen: list[Standing], situation: Situation) -> float:
    """Crashes count. Measurements that later ones replaced, or are to replace, do not."""
    crashed = [r for each in seen for r in each.records if r.status in UNFINISHED]
    finished = [r for each in seen for r in current(each.records) if r.status not in UNFINISHED]
    records = [*crashed, *finished, *situation.drafts]
    return spent_s(record for record in records if record.id not in situation.set_aside)


def _within_budget(wave: list[RunSpec], study: Study, seen: list[Standing]) -> list[RunSpec]:
    records = [record for each in seen for record in each.settled]
    pace = Pace(records)
    kept = pace.affordable(wave, study.seconds_left if records else math.inf)
    if all(map(pace.knows, kept)):
        return kept
    # One round shows how long the next will take.
    return [run for run in kept if run.repeat == kept[0].repeat]
