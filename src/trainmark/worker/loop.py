"""One run from top to bottom: warm up, take windows, and only then look at what ran."""

import math
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from trainmark.job import Job
from trainmark.records.record import REVISION, Curve, History, Record, Timing
from trainmark.records.write import keep_draft
from trainmark.spec.run import NO_DATA
from trainmark.spec.world import World
from trainmark.worker.examine import examine
from trainmark.worker.observe.provenance import software_versions
from trainmark.worker.observe.sensors import peak_host_memory_mb
from trainmark.worker.outcomes import Interrupted
from trainmark.worker.pacer import Pacer, leaving_a_crowded_gpu
from trainmark.worker.progress import Progress, load_checkpoint
from trainmark.worker.timer import Suspensions, Timer
from trainmark.worker.training import Training, sample_order, some_batches
from trainmark.worker.workload import Clock, Workload

WARMUP_S, LONGEST_WARMUP_S = 0.1, 5.0


def measure_run(
    job: Job,
    workload: Workload,
    record: Record,
    world: World,
    clock: Clock = time.perf_counter,
    on_trained: Callable[[Record], None] = lambda _: None,
) -> Record:
    pacer, hardware = Pacer(job, workload, world), record.machine.hardware
    pacer.wait("load")
    with leaving_a_crowded_gpu(job):
        workload.load()
        initial = workload.snapshot()
        job.run.heartbeat.touch()
        timing, step_s = _warm_up(job, workload, clock)

    progress, state = Progress(record.started_at, hardware, timing, revision=REVISION), initial
    resumed = load_checkpoint(job.run, workload, initial, hardware)
    if resumed and workload.can_resume(resumed[1]):
        progress, state = resumed
        progress.timing.resumed_at_steps.append(progress.step)
        print(f"Resuming at step {progress.step}.", flush=True)
    progress.time_as(job.interleaved, job.least_timed_s)
    workload.restore(state)
    record = _holding(progress, record, workload)

    signal.signal(signal.SIGTERM, lambda *_: setattr(pacer, "must_stop", True))
    draft = partial(keep_draft, job.run, world, record)
    timer = Timer(job, workload, pacer, progress, step_s, clock, draft)
    training = Training(timer, progress, world)
    training.run()
    if pacer.must_stop and not progress.timing.window_s:  # it trained outside its turn
        raise Interrupted
    record = _with_cost(record, timer)
    on_trained(record)
    if not training.diverged and not _time_further(timer):
        # The record says how long it was really timed, so the planner has it measured again.
        record = replace(record, timing=replace(record.timing, least_s=timer.seconds))
    record = replace(record, disturbance=timer.sensors.disturbance())
    if training.diverged:
        what = "weights were" if job.spec.network.command else "loss was"
        reason = f"The {what} not finite by step {progress.step}; lower the learning rate."
        return replace(record, status="diverged", reason=reason)

    keep_draft(job.run, world, record)
    return examine(job, workload, world, pacer, initial, progress, record)


def _warm_up(job: Job, workload: Workload, clock: Clock) -> tuple[Timing, float]:
    """The time of compilation and of warm-up, and an estimate of a step's."""

    def timed(steps: int) -> float:
        seconds = workload.seconds_for(some_batches(job.spec, steps), clock)
        job.run.heartbeat.touch()
        return workload.largest_on_any_rank([seconds])[0]

    started, suspensions = clock(), Suspensions()
    if (first_s := workload.first_step_s) is None:
        with workload.compiling():
            timed(1)
        first_s = clock() - started
    steps, warmup_s = 1, timed(1)
    step_s = warmup_s
    wanted = job.spec.training.warmup_steps or max(
        workload.warmup_steps, math.ceil(WARMUP_S / step_s)
    )
    least = job.spec.training.warmup_steps or 2
    while steps < least or (steps < wanted and warmup_s < LONGEST_WARMUP_S):
        more = min(wanted - steps, math.ceil(1.0 / step_s))  # a heartbeat each second
        seconds = timed(more)
        steps, warmup_s, step_s = steps + more, warmup_s + seconds, seconds / more
    if workload.largest_on_any_rank([suspensions.seconds_since_last() is not None])[0]:
        return Timing(warmup_steps=steps + 1, suspended_at_steps=[0]), timed(1)
    said = f"Compiled in {first_s:.1f} s and warmed" if first_s else "Warmed"
    print(f"{said} up in {warmup_s:.1f} s.", flush=True)
    return Timing(max(0.0, first_s - step_s) if first_s else None, warmup_s, steps), step_s


def _holding(progress: Progress, record: Record, workload: Workload) -> Record:
    """The record holds the very lists that the loop fills, so a draft of it is always current."""
    software = record.machine.software | software_versions() | dict(workload.software)
    has_scores = record.spec.data != NO_DATA
    return replace(
        record,
        started_at=progress.started_at,
        warnings=list(workload.warnings),
        machine=replace(record.machine, software=software),
        revision=progress.revision,
        metric_name=workload.metric_name,
        timing=progress.timing,
        history=progress.history if has_scores else History(),
        curve=progress.curve if has_scores else Curve(),
    )


def _with_cost(record: Record, timer: Timer) -> Record:
    size = timer.workload.size()
    cost = replace(
        size,
        host_memory_mb=size.host_memory_mb or peak_host_memory_mb(),
        device_memory_mb=timer.sensors.device_memory_mb(),
        energy_j=timer.sensors.energy.energy_j(timer.steps),
    )
    return replace(record, cost=cost)


def _time_further(timer: Timer) -> bool:
    """After a training that was too short to time well. These steps add only to its windows.

    It is false if SIGTERM cut them short.
    """
    spec, least_s = timer.job.spec, timer.job.least_timed_s
    workload, pacer = timer.workload, timer.pacer
    if not least_s or timer.agreed(timer.seconds >= least_s)[0]:
        return True
    state, epoch, goes_on = workload.snapshot(), 0, True

    def on_steps(scores: np.ndarray, seconds: float) -> bool:
        nonlocal goes_on
        is_over = any(timer.agreed(timer.seconds >= least_s, pacer.must_stop))
        goes_on = not is_over and bool(np.isfinite(scores[:, 0]).all())
        return goes_on

    with suppress(Interrupted):  # the training is whole, so the run is still examined and stored
        while goes_on and not workload.has_ended:
            pacer.resize(least_s, workload.largest_on_any_rank([timer.step_s])[0])
            epochs = range(epoch + 1, epoch + 1 + pacer.epochs_at_once(spec.steps_per_epoch))
            timer.take(np.concatenate([sample_order(spec, each) for each in epochs]), on_steps)
            epoch = epochs[-1]
    workload.restore(state)
    return timer.seconds >= least_s or not pacer.must_stop
