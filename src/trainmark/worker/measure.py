"""One run from start to end: build, warm up, train, and only then look at what ran."""

import math
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from trainmark.records.record import REVISION, Curve, Evidence, History, Record, Timing
from trainmark.spec.job import Job, Stage
from trainmark.spec.paths import RunFolder
from trainmark.spec.run import NO_DATA, RunSpec
from trainmark.spec.world import World
from trainmark.worker import checkpoint
from trainmark.worker.drafts import draft_so_far
from trainmark.worker.loop import TrainingLoop, sample_order
from trainmark.worker.observe.contradictions import contradiction
from trainmark.worker.observe.evidence import (
    cautions,
    with_attention,
    with_profile,
    with_traffic,
)
from trainmark.worker.observe.profile import write_trace
from trainmark.worker.observe.provenance import software_versions
from trainmark.worker.observe.sensors import peak_host_memory_mb
from trainmark.worker.overtime import work_overtime
from trainmark.worker.progress import Progress
from trainmark.worker.suspensions import Suspensions
from trainmark.worker.turns import await_turn, leaving_a_crowded_gpu
from trainmark.worker.workload import Clock, State, Workload

WARMUP_S = 0.1
PROFILED_STEPS, PROFILED_S = 3, 0.2
REPLAYED_STEPS, REPLAY_S = (4, 12), 3.0
_LONGEST_REASON = 400
Seen = TypeVar("Seen")


def measure_run(
    job: Job,
    workload: Workload,
    record: Record,
    world: World,
    clock: Clock = time.perf_counter,
    on_trained: Callable[[Record], None] = lambda _: None,
) -> Record:
    folder, hardware = RunFolder(Path(job.run_dir)), record.machine.hardware
    await_turn(job, world, workload, "load")
    with leaving_a_crowded_gpu(job):
        workload.load()
        initial = workload.snapshot()
        folder.heartbeat.touch()
        timing, step_s = _warm_up(job.spec, workload, folder, clock)
    progress, state = Progress(record.started_at, hardware, timing, revision=REVISION), initial
    if resumed := checkpoint.load_latest(folder, initial, hardware):
        progress, state = resumed
        progress.timing.resumed_at_steps.append(progress.step)
        print(f"Resuming at step {progress.step}.", flush=True)
    progress.time_as(job.interleaved, job.least_timed_s)
    workload.restore(state)

    software = record.machine.software | software_versions() | dict(workload.software)
    has_scores = job.spec.data != NO_DATA
    # The record holds the very lists that the loop fills.
    measured = replace(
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
    loop = TrainingLoop(job, workload, progress, step_s, world, clock)
    keep_draft = partial(draft_so_far, job, world, measured)
    loop.run(keep_draft)
    size = workload.size()
    cost = replace(
        size,
        host_memory_mb=size.host_memory_mb or peak_host_memory_mb(),
        device_memory_mb=loop.sensors.device_memory_mb(),
        energy_j=loop.sensors.energy.energy_j(progress.step),
    )
    on_trained(replace(measured, cost=cost))
    if not loop.diverged:
        work_overtime(loop, keep_draft)
    record = replace(measured, disturbance=loop.sensors.disturbance(), cost=cost)
    if loop.diverged:
        reason = f"The loss was not finite by step {progress.step}; lower the learning rate."
        return replace(record, status="diverged", reason=reason)
    draft_so_far(job, world, record)

    def await_stage(stage: Stage) -> None:
        await_turn(job, world, workload, stage, 1.0, lambda: loop.terminated)

    await_stage("examine")
    return _examine(job, workload, world, initial, progress, record, partial(await_stage, "audit"))


def _some_batches(spec: RunSpec, steps: int) -> np.ndarray:
    order = sample_order(spec, epoch=0)
    return order[np.arange(steps) % len(order)]


def _warm_up(
    spec: RunSpec, workload: Workload, folder: RunFolder, clock: Clock
) -> tuple[Timing, float]:
    """The time of compilation and of warm-up, and an estimate of a step's."""

    def timed(steps: int) -> float:
        seconds = workload.seconds_for(_some_batches(spec, steps), clock)
        folder.heartbeat.touch()
        return workload.largest_on_any_rank([seconds])[0]

    started, suspensions = clock(), Suspensions()
    with workload.compiling():
        timed(1)
    first_s = clock() - started
    steps, warmup_s = 1, timed(1)
    step_s = warmup_s
    wanted = spec.training.warmup_steps or max(2, math.ceil(WARMUP_S / step_s))
    while steps < wanted:
        more = min(wanted - steps, math.ceil(1.0 / step_s))  # a heartbeat each second
        seconds = timed(more)
        steps, warmup_s, step_s = steps + more, warmup_s + seconds, seconds / more
    if workload.largest_on_any_rank([suspensions.seconds_since_last() is not None])[0]:
        return Timing(warmup_steps=steps + 1, suspended_at_steps=[0]), timed(1)
    print(f"Compiled in {first_s:.1f} s and warmed up in {warmup_s:.1f} s.", flush=True)
    return Timing(max(0.0, first_s - step_s), warmup_s, steps), step_s


def _examine(
    job: Job,
    workload: Workload,
    world: World,
    initial: State,
    progress: Progress,
    record: Record,
    await_audit: Callable[[], None],
) -> Record:
    """Profilers slow what follows them, so all of this comes after the clock has stopped."""
    spec, folder, warnings = job.spec, RunFolder(Path(job.run_dir)), []

    def observed(what: str, look: Callable[[], Seen]) -> Seen | None:
        """A finished measurement is worth more than any one piece of evidence about it."""
        folder.heartbeat.touch()
        try:
            return look()
        except Exception as error:
            traceback.print_exc()
            warnings.append(f"{what} could not be observed ({type(error).__name__}); see the log.")
            return None

    evidence = workload.evidence(observed)
    if spec.cell.loop == "tuned":  # `fit` pulls its batches out of our sight
        waited = min(1.0, round(progress.waited_s / progress.training_s, 4))
        evidence = replace(evidence, input_wait_share=waited)
    step_s = workload.largest_on_any_rank([progress.training_s / progress.step])[0]
    steps = PROFILED_STEPS if job.trace else min(PROFILED_STEPS, math.ceil(PROFILED_S / step_s))
    batches = _some_batches(spec, steps)
    profile = observed("What ran", lambda: workload.profile(lambda: workload.seconds_for(batches)))
    if profile:
        evidence = with_profile(evidence, profile, spec, workload.recurrent)
        evidence = with_attention(evidence, profile, workload.attends)
        evidence = with_traffic(evidence, profile, steps, workload.resident_sizes(*batches.shape))
        if job.trace and world.rank == 0:
            observed("The trace", lambda: write_trace(profile, folder.trace))
    reason = _contradiction_on_any_rank(spec, evidence, workload, world)
    ceiling = observed("The matmul rate", workload.matmul_rate) if job.measure_ceiling else None
    await_audit()  # nothing after this reads a clock
    fingerprint = observed("The gradients", lambda: workload.fingerprint(initial))
    replay = None
    if spec.repeat == 0:  # once a cell, as it builds and compiles the model again
        steps = min(max(math.ceil(REPLAY_S / step_s), REPLAYED_STEPS[0]), REPLAYED_STEPS[1])
        replay = observed(
            "Keras's fit", lambda: workload.replay(initial, _some_batches(spec, steps))
        )
    return replace(
        record,
        status="invalid" if reason else "ok",
        reason=reason,
        warnings=[*workload.warnings, *warnings, *cautions(spec, evidence, profile)],
        evidence=evidence,
        fingerprint=fingerprint,
        replay=replay,
        cost=replace(record.cost, ceiling_flops_per_s=ceiling),
    )


def _contradiction_on_any_rank(
    spec: RunSpec, evidence: Evidence, workload: Workload, world: World
) -> str:
    """Each rank sees only its own devices. Its reason travels as numbers, in a row of its own."""
    own = contradiction(spec, evidence) or ""
    if world.size == 1:
        return own
    rows = np.zeros((world.size, _LONGEST_REASON))
    rows[world.rank, : len(own)] = [ord(letter) for letter in own[:_LONGEST_REASON]]
    gathered = np.reshape(workload.largest_on_any_rank(rows.ravel().tolist()), rows.shape)
    reasons = ["".join(chr(int(code)) for code in row if code) for row in gathered]
    return next((f"Rank {rank}: {reason}" for rank, reason in enumerate(reasons) if reason), "")
