"""One run from start to end: build, warm up, train, and only then look at what ran."""

import math
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import keras
import numpy as np

from trainmark.errors import UserError
from trainmark.paths import RunFolder
from trainmark.records.record import Cost, Evidence, Record, Timing
from trainmark.study.job import Job
from trainmark.study.spec import RunSpec
from trainmark.worker import checkpoint
from trainmark.worker.audit import take_fingerprint
from trainmark.worker.cluster import rank
from trainmark.worker.engines.base import Engine
from trainmark.worker.evidence import contradiction, with_profile, with_traffic
from trainmark.worker.feed import Feed, Split
from trainmark.worker.loop import Loop, sample_order
from trainmark.worker.models import every_layer
from trainmark.worker.profile import write_trace
from trainmark.worker.progress import Progress
from trainmark.worker.sensors import peak_host_memory_mb
from trainmark.worker.steppers import Stepper, make_stepper, run_once
from trainmark.worker.task import Task, build_task

WARMUP_S = 0.1
DATA_SHARE_OF_MEMORY = 0.25
PROFILED_STEPS, PROFILED_S = 3, 0.2
Seen = TypeVar("Seen")


def measure(job: Job, engine: Engine, record: Record) -> Record:
    spec, folder = job.spec, RunFolder(Path(job.run_dir))
    if spec.cell.batch % engine.replicas:  # a TPU's cores are not known until now
        raise UserError(f"Batch {spec.cell.batch} does not divide by {engine.replicas} replicas.")
    feed, test_feed = _load_data(job, engine)
    with engine.scope():
        task = build_task(spec, job.source, np.array(feed.split.x[:2]))
    initial = engine.snapshot(task)
    folder.heartbeat.touch()

    stepper = make_stepper(spec.cell, engine, task)
    timing, step_s = _warm_up(spec, engine, stepper, feed, folder)
    progress, state = Progress(record.started_at, record.machine.hardware, timing), initial
    if resumed := checkpoint.load_latest(folder, initial, record.machine.hardware):
        progress, state = resumed
        progress.timing.resumed_at_steps.append(progress.step)
        print(f"Resuming at step {progress.step}.", flush=True)
    engine.restore(task, state)

    loop = Loop(job, engine, task, progress, step_s)
    loop.train(stepper, feed, test_feed)
    record = replace(
        record,
        started_at=progress.started_at,
        timing=progress.timing,
        history=progress.history,
        curve=progress.curve,
        disturbance=loop.sensors.disturbance(),
        cost=Cost(
            parameters=int(task.model.count_params()),
            forward_flops=task.forward_flops,
            host_memory_mb=peak_host_memory_mb(),
            device_memory_mb=loop.sensors.device_memory_mb(),
            energy_j=loop.sensors.energy_j(),
        ),
    )
    if loop.diverged:
        reason = f"The loss was not finite by step {progress.step}; lower the learning rate."
        return replace(record, status="diverged", reason=reason)
    return _examine(job, engine, task, stepper, feed, initial, progress, record)


def _load_data(job: Job, engine: Engine) -> tuple[Feed, Feed | None]:
    data, batch = job.spec.data, job.spec.cell.batch
    room = DATA_SHARE_OF_MEMORY * engine.memory_bytes()
    if job.device_data_mb is not None:
        room = job.device_data_mb * 2**20
    feed = Feed(engine, Split.open(Path(job.data_dir), "train", data.train_samples), batch, room)
    if not data.test_samples:
        return feed, None
    room -= 0 if feed.resident is None else feed.split.nbytes
    test = Split.open(Path(job.data_dir), "test", data.test_samples)
    return feed, Feed(engine, test, batch, room)


def _some_batches(spec: RunSpec, steps: int) -> np.ndarray:
    return np.resize(sample_order(spec, epoch=0), (steps, spec.cell.batch))


def _warm_up(
    spec: RunSpec, engine: Engine, stepper: Stepper, feed: Feed, folder: RunFolder
) -> tuple[Timing, float]:
    """The time of compilation and of warm-up, and an estimate of a step's."""

    def timed(steps: int) -> float:
        seconds = run_once(stepper, feed, _some_batches(spec, steps))[1]
        folder.heartbeat.touch()
        return engine.largest_on_any_node([seconds])[0]

    started = time.perf_counter()
    with engine.compiling():
        timed(1)
    first_s = time.perf_counter() - started
    steps, warmup_s = 1, timed(1)
    step_s = warmup_s
    wanted = spec.training.warmup_steps or max(2, math.ceil(WARMUP_S / step_s))
    while steps < wanted:
        more = min(wanted - steps, math.ceil(1.0 / step_s))  # a heartbeat each second
        seconds = timed(more)
        steps, warmup_s, step_s = steps + more, warmup_s + seconds, seconds / more
    print(f"Compiled in {first_s:.1f} s and warmed up in {warmup_s:.1f} s.", flush=True)
    return Timing(max(0.0, first_s - step_s), warmup_s, steps), step_s


def _examine(
    job: Job,
    engine: Engine,
    task: Task,
    stepper: Stepper,
    feed: Feed,
    initial: checkpoint.State,
    progress: Progress,
    record: Record,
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

    pulled = spec.cell.loop == "fit" and feed.resident is None  # by Keras, out of our sight
    evidence = Evidence(
        replicas=engine.replicas,
        strategy=engine.strategy_name,
        feed=feed.kind if spec.cell.loop == "tuned" or pulled else "host",
        input_wait_share=(
            round(progress.waited_s / progress.training_s, 4) if spec.cell.loop == "tuned" else None
        ),
        replicas_agree=observed("The replicas' weights", lambda: engine.replicas_agree(task)),
        replica_masks=observed("The dropout masks", lambda: engine.replica_masks(task)),
        replica_batches=engine.replica_batches,
    )
    step_s = engine.largest_on_any_node([progress.training_s / progress.step])[0]
    steps = PROFILED_STEPS if job.trace else min(PROFILED_STEPS, math.ceil(PROFILED_S / step_s))
    batches = _some_batches(spec, steps)
    profile = observed("What ran", lambda: engine.profile(lambda: run_once(stepper, feed, batches)))
    if profile:
        recurrent = any(isinstance(layer, keras.layers.RNN) for layer in every_layer(task.model))
        evidence = with_profile(evidence, profile, spec, recurrent)
        evidence = with_traffic(evidence, profile, steps, feed.resident_sizes(*batches.shape))
        if spec.shape.kind != "cpu" and not profile.on_accelerator:
            warnings.append(
                f"The profiler saw nothing on the {spec.shape.kind.upper()}, so what ran is "
                "unknown. The log may say why; on a GPU it needs CUPTI, and no other profiler."
            )
        if job.trace and rank() == 0:
            observed("The trace", lambda: write_trace(profile, folder.trace))
    fingerprint = observed(
        "The gradients", lambda: take_fingerprint(spec, engine, task, stepper, feed, initial)
    )
    ceiling = observed("The matmul rate", engine.matmul_rate) if job.measure_ceiling else None
    if evidence.replica_masks == "same" and spec.cell.loop == "fit":
        warnings.append(
            "Keras's fit gave every replica the same dropout masks, which regularizes less than "
            "on one device. Use `loop: tuned` to compare accuracy."
        )
    if spec.shape.kind == "gpu" and evidence.transport in ("grpc", "nccl Socket"):
        warnings.append(
            f"Gradients crossed nodes over TCP ({evidence.transport}). If the cluster has "
            "InfiniBand, see docs/containers.md."
        )
    reason = contradiction(spec, evidence)
    return replace(
        record,
        status="invalid" if reason else "ok",
        reason=reason or "",
        warnings=warnings,
        evidence=evidence,
        fingerprint=fingerprint,
        cost=replace(record.cost, ceiling_flops_per_s=ceiling),
    )
