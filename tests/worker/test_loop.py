"""The measuring loop, with a workload that has no framework and a clock that only it moves."""

import math
import signal
from dataclasses import replace
from itertools import chain, product, repeat

import numpy as np
import pytest

from trainmark.analysis.run import measure
from trainmark.job import Job
from trainmark.machine.gpus import Gpus
from trainmark.paths import RunFolder
from trainmark.records.read import readable_draft
from trainmark.records.record import CUT_OFF, Evidence, Record
from trainmark.records.timing_method import is_timed_as_asked
from trainmark.spec.cell import Cell
from trainmark.spec.run import DataSpec, Optimizer, RunSpec, Shape, Training
from trainmark.spec.world import World
from trainmark.worker import timer
from trainmark.worker.loop import measure_run
from trainmark.worker.outcomes import Interrupted
from trainmark.worker.pacer import Pacer
from trainmark.worker.workload import Workload

COMPILE_S, STEP_S, EVALUATION_S = 7.0, 0.125, 100.0


class Killed(BaseException):
    pass


class Countdown(Workload):
    """Its loss is 1 / the steps that it has taken."""

    def __init__(self, dies_at=None):
        self.now, self.steps, self.compiled, self.dies_at = 0.0, 0, False, dies_at

    def load(self): ...

    def set_learning_rate(self, rate): ...

    def train(self, windows, on_window, clock):
        for window in windows:
            if self.steps == self.dies_at:
                raise Killed
            started, numbers = clock(), self.steps + 1 + np.arange(len(window))
            self.now += len(window) * STEP_S + (0 if self.compiled else COMPILE_S)
            self.steps, self.compiled = numbers[-1], True
            if not on_window(np.c_[1 / numbers, 0 * numbers], clock() - started):
                return

    def evaluate(self, windows):
        self.now += EVALUATION_S
        return (np.array([0.5 * (row >= 0).sum(), 0]) for window in windows for row in window)

    def snapshot(self):
        return [np.array(self.steps)]

    def restore(self, state):
        self.steps = int(state[0])


@pytest.fixture
def job(tmp_path):
    data = DataSpec("none", "0", (1,), 0, train_samples=80, test_samples=15)
    spec = RunSpec(Cell("own", "cpu", 10), Shape("cpu"), data, Training(epochs=3))
    before = signal.getsignal(signal.SIGTERM)
    yield Job(spec, data_dir="", run_dir=str(tmp_path))
    signal.signal(signal.SIGTERM, before)


def measured(job, workload, world=World()):  # noqa: B008
    record = Record(status="ok", spec=job.spec)
    return measure_run(job, workload, record, world, clock=lambda: workload.now)


def test_only_the_steps_are_timed_and_warming_up_leaves_no_trace_in_the_weights(job):
    record = measured(job, Countdown())
    assert (record.status, record.timing.compile_s) == ("ok", COMPILE_S)
    assert (sum(record.timing.window_steps), sum(record.timing.window_s)) == (24, 24 * STEP_S)
    assert record.history.epoch_s == [8 * STEP_S] * 3
    assert record.history.loss[0] == pytest.approx(np.mean(1 / np.arange(1, 9)))
    assert record.history.val_loss == [0.5] * 3


def test_a_run_in_seconds_ends_with_the_window_that_reaches_them(job):
    job = replace(job, spec=replace(job.spec, training=Training(seconds=1.4)))
    assert sum(measured(job, Countdown()).timing.window_s) == 1.5


def test_a_short_run_is_timed_for_longer_and_nothing_else_of_it_changes(job):
    plain, workload = measured(job, plain_workload := Countdown()), Countdown()
    longer = measured(replace(job, least_timed_s=10), workload)
    assert (sum(longer.timing.window_steps), sum(longer.timing.window_s)) == (80, 10)
    assert (longer.history, longer.curve) == (plain.history, plain.curve)
    assert (measure(longer).train_s, measure(longer).samples) == (3, 240)
    assert workload.steps == plain_workload.steps
    long_enough = measured(replace(job, least_timed_s=3), Countdown())
    assert long_enough.timing == replace(plain.timing, least_s=3)


def test_energy_is_that_of_the_training_without_evaluation_or_further_steps(job, monkeypatch):
    workload, watts = Countdown(), 200
    monkeypatch.setattr(Gpus, "energy_j", lambda _: watts * workload.now)
    record = measured(replace(job, least_timed_s=10), workload)
    assert record.cost.energy_j == watts * 24 * STEP_S


def test_a_run_killed_in_its_further_steps_resumes_from_its_training(job):
    job = replace(job, least_timed_s=10, checkpoint_s=0.1)
    with pytest.raises(Killed):
        measured(job, Countdown(dies_at=40))
    resumed = measured(job, Countdown())
    assert (resumed.timing.resumed_at_steps, resumed.history.steps) == ([22], [8] * 3)
    assert sum(resumed.timing.window_s) == 10


def test_a_run_told_to_stop_in_its_further_steps_is_still_stored(job):
    class Stopped(Countdown):
        def train(self, *given):
            if self.steps == 32:
                signal.raise_signal(signal.SIGTERM)
            super().train(*given)

    record = measured(replace(job, least_timed_s=10), Stopped())
    assert (record.status, sum(record.timing.window_steps)) == ("ok", 34)
    assert not is_timed_as_asked(record, interleave=False, least_s=10)


def test_a_run_killed_before_its_first_checkpoint_leaves_what_it_had_timed(job, tmp_path):
    with pytest.raises(Killed):
        measured(replace(job, checkpoint_s=1e9), Countdown(dies_at=20))
    draft = readable_draft(RunFolder(tmp_path))
    assert RunFolder(tmp_path).checkpoints() == []
    assert (draft.status, draft.reason) == ("failed", CUT_OFF)
    assert draft.history.epoch_s == [8 * STEP_S] * 2


def test_a_run_killed_after_a_checkpoint_goes_on_from_it(job):
    job = replace(job, checkpoint_s=0.1)
    with pytest.raises(Killed):
        measured(job, Countdown(dies_at=20))
    resumed = measured(job, Countdown())
    assert (resumed.timing.resumed_at_steps, sum(resumed.timing.window_steps)) == ([20], 24)
    assert resumed.history.loss[2] == pytest.approx(np.mean(1 / np.arange(17, 25)))


def test_a_contradiction_that_only_another_rank_sees_makes_the_run_invalid(job):
    gathered = []

    class Rank(Countdown):
        is_examined = False

        def profile(self, work):
            self.is_examined = True

        def largest_on_any_rank(self, values):
            if len(values) == 2 and self.is_examined:
                gathered.append(values)
                return np.max(gathered, axis=0).tolist()
            return values

    class Astray(Rank):
        def evidence(self, observed):
            return Evidence(replicas_agree=False)

    peers = ["a:1", "b:1"]
    assert measured(job, Rank(), World(0, peers=peers)).status == "ok"
    measured(job, Astray(), World(1, peers=peers))
    chief = measured(job, Rank(), World(0, peers=peers))
    assert (chief.status, chief.reason[:7]) == ("invalid", "Rank 1:")
    assert "replicas" in chief.reason


class Pausing(Countdown):
    """It loses 30 s in the window of its 12th step, to `pause`."""

    def __init__(self, pause):
        super().__init__()
        self.pause = pause

    def train(self, windows, on_window, clock):
        def after(scores, seconds):
            if self.steps != 12:
                return on_window(scores, seconds)
            self.pause()
            return on_window(scores, seconds + 30)

        super().train(windows, after, clock)


def test_a_stall_is_part_of_the_step_time_and_not_of_its_median(job):
    run = measure(measured(job, Pausing(lambda: None)))
    assert (run.step_ms, run.step_ms_median) == (1000 * (STEP_S + 30 / 24), 1000 * STEP_S)
    assert run.samples_per_s == 10 * 24 / (24 * STEP_S + 30)
    assert run.record.timing.suspended_at_steps == []


@pytest.mark.parametrize("cause", ["SIGSTOP", "sleep"])
def test_the_time_of_a_suspension_is_in_no_timing(job, monkeypatch, cause):
    def pause():
        if cause == "SIGSTOP":
            signal.raise_signal(signal.SIGCONT)
        else:
            monkeypatch.setattr(timer, "_asleep_s", lambda real=timer._asleep_s: real() + 30)

    run = measure(measured(job, Pausing(pause)))
    assert (run.step_ms, run.train_s) == (1000 * STEP_S, 24 * STEP_S)
    assert run.record.timing.suspended_at_steps == [10]
    assert sum(run.record.timing.window_steps) == 22


@pytest.mark.parametrize("test_samples", [0, 15])
def test_epochs_of_two_quick_steps_make_windows_long_enough_to_time(job, monkeypatch, test_samples):
    monkeypatch.setitem(globals(), "STEP_S", 2**-10)
    data = replace(job.spec.data, train_samples=20, test_samples=test_samples)
    training = Training(Optimizer(drop_after=(100,)), epochs=500)
    record = measured(
        replace(job, spec=replace(job.spec, data=data, training=training)), Countdown()
    )
    assert min(record.timing.window_s[:-1]) >= 0.1
    assert (sum(record.timing.window_steps), record.history.steps) == (1000, [2] * 500)
    assert record.history.epoch_s == pytest.approx([2 * STEP_S] * 500)
    assert record.history.loss == pytest.approx(
        [(1 / n + 1 / (n + 1)) / 2 for n in range(1, 1000, 2)]
    )
    assert record.history.learning_rate == pytest.approx([0.01] * 100 + [0.001] * 400)


class Dispatching(Countdown):
    """Its steps take 2 ms, or `cold` times that while it warms up, and each window 3 ms more."""

    def __init__(self, cold=1, dies_at=math.inf):
        super().__init__()
        self.step_s, self.last_step = 0.002 * cold, dies_at

    def restore(self, state):
        super().restore(state)
        self.step_s = 0.002

    def train(self, windows, on_window, clock):
        for window in windows:
            if self.steps >= self.last_step:
                raise Killed
            started, numbers = clock(), self.steps + 1 + np.arange(len(window))
            self.now, self.steps = self.now + 0.003 + len(window) * self.step_s, numbers[-1]
            if not on_window(np.c_[1 / numbers, 0 * numbers], clock() - started):
                return


def in_turns(job, monkeypatch, epoch_steps, training):
    monkeypatch.setattr(Pacer, "_ask", lambda *_: True)
    data = replace(job.spec.data, train_samples=10 * epoch_steps, test_samples=0)
    return replace(
        job,
        interleaved=True,
        takes_turns=True,
        spec=replace(job.spec, data=data, training=training),
    )


def test_equal_runs_in_turns_get_one_step_time_whatever_their_epochs_and_warm_up(job, monkeypatch):
    step_ms = []
    for epoch_steps, cold in product([3, 11, 14, 26, 40, 93], [0.8, 1, 1.2, 1.5]):
        each = in_turns(job, monkeypatch, epoch_steps, Training(seconds=2))
        step_ms.append(measure(measured(each, Dispatching(cold))).step_ms)
    assert max(step_ms) < 1.02 * min(step_ms)


@pytest.mark.parametrize("again_in_turns", [True, False])
def test_a_run_killed_amid_short_epochs_resumes_with_each_of_them_whole(
    job, monkeypatch, again_in_turns
):
    job = in_turns(replace(job, checkpoint_s=0.01), monkeypatch, 11, Training(epochs=31))
    with pytest.raises(Killed):
        measured(job, Dispatching(dies_at=150))
    resumed = measured(
        replace(job, interleaved=again_in_turns, takes_turns=again_in_turns), Dispatching(cold=20)
    )
    assert resumed.timing.resumed_at_steps[0] % 11
    assert resumed.history.steps == [11] * 31
    assert resumed.timing.in_turns == again_in_turns
    if not again_in_turns:  # the windows that were timed in turns are not mixed in
        assert sum(resumed.timing.window_steps) == 341 - resumed.timing.resumed_at_steps[0]
    assert resumed.history.loss == pytest.approx((1 / np.arange(1, 342)).reshape(31, 11).mean(1))


def test_a_run_alone_in_its_round_is_timed_as_the_rest_of_its_study(job, monkeypatch):
    job = in_turns(job, monkeypatch, 40, Training(seconds=2))
    lone = measured(replace(job, takes_turns=False), Dispatching())
    assert lone.timing == measured(job, Dispatching()).timing


def test_a_window_that_did_not_wait_for_its_turn_is_in_no_timing(job, monkeypatch):
    job, workload = in_turns(job, monkeypatch, 40, Training(seconds=2)), Dispatching()
    calm = measure(measured(job, Dispatching())).step_ms
    grants = chain([True] * 9, [False], repeat(True))

    def ask(*_):
        workload.step_s = 0.002 if (granted := next(grants)) else 0.02
        return granted

    monkeypatch.setattr(Pacer, "_ask", ask)
    assert measure(measured(job, workload)).step_ms == pytest.approx(calm, rel=0.01)


def test_a_run_that_is_stopped_before_its_only_turn_leaves_no_record(job, monkeypatch):
    job = in_turns(job, monkeypatch, 40, Training(steps=5))

    def ask(pacer, wish):
        pacer.must_stop = wish.startswith("train")
        return not pacer.must_stop

    monkeypatch.setattr(Pacer, "_ask", ask)
    with pytest.raises(Interrupted):
        measured(job, Dispatching())


def test_input_that_was_read_during_another_runs_turn_is_used_up_off_the_clock(job, monkeypatch):
    class Streaming(Countdown):
        """Its input takes 10 ms a step, and its reader goes on while it waits."""

        steps_ahead, ready = 64, 0

        def train(self, windows, on_window, clock):
            for window in windows:
                seconds = 0.001 * len(window) + 0.009 * max(0, len(window) - self.ready)
                self.now, self.ready = self.now + seconds, max(0, self.ready - len(window))
                if not on_window(np.ones((len(window), 2)), seconds):
                    return

    job, workload = in_turns(job, monkeypatch, 500, Training(seconds=20)), Streaming()
    monkeypatch.setattr(Pacer, "_ask", lambda *_: not setattr(workload, "ready", 64))
    assert measure(measured(job, workload)).step_ms == pytest.approx(10)


class Drawing(Dispatching):
    """On a GPU that draws 100 W for it, and 400 W for the run that takes the other turns."""

    def __init__(self, period_s):
        super().__init__()
        self.period_s, self.others = period_s, []

    def wait(self, *_):
        self.others.append((self.now, self.now + 1.013))
        self.now += 1.013
        return True

    def counter_j(self):
        seen = self.now // self.period_s * self.period_s
        return 100 * seen + 300 * sum(max(0, min(end, seen) - start) for start, end in self.others)


@pytest.mark.parametrize("period_s", [0.02, 0.1])
def test_a_lagging_counter_does_not_charge_a_run_for_the_others_turns(job, monkeypatch, period_s):
    job, workload = in_turns(job, monkeypatch, 500, Training(seconds=30)), Drawing(period_s)
    monkeypatch.setattr(Pacer, "_ask", workload.wait)
    monkeypatch.setattr(Gpus, "energy_j", lambda _: workload.counter_j())
    record = measured(replace(job, spec=replace(job.spec, shape=Shape("gpu"))), workload)
    assert len(workload.others) > 20
    assert record.cost.energy_j == pytest.approx(100 * measure(record).train_s, rel=0.02)


def test_a_training_too_short_for_the_counter_has_no_energy(job, monkeypatch):
    workload = Drawing(0.1)
    monkeypatch.setattr(Gpus, "energy_j", lambda _: workload.counter_j())
    data = replace(job.spec.data, train_samples=3000)
    job = replace(job, spec=replace(job.spec, data=data, training=Training(epochs=1)))
    assert measured(job, workload).cost.energy_j is None
