"""What follows from a trace, with no PyTorch. The trace is of a made-up model of four blocks."""

from pathlib import Path

import pytest
from support.made_up_runs import MadeUpRuns
from support.workflows import Workdir

from trainmark.machine.cards import CARDS, card_named, card_of
from trainmark.plan.resolve import resolve_studies
from trainmark.records.record import Cost, Machine
from trainmark.report.outputs import render
from trainmark.spec.errors import UserError
from trainmark.spec.step_trace import ROOT, Op, Segment, StepTrace, Unit
from trainmark.study.load import load_config
from trainmark.tools.forecast import view
from trainmark.tools.forecast.cells import forecast_studies
from trainmark.tools.forecast.page import write_forecast
from trainmark.tools.forecast.tracer import micro_batch

GB = 10**9
A100 = {"kind": "gpu", "card": "A100-SXM4-80GB"}


class FourBlocks:
    """A block has 1 GB of weights, and keeps 0.1 GB for each sample."""

    def __init__(self, block=GB):
        self.block = block

    def prepare(self, study, spec):
        pass

    def trace(self, study, spec, kernels):
        rows, block = micro_batch(spec), self.block
        kept = rows * GB // 10
        held = [kept if spec.cell.checkpointing else kept * unit for unit in range(5)]
        segments = [Segment("forward", unit, held[unit]) for unit in (1, 2, 3, 4)]
        segments += [Segment("backward", unit, held[unit], block, unit) for unit in (4, 3, 2, 1)]
        segments += [Segment("update", ROOT, 0)]
        ops = [Op(phase, "matmul", 4, rows * 10**12, GB, True) for phase in ("forward", "backward")]
        units = [Unit(0, 0), *[Unit(block, block)] * 4]
        return StepTrace(units, segments, ops, 0, 8 * block, block, block, None, 784)


@pytest.fixture
def answer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def of(devices, tracer=None, labels=None, **axes):
        grid = {"network": "mlp", "device": list(devices), "framework": "torch", "batch": 8} | axes
        Workdir(tmp_path).configure({"grid": grid, "labels": labels or {}}, devices=devices)
        studies = resolve_studies(load_config(), weights=False)
        return view.Answer(studies[0], forecast_studies(studies, tracer or FourBlocks())[0])

    return of


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("a100 sxm 80 GB", "NVIDIA A100-SXM4-80GB"),
        ("H100-SXM5-80GB", "NVIDIA H100 80GB HBM3"),
        ("H200", "NVIDIA H200"),
        ("A10", "NVIDIA A10"),
        ("rtx4090", "NVIDIA GeForce RTX 4090"),
        ("mi300x", "AMD Instinct MI300X"),
        ("T4", "Tesla T4"),
    ],
)
def test_enough_of_a_name_tells_the_card(typed, name):
    assert card_named(typed).name == name


def test_a_name_that_does_not_tell_is_refused(answer):
    with pytest.raises(UserError, match="may be NVIDIA A100-SXM4-80GB or NVIDIA A100 80GB PCIe"):
        answer({"one": {"kind": "gpu", "card": "A100 80GB"}})
    with pytest.raises(UserError, match="no card 'L40'"):
        card_named("L40")
    assert all(card_of(card.name) == card for card in CARDS)
    assert card_of("NVIDIA A100-SXM4-80GB MIG 1g.10gb") is None


def test_gradients_grow_unless_they_stay_and_fsdp_shares_the_state(answer):
    devices = {"one": A100, "four": A100 | {"replicas": 4}}
    cells = answer(devices, batch=None, replica_batch=20, strategy=["auto", "fsdp"]).cells
    alone, _, ddp, fsdp = (cell.memory for cell in cells)
    assert (alone.total, alone.gradients) == ((4 + 8 + 8) * GB, 0)
    assert (ddp.total, ddp.gradients) == ((4 + 4 + 8 + 8) * GB, 4 * GB)
    # A quarter of the weights and two blocks in flight; a block's gradients, and their copy.
    assert (fsdp.weights, fsdp.gradients, fsdp.optimizer) == ((1 + 2) * GB, 2 * GB, 2 * GB)


def test_fits_allows_for_the_driver_and_for_fragmentation(answer):
    cells = answer({"one": A100}, batch=[150, 170, 183]).cells
    assert [cell.memory.total for cell in cells] == [72 * GB, 80 * GB, 85.2 * GB]
    assert [cell.fits for cell in cells] == ["yes", "tight", "no"]


def test_the_fewest_changes_are_offered_and_each_makes_it_fit(answer):
    (cell,) = answer({"one": A100}, batch=400).cells
    assert [each.changes for each in cell.remedies] == [["accumulate: 4"], ["checkpointing: true"]]
    assert answer({"one": A100}, batch=400, accumulate=[2, 4]).cells[0].fits == "no"
    assert answer({"one": A100}, batch=400, accumulate=4).cells[0].fits == "yes"
    assert answer({"one": A100}, batch=400, checkpointing=True).cells[0].fits == "yes"


def test_what_no_setting_can_fit_gets_more_cards(answer):
    (cell,) = answer({"one": A100}, FourBlocks(8 * GB)).cells
    assert cell.remedies[0].changes == ["replicas: 4", "strategy: fsdp", "replica_batch: 8"]


def test_the_fastest_and_the_cheapest_are_among_those_that_fit(answer):
    devices = {
        "a100": A100 | {"price_per_hour": 1},
        "h100": {"kind": "gpu", "card": "H100 SXM", "price_per_hour": 9},
        "l4": {"kind": "gpu", "card": "L4", "price_per_hour": 0.01},
    }
    said = list(view.conclusions(answer(devices, batch=100)))
    assert said[0] == "2 of 3 cells fit."
    assert said[1].startswith("Fastest that fits: h100,")
    assert said[2].startswith("Cheapest that fits: a100,")


def test_slow_links_cost_time(answer):
    nodes = A100 | {"replicas": 4, "nodes": 2}
    devices = {"one": A100 | {"replicas": 8}, "two": nodes}
    devices["slow"] = nodes | {"network_gbit_per_s": 10}
    one, two, slow = answer(devices, strategy="fsdp", batch=64).cells
    assert one.step_ms < two.step_ms < slow.step_ms
    assert slow.limited_by == "communication"
    assert ["Gbit/s" in str(cell.assumptions) for cell in (one, two, slow)] == [False, True, False]


def on(hardware, **changes):
    return {"machine": Machine(hardware), "cost": Cost(device_memory_mb=15000.0)} | changes


@pytest.fixture
def has_a_gpu(monkeypatch):
    monkeypatch.setattr("trainmark.workflow.planning.StudyPlanner.lack", lambda *_: None)


def test_measured_cells_scale_the_others_and_stand_beside_their_forecasts(answer, has_a_gpu):
    before = answer({"one": A100}, batch=8)
    write_forecast(before)
    rate = before.cells[0].samples_per_s / 2
    row = MadeUpRuns(lambda _: rate, lambda _: on("NVIDIA A100-SXM4-80GB")).invoke().rows[0]
    render(before.study.folder)
    page = before.study.folder.report.read_text()
    assert "Forecast and measurement" in page
    assert "forecast" not in (before.study.folder.tables / "summary.csv").read_text().lower()
    measured, other = answer({"one": A100}, batch=[8, 16]).cells
    assert measured.step_ms == before.cells[0].step_ms
    assert other.scaled_by == pytest.approx(row.step_ms.value / measured.step_ms)
    assert other.scaled_from == [measured.cell.name]


def test_a_run_on_another_card_neither_scales_nor_stands_beside_it(answer, has_a_gpu):
    write_forecast(before := answer({"one": A100}, batch=8))
    MadeUpRuns(changes=lambda _: on("NVIDIA L4")).invoke()
    render(before.study.folder)
    assert "Forecast and measurement" not in before.study.folder.report.read_text()
    assert [cell.scaled_by for cell in answer({"one": A100}, batch=[8, 16]).cells] == [1, 1]


@pytest.mark.parametrize("limit", [20, 150, 170, 1000])
def test_probes_start_from_the_forecast_and_find_what_they_would_without(answer, has_a_gpu, limit):
    def searched():
        oom = {"status": "oom", "reason": "Out of memory."}
        runs = MadeUpRuns(changes=lambda spec: oom if spec.cell.batch > limit else {})
        found = runs.invoke().rows[0].of.cell.batch
        return found, [spec.cell.batch for spec in runs.made if spec.probe]

    forecast = answer({"one": A100}, batch="max")
    assert forecast.cells[0].cell.batch == 144
    plain, _ = searched()
    write_forecast(forecast)
    assert searched() == (plain, [])
    forecast.study.folder.runs.rename("earlier-runs")
    found, probes = searched()
    assert (found, probes[0]) == (plain, 144)
    assert len(probes) <= (4 if abs(limit - 144) < 30 else 10)


def test_a_label_stays_text_in_the_page(answer):
    found = answer({"one": A100, "two": A100}, labels={"one": "<b>$x^</b>"})
    write_forecast(found)
    page = Path(found.study.folder.forecast, "report.html").read_text()
    assert "&lt;b&gt;$x^" in page
    assert "nothing was measured" in page
