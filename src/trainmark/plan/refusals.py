"""What a study asks of its policy that cannot be done. It is refused before any run."""

import math

from trainmark.analysis.spending import duration_words, least_s
from trainmark.plan.largest_batch import smallest_batch
from trainmark.plan.planner import CellPlan, StudyPlan
from trainmark.spec.errors import UserError, counted
from trainmark.spec.run import NO_DATA, SAFE_HOST_SHARE, RunSpec
from trainmark.study.study import Study


def check_plan(plan: StudyPlan, host_memory_mb: float | None) -> None:
    """`host_memory_mb` is None on a cluster. Cells that cannot run here are not held against it."""
    able = [cell for cell in plan.cells if cell.action != "skip"]
    try:
        _check_search(plan.study, [cell.spec for cell in able])
        for cell in able:
            if cell.spec.probe:
                _check_probe(cell.spec, host_memory_mb)
        if able and not any(cell.records for cell in able):
            _check_budget(plan.study, able, side_by_side=host_memory_mb is None)
    except UserError as error:
        raise UserError(f"study '{plan.study.name}', {error}") from error


def _check_search(study: Study, specs: list[RunSpec]) -> None:
    settings = study.settings
    has_target = settings.target is not None or settings.target_accuracy is not None
    if settings.search == "time_to_target" and not has_target:
        raise UserError("search: time_to_target needs a target. Add `target` or `target_accuracy`.")
    untested = next((spec for spec in specs if not spec.data.test_samples), None)
    if settings.search in ("time_to_target", "cost") and has_target and untested:
        raise UserError(
            f"search: network '{untested.cell.network}' has no test split, so it cannot reach the "
            "target. Give it a dataset that has one, or search for throughput."
        )
    unpriced = [s.cell.device for s in specs if not study.devices[s.cell.device].price_per_hour]
    if settings.search == "cost" and unpriced:
        raise UserError(f"search: cost needs the price_per_hour of device '{unpriced[0]}'. Add it.")


def _check_probe(spec: RunSpec, host_memory_mb: float | None) -> None:
    shape, device = spec.shape, spec.cell.device
    if spec.workload == "all-reduce":
        raise UserError("grid.batch: the all-reduce trains no batch, so none is the largest.")
    if spec.data != NO_DATA and smallest_batch(spec) > spec.data.train_samples:
        raise UserError(
            f"grid.batch: device '{device}' needs a batch of {smallest_batch(spec)} or more, and "
            f"'{spec.data.name}' has {spec.data.train_samples} training samples."
        )
    if shape.kind != "cpu":
        return
    if not shape.memory_mb:
        raise UserError(
            f"grid.batch: max would fill the memory of the host. Give device '{device}' a "
            "memory_mb, which caps it."
        )
    if host_memory_mb and shape.memory_mb * (shape.replicas or 1) > (
        safe_mb := SAFE_HOST_SHARE * host_memory_mb
    ):
        raise UserError(
            f"grid.batch: max would fill the memory of the host, as device '{device}' may use "
            f"more than {safe_mb:.0f} MB. Lower memory_mb."
        )


def _check_budget(study: Study, cells: list[CellPlan], *, side_by_side: bool) -> None:
    if not (budget := study.settings.budget_minutes):
        return
    each_s = [least_s(cell.spec, study.settings.timed_seconds) for cell in cells]
    if (round_s := max(each_s) if side_by_side else sum(each_s)) > 60 * budget:
        raise UserError(
            f"budget_minutes: {budget:g} is too little. One round of {counted(len(cells), 'cell')} "
            f"needs at least {duration_words(round_s)}. Raise it to "
            f"{math.ceil(round_s / 6) / 10:g} or more, or make the grid smaller."
        )
