import random

import pytest
from support.made_up_runs import MadeUpRuns

from trainmark.plan.largest_batch import ladder, largest
from trainmark.records.record import Cost
from trainmark.spec.errors import UserError
from trainmark.study.load import load_config
from trainmark.workflow.planning import make_plan

OOM = {"status": "oom", "reason": "Out of memory."}
CAPPED = {"kind": "cpu", "memory_mb": 500}


def up_to(most):
    return MadeUpRuns(lambda spec: spec.cell.batch, lambda s: OOM if s.cell.batch > most(s) else {})


def batches(summary):
    return [(row.of.cell.batch, row.of.status) for row in summary.rows]


@pytest.mark.parametrize("unit", [1, 6])
def test_it_comes_within_an_eighth_of_any_limit_in_few_probes(unit):
    sizes = ladder(unit, 50_000)
    for limit in range(unit, 60_000, 97):
        tried = set()

        def fits(size, tried=tried, limit=limit):
            tried.add(size)
            return size <= limit

        found = largest(sizes, fits, fits)
        assert found % unit == 0
        assert min(limit, 50_000) / 1.125 - unit < found <= min(limit, 50_000)
        assert len(tried) <= 7


def test_a_batch_that_starts_but_does_not_last_an_epoch_is_not_taken(study):
    study({"batch": "max"}, epochs=None, steps=3)
    runs = up_to(lambda spec: 40 if spec.training.epochs else 100)
    assert batches(runs.invoke()) == [(32, "ok")]


def test_probes_come_first_and_stay_out_of_the_tables(study):
    study({"batch": [32, "max"]}, baseline={"batch": 32}, repeats=2)
    runs = up_to(lambda spec: 500)
    summary = runs.invoke()
    assert batches(summary) == [(32, "ok"), (384, "ok")]
    assert summary.rows[1].speedup.ratio.value == pytest.approx(12, rel=0.03)
    probes = len(runs.made) - 4
    assert [spec.probe for spec in runs.made] == [True] * probes + [False] * 4
    assert summary.results.notes == [
        f"Records of probes for the largest batch are kept under runs/ and left out of the "
        f"tables: {probes}."
    ]
    runs.invoke()
    assert len(runs.made) == probes + 4


def test_each_cell_has_its_own_and_is_compared_with_the_largest_of_its_baseline(study):
    devices = {"one": CAPPED, "three": CAPPED | {"replicas": 3}}
    study({"batch": "max", "device": list(devices)}, devices, baseline={"device": "one"})
    summary = up_to(lambda spec: {"one": 100, "three": 1000}[spec.cell.device]).invoke()
    assert batches(summary) == [(76, "ok"), (768, "ok")]
    assert summary.rows[1].speedup.over is summary.rows[0].of


def test_a_batch_that_fails_in_a_timed_run_gives_way_to_the_next(study):
    study({"batch": "max"})
    assert batches(up_to(lambda spec: 128 if spec.probe else 95).invoke()) == [(92, "ok")]


@pytest.mark.parametrize("seed", range(5))
def test_it_leaves_room_for_peaks_that_vary_between_processes(study, seed):
    study({"batch": "max"}, repeats=8)
    luck = random.Random(seed)
    runs = up_to(lambda spec: 1000 / luck.uniform(1, 1.25))
    ((batch, status),) = batches(runs.invoke())
    assert (status, 500 < batch <= 800) == ("ok", True)
    assert [spec.cell.batch for spec in runs.made if not spec.probe] == [batch] * 8


@pytest.mark.parametrize(("peak_mb", "batch"), [(300, 3000), (490, 2304)])
def test_a_whole_dataset_that_only_just_fits_is_not_taken(study, peak_mb, batch):
    study({"batch": "max"})
    runs = MadeUpRuns(changes=lambda spec: {"cost": Cost(host_memory_mb=peak_mb)})
    assert batches(runs.invoke()) == [(batch, "ok")]


def test_it_ends_at_the_training_samples_and_merges_with_a_batch_that_is_listed(study):
    study({"batch": "max"})
    (spec,) = make_plan(load_config()).studies[0].study.specs
    study({"batch": [spec.data.train_samples, "max"]})
    assert batches(MadeUpRuns().invoke()) == [(spec.data.train_samples, "ok")]


@pytest.mark.parametrize(("status", "batch"), [("diverged", 96), ("invalid", 3000)])
def test_a_batch_that_diverges_does_not_train_but_one_that_is_invalid_does(study, status, batch):
    study({"batch": "max"})
    runs = MadeUpRuns(changes=lambda spec: {"status": status} if spec.cell.batch > 100 else {})
    assert batches(runs.invoke())[0][0] == batch


def test_if_nothing_fits_the_table_says_so(study):
    study({"batch": "max"})
    assert batches(up_to(lambda spec: 0).invoke()) == [(1, "oom")]


def test_what_a_probe_finds_unsupported_is_not_probed_again(study):
    study({"batch": "max"})
    runs = MadeUpRuns(changes=lambda spec: {"status": "unsupported", "reason": "No kernel."})
    (row,) = runs.invoke().rows
    assert (row.of.status, row.of.reason, len(runs.made)) == ("unsupported", "No kernel.", 1)


def test_it_combines_with_automatic_repeats(study):
    study({"batch": [32, "max"]}, baseline={"batch": "max"}, repeats="auto")
    assert [row.verdict for row in up_to(lambda spec: 500).invoke().rows] == ["slower", "baseline"]


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ({"kind": "cpu"}, "Give device 'cpu' a memory_mb"),
        (CAPPED | {"memory_mb": 10**9}, "Lower memory_mb"),
        (CAPPED | {"replicas": 100_000}, "needs a batch of 100000 or more"),
    ],
)
def test_a_probe_that_could_not_work_or_could_fill_the_host_is_refused(study, device, message):
    study({"batch": "max"}, {"cpu": device})
    with pytest.raises(UserError, match=message):
        make_plan(load_config())
