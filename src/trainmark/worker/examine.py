"""What ran, and what it computed. Profilers slow what follows them, so this comes last."""

import math
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from trainmark.job import Job
from trainmark.records.record import Evidence, Record
from trainmark.spec.files import write_atomically
from trainmark.spec.secrets import known_secrets
from trainmark.spec.world import World
from trainmark.worker.observe.evidence import (
    cautions,
    contradiction,
    with_attention,
    with_profile,
    with_traffic,
)
from trainmark.worker.observe.profile import write_trace
from trainmark.worker.pacer import Pacer
from trainmark.worker.progress import Progress
from trainmark.worker.training import some_batches
from trainmark.worker.workload import State, Workload

PROFILED_STEPS, PROFILED_S = 3, 0.2
REPLAYED_STEPS, REPLAY_S = (4, 12), 3.0
Seen = TypeVar("Seen")


def examine(
    job: Job,
    workload: Workload,
    world: World,
    pacer: Pacer,
    initial: State,
    progress: Progress,
    record: Record,
) -> Record:
    spec, warnings = job.spec, []

    def observed(what: str, look: Callable[[], Seen]) -> Seen | None:
        """A finished measurement is worth more than any one piece of evidence about it."""
        job.run.heartbeat.touch()
        try:
            return look()
        except Exception as error:
            traceback.print_exc()
            warnings.append(f"{what} could not be observed ({type(error).__name__}); see the log.")
            return None

    is_alone = pacer.wait("examine")
    evidence = workload.evidence(observed)
    if (
        spec.cell.loop == "tuned" and workload.sees_input
    ):  # `fit` pulls its batches out of our sight
        waited = min(1.0, round(progress.waited_s / progress.training_s, 4))
        evidence = replace(evidence, input_wait_share=waited)
    step_s = workload.largest_on_any_rank([progress.training_s / progress.step])[0]
    steps = PROFILED_STEPS if job.trace else min(PROFILED_STEPS, math.ceil(PROFILED_S / step_s))
    batches = some_batches(spec, steps)
    profile = observed("What ran", lambda: workload.profile(lambda: workload.seconds_for(batches)))
    if profile:
        evidence = with_profile(evidence, profile, spec, workload.recurrent)
        evidence = with_attention(evidence, profile, workload.attends)
        evidence = with_traffic(evidence, profile, steps, workload.resident_sizes(*batches.shape))
        if job.trace and world.rank == 0:
            observed("The trace", lambda: write_trace(profile, job.run.trace))
    split = observed("The split of a step", lambda: workload.split(step_s, steps))
    reason = _contradiction_on_any_rank(job, evidence, workload, world)
    ceiling = None
    if job.measure_ceiling and is_alone:
        ceiling = observed("The matmul rate", workload.matmul_rate)

    pacer.wait("audit")  # nothing after this reads a clock
    fingerprint = observed("The gradients", lambda: workload.fingerprint(initial))
    observed("The first steps", workload.audit)
    replay = None
    if spec.repeat == 0:  # once a cell, as it builds and compiles the model again
        steps = min(max(math.ceil(REPLAY_S / step_s), REPLAYED_STEPS[0]), REPLAYED_STEPS[1])
        batches = some_batches(spec, steps)
        replay = observed("Keras's fit", lambda: workload.replay(initial, batches))
    return replace(
        record,
        status="invalid" if reason else "ok",
        reason=reason,
        warnings=[*workload.warnings, *warnings, *cautions(spec, evidence, profile)],
        evidence=evidence,
        fingerprint=fingerprint,
        replay=replay,
        split=split,
        cost=replace(record.cost, ceiling_flops_per_s=ceiling),
    )


def _contradiction_on_any_rank(
    job: Job, evidence: Evidence, workload: Workload, world: World
) -> str:
    """Each rank sees only its own devices, and leaves its reason in the folder that all share."""
    own = contradiction(job.spec, evidence) or ""
    if world.size == 1:
        return own
    if own:
        print(own, flush=True)
        with suppress(OSError):
            write_atomically(job.run.contradiction(world.rank), known_secrets().filtered(own))
    found = workload.largest_on_any_rank([bool(own) and n == world.rank for n in range(world.size)])
    if (rank := next((n for n, has_one in enumerate(found) if has_one), None)) is None:
        return ""
    try:
        return f"Rank {rank}: {job.run.contradiction(rank).read_text()}"
    except OSError:  # a shared file system may be slow to show it
        return f"Rank {rank}: what ran is not what was asked for. The log says how."
