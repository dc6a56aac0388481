"""`trainmark plan`: what an invocation would do. It writes nothing."""

import json
from collections import Counter
from typing import Any

from trainmark.launch.images.choice import Choice, choose_runtime
from trainmark.launch.images.plan import image_for, stack_of
from trainmark.launch.runtimes.task import Image
from trainmark.machine.software import changes_since
from trainmark.plan.planner import CellPlan
from trainmark.records.read import current
from trainmark.spec.errors import counted
from trainmark.spec.run import left_out_of
from trainmark.study.config import Config
from trainmark.workflow.planning import Plan, make_plan, needs_of


def show_plan(config: Config, as_json: bool, *, cluster: bool = False) -> None:
    plan = make_plan(config, cluster=cluster)
    done = [cell for study in plan.studies for cell in study.cells if cell.action == "done"]
    choice = plan.choice or choose_runtime(config, needs_of(done), cluster=cluster)
    software = _SoftwareNow(config, choice)
    rows: list[dict[str, Any]] = [
        {
            "study": study.study.name,
            **cell.spec.cell.levels,
            "action": cell.action,
            "reason": cell.reason + software.note(cell),
            "cell": cell.spec.cell.name,
            "pending_runs": len(cell.repeats),
        }
        for study in plan.studies
        for cell in study.cells
    ]
    print(json.dumps(rows, indent=2) if as_json else _as_text(plan, choice, rows))


def _as_text(plan: Plan, choice: Choice, rows: list[dict[str, Any]]) -> str:
    # Plain columns, as a rich table takes longer over 10,000 rows than all of the planning.
    lines = [f"Devices: {plan.hardware or 'those that SLURM grants'}", f"Runtime: {choice.why}"]
    width = max(len(row["cell"]) for row in rows)
    for study in (planned.study for planned in plan.studies):
        cells = [row for row in rows if row["study"] == study.name]
        actions = Counter(row["action"] for row in cells)
        runs = sum(row["pending_runs"] for row in cells)
        lines += [
            "",
            f"{study.name}: {counted(len(cells), 'cell')}; {actions['run']} to run "
            f"({counted(runs, 'run')}), {actions['done']} done, {actions['skip']} to skip",
            *(f"  {row['cell']:{width}}  {row['action']:4}  {row['reason']}" for row in cells),
            *(
                f"  {note}"
                for data in {spec.data for spec in study.specs}
                for note in left_out_of(data)
            ),
        ]
    return "\n".join(lines)


class _SoftwareNow:
    def __init__(self, config: Config, choice: Choice) -> None:
        self.config, self.runtime = config, choice.runtime
        self.digests: dict[tuple[str, str], str | None] = {}

    def note(self, cell: CellPlan) -> str:
        """Finished runs are never measured again for an upgrade, so the plan has to say so."""
        changes: list[str] = []
        for record in current(cell.records):
            launch = record.launch
            if record.spec.repeat in cell.repeats or not launch.runtime:
                continue
            if launch.runtime != self.runtime:
                changes.append(f"runtime {launch.runtime}, now {self.runtime}")
            elif self.runtime == "host" and not launch.image_digest:
                changes += changes_since(record.machine.software)
            elif not cell.lack and launch.image_digest != self._digest(cell):
                changes.append("another environment" if self.runtime == "host" else "another image")
        if not changes:
            return ""
        return (
            f" Measured under other software ({'; '.join(dict.fromkeys(changes))}); "
            "remeasure=true measures again."
        )

    def _digest(self, cell: CellPlan) -> str | None:
        key = (cell.spec.cell.device, stack_of(cell.spec))
        if key not in self.digests:
            image = image_for(self.runtime, cell.spec, cell.device, self.config)
            built = image and image.description.exists() and Image.read(image.description)
            self.digests[key] = built.digest if built else None
        return self.digests[key]
