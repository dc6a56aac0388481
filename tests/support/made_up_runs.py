"""The real planner and policies over a real study folder, with runs that are made up."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

from support.records import add_records, make_history, make_record

from trainmark.analysis.load import load_results
from trainmark.analysis.summary import Summary, summarise
from trainmark.plan.planner import PendingRun, plan_wave
from trainmark.records.manifest import write_manifest
from trainmark.records.record import Cost, Launch, Record, Timing
from trainmark.spec.run import RunSpec
from trainmark.study.load import load_config
from trainmark.study.study import Study
from trainmark.workflow.planning import make_plan

RUN_S = 20


@dataclass
class MadeUpRuns:
    """It follows the config of the current folder. Every run takes RUN_S on its clock."""

    samples_per_s: Callable[[RunSpec], float] = lambda spec: 1000.0
    changes: Callable[[RunSpec], dict] = lambda spec: {}  # to the fields of a run's record
    noise: float = 0.005
    made: list[RunSpec] = field(default_factory=list)
    clock: datetime = datetime(2026, 1, 1, tzinfo=UTC)

    def invoke(self, killed_after: int | None = None) -> Summary:
        (planner,) = make_plan(load_config()).planners
        folder, issued = planner.study.folder, set()
        self.clock += timedelta(days=1)
        invocation = str(self.clock)
        while True:
            situation = replace(planner.situation(), issued=issued)
            planned = plan_wave(planner.study, planner.policy, situation)
            write_manifest(folder, planned.manifest())
            left = None if killed_after is None else killed_after - len(issued)
            if not (wave := planned.pending()[:left]):
                return summarise(load_results(folder))
            add_records(folder, [self._record(run, invocation, planner.study) for run in wave])
            issued |= {run.name for run in wave}

    def repeats(self, **axes) -> list[int]:
        timed = (spec for spec in self.made if not spec.probe)
        return [spec.repeat for spec in timed if spec.cell == spec.cell.moved(axes)]

    def _record(self, run: PendingRun, invocation: str, study: Study) -> Record:
        spec = replace(run.cell.spec, repeat=run.repeat)
        self.made.append(spec)
        drift = random.Random(spec.repeat).lognormvariate(0, 0.1)
        luck = random.Random(f"{spec.cell.name} {spec.repeat}").lognormvariate(0, self.noise)
        step_s = spec.cell.batch / (self.samples_per_s(spec) * drift * luck)
        started, self.clock = self.clock, self.clock + timedelta(seconds=RUN_S)
        steps = spec.steps_per_epoch
        fields = {
            "spec": spec,
            "supersedes": run.supersedes,
            "started_at": started.isoformat(),
            "ended_at": self.clock.isoformat(),
            "launch": Launch(invocation=invocation),
            "timing": Timing(
                window_steps=[1],
                window_s=[step_s],
                in_turns=study.settings.interleave,
                least_s=study.settings.timed_seconds,
            ),
            "cost": Cost(101_770, 203_264, None, 300.0),
            "history": make_history(3, steps, steps * step_s),
        }
        return replace(make_record(), **fields | self.changes(spec))
