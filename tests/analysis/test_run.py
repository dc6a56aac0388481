from dataclasses import replace

import pytest
from support.records import make_history, make_imported, make_record

from trainmark.analysis.run import measure
from trainmark.records.record import Cost, Curve, Timing


def with_history(**columns):
    record = make_record()
    return replace(record, history=replace(record.history, **columns))


def test_the_step_time_is_all_timed_seconds_over_all_timed_steps():
    run = measure(make_record(timing=Timing(window_steps=[10, 20, 10], window_s=[0.1, 0.4, 9.0])))
    assert (run.step_ms, run.samples_per_s) == pytest.approx((9500 / 40, 32 * 40 / 9.5))
    assert run.step_ms_median == pytest.approx(20)


def test_only_whole_epochs_have_an_epoch_time():
    assert measure(with_history(steps=[128, 128, 5], epoch_s=[2.0, 4.0, 0.1])).epoch_s == 3
    assert measure(make_record(history=make_history(1, 20, 1.0))).epoch_s is None


def test_an_imported_first_epoch_that_compiles_is_left_out_of_the_epoch_time():
    run = measure(make_imported([90.0, 10.0, 12.0]))
    assert (run.epoch_s, run.step_ms, run.samples_per_s) == (11, None, None)
    assert measure(make_imported([90.0])).epoch_s is None


def test_the_train_loss_of_counted_steps_is_the_mean_of_their_last_fifth():
    # Steps 81 to 100: ten at a loss of 3, then five at 1 and five at 2.
    curve = Curve([50, 90, 95, 100], [None, 3.0, 1.0, 2.0])
    assert measure(make_record(curve=curve)).train_loss == pytest.approx(2.25)
    assert measure(make_record(curve=Curve([5, 10], [1.0, None]))).train_loss is None


@pytest.mark.parametrize(
    ("target", "seconds", "reached"), [(0.7, 3, True), (0.9, None, False), (None, None, None)]
)
def test_the_time_to_target_ends_with_the_first_epoch_that_reaches_it(target, seconds, reached):
    run = measure(with_history(epoch_s=[1.0, 2.0, 4.0], val_accuracy=[0.5, 0.7, 0.6]), target)
    assert (run.time_to_target_s, run.reached_target) == (seconds, reached)
    assert run.accuracy == 0.6


def test_without_a_test_split_there_is_no_accuracy_and_no_target_to_miss():
    run = measure(with_history(val_loss=[None] * 3, val_accuracy=[None] * 3), 0.7)
    assert (run.loss, run.accuracy, run.reached_target) == (None, None, None)


def test_a_gpu_runs_memory_is_never_its_hosts():
    assert measure(make_record(device="gpu", cost=Cost(host_memory_mb=9))).peak_memory_mb is None
    assert measure(make_record(cost=Cost(host_memory_mb=9))).peak_memory_mb == 9
