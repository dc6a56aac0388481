"""The forecast of each cell of a study."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from statistics import geometric_mean

from trainmark.analysis.forecasts import measured_by_key, ran_on_its_card
from trainmark.analysis.summary import Row
from trainmark.machine.cards import Card, card_of
from trainmark.machine.gpus import find_gpus, idlest
from trainmark.machine.limits import host_memory_bytes, usable_cpus
from trainmark.records.forecast import CellForecast, forecast_key
from trainmark.report.outputs import read_summary
from trainmark.spec.cell import LARGEST
from trainmark.spec.run import RunSpec
from trainmark.spec.step_trace import Kernels
from trainmark.spec.support import unsupported_reason
from trainmark.study.study import Study
from trainmark.tools.forecast import memory, remedies, step_time
from trainmark.tools.forecast.tracer import NoForecast, Tracer

_MOST_PROCESSES, _BYTES_A_PROCESS = 8, 4 * 2**30
_NOT_A_MODULE = {
    "keras": "Only a PyTorch module under `framework: torch` and `loop: tuned` can be forecast.",
    "external": "A script cannot be forecast. Give its model as a `source`.",
    "all-reduce": "It trains nothing.",
}


def forecast_studies(studies: list[Study], tracer: Tracer) -> list[list[CellForecast]]:
    measured = [_measured(study) for study in studies]
    work = []
    for study, rows in zip(studies, measured, strict=True):
        cards = {name: _card_for(study, name, rows) for name in study.devices}
        work.append([(study, spec, cards[spec.cell.device]) for spec in study.specs])
    for study, spec, card in chain(*work):
        if not _obstacle(spec, card):
            tracer.prepare(study, spec)
    room = int(host_memory_bytes() // (2 * _BYTES_A_PROCESS))
    pool = ThreadPoolExecutor(max(1, min(len(usable_cpus()), _MOST_PROCESSES, room)))
    try:
        asked = [[pool.submit(_of_a_cell, *each, tracer) for each in own] for own in work]
        found = [[future.result() for future in own] for own in asked]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return [
        [_with_length(_scaled(cell, cells, rows), study) for cell in cells]
        for study, cells, rows in zip(studies, found, measured, strict=True)
    ]


def _measured(study: Study) -> dict[str, list[Row]]:
    has_runs = any(study.folder.runs.glob("*/*.json"))
    return measured_by_key(read_summary(study.folder).rows) if has_runs else {}


def _card_for(study: Study, name: str, measured: dict[str, list[Row]]) -> Card | None:
    """The one that the profile names, or else the one that it ran on, or would run on here."""
    device = study.devices[name]
    if device.kind != "gpu" or device.card:
        return device.known_card
    rows = (row for alike in measured.values() for row in alike if row.of.cell.device == name)
    seen = {row.of.hardware for row in rows} or {
        gpu.name for gpu in idlest(find_gpus().gpus, 1, device.slurm.gpu_model)
    }
    return card_of(seen.pop()) if len(seen) == 1 else None


def _obstacle(spec: RunSpec, card: Card | None) -> str | None:
    cell, kind = spec.cell, spec.shape.kind
    if reason := unsupported_reason(spec) or _NOT_A_MODULE.get(spec.workload):
        return reason
    if not card and (kind != "cpu" or cell.batch == LARGEST):
        return "Its profile names no card. Add one, such as `card: A100-SXM4-80GB`."
    if cell.jit:
        return "What torch.compile fuses cannot be forecast. The cell without `jit` can."
    is_new = cell.precision in ("tf32", "mixed_bfloat16", "bfloat16")
    if card and is_new and card.is_before_ampere:
        return f"{card.name} has no {cell.precision}."
    return None


def _of_a_cell(study: Study, spec: RunSpec, card: Card | None, tracer: Tracer) -> CellForecast:
    device, key = study.devices[spec.cell.device], forecast_key(spec)
    cell = CellForecast(
        cell=spec.cell, shape=spec.shape, key=key, written_key=key, card=card and card.name
    )
    if reason := _obstacle(spec, card):
        return replace(cell, reason=reason)
    kernels: Kernels = "cpu" if not card else "old-gpu" if card.is_before_ampere else "gpu"
    traced = partial(tracer.trace, study, kernels=kernels)
    try:
        if card and spec.cell.batch == LARGEST:
            spec = remedies.largest_batch(remedies.Sizing(traced, card), spec)
        trace = traced(spec)
    except NoForecast as obstacle:
        return replace(cell, reason=str(obstacle))
    peak = memory.peak_memory(trace, spec)
    cell = replace(
        cell,
        cell=spec.cell,
        key=forecast_key(spec),
        memory=peak,
        tokens=trace.tokens,
        parameters=trace.parameters,
        trainable_parameters=trace.trainable_parameters,
        assumptions=trace.assumptions,
    )
    if not card:
        return replace(cell, reason="A CPU gets only the peak of its tensors, and no time.")
    usable = memory.usable_bytes(trace, spec, card)
    fits = memory.fit_of(peak.total, usable)
    cell = replace(
        cell,
        fits=fits,
        usable_bytes=usable,
        data_bytes=memory.resident_data(trace, spec, card),
        remedies=remedies.remedies(remedies.Sizing(traced, card), spec) if fits == "no" else [],
        price_per_hour=device.price_per_hour,
    )
    if trace.untimed:
        return replace(cell, reason=f"Its time cannot be forecast: {trace.untimed}")
    if not card.tflops(precision := spec.cell.precision):
        return replace(cell, reason=f"Its time needs the card's `tflops` for {precision}.")
    time = step_time.step_time(trace, spec, card, device.network_gbit_per_s)
    assumed = []
    if spec.shape.nodes > 1 and not device.network_gbit_per_s:
        assumed.append(
            f"Nodes are assumed to have {step_time.NETWORK_GBIT_A_CARD} Gbit/s for each card. "
            "`network_gbit_per_s` in the profile sets a node's own."
        )
    if card.name not in step_time.TESTED_CARDS:
        assumed.append("The range of the time is wider, as it was not tested on this card.")
    return replace(
        cell,
        step_ms=1000 * time.seconds,
        range_factor=time.range_factor,
        limited_by=time.limited_by,
        assumptions=[*cell.assumptions, *assumed],
    )


def _scaled(
    cell: CellForecast, cells: list[CellForecast], measured: dict[str, list[Row]]
) -> CellForecast:
    """By how far the nearest measured cells were from their forecasts.

    Never by its own measurement, or the two could not be set side by side.
    """
    ratios = [
        (other, row.step_ms.value / other.step_ms)
        for other in cells
        for row in measured.get(other.key, ())
        if other.key != cell.key and other.step_ms and row.step_ms and row.of.status == "ok"
        if other.limited_by == cell.limited_by or "host" not in (other.limited_by, cell.limited_by)
        if ran_on_its_card(row, other)
    ]
    for same_card, same_network in ((True, True), (True, False), (False, True)):
        near = [
            (other, ratio)
            for other, ratio in ratios
            if (other.card == cell.card, other.cell.network == cell.cell.network)
            == (same_card, same_network)
        ]
        if near and cell.step_ms:
            by = geometric_mean(ratio for _, ratio in near)
            # Where the measured cells disagree with each other, the range must hold them all.
            spread = max(max(ratio / by, by / ratio) for _, ratio in near)
            return replace(
                cell,
                step_ms=by * cell.step_ms,
                range_factor=max(cell.range_factor, spread),
                scaled_by=by,
                scaled_from=[other.cell.name for other, _ in near],
            )
    return cell


def _with_length(cell: CellForecast, study: Study) -> CellForecast:
    """Of one run's steps."""
    if not cell.step_ms or cell.fits == "no":
        return cell
    spec = next(spec for spec in study.specs if forecast_key(spec) == cell.written_key)
    steps = replace(spec, cell=cell.cell).total_steps
    seconds = spec.training.seconds if steps is None else steps * cell.step_ms / 1000
    return replace(cell, hours=seconds and seconds / 3600)
