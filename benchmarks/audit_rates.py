"""How often the audit of `mixed_bfloat16` blames honest rounding, and how often it misses a fault.

A trial is a new seed's weights and batch, fingerprinted in float32 and then in bfloat16: honestly,
and with each fault switched on inside the real step.
"""

import json
import sys
from dataclasses import asdict, replace
from pathlib import Path

import msgspec

from benchmarks.harness import Bench, job_file, python
from trainmark.analysis.audit import TOLERANCES, judge
from trainmark.job import Job
from trainmark.records.record import Fingerprint

IMAGES = {"shape": [32, 32, 3], "dtype": "uint8", "train_samples": 4096}
DATA = {
    "images": {"synthetic": IMAGES},
    "thumbnails": {"synthetic": IMAGES | {"shape": [8, 8, 3]}},
    "rows": {"synthetic": {"shape": [16, 8], "train_samples": 4096}},
    "tokens": {"synthetic": {"shape": [16], "dtype": "int32", "train_samples": 4096}},
}
NETWORKS = {
    "mlp": "fashion-mnist-sample",
    "mnist-cnn": "thumbnails",
    "cnn10": "thumbnails",
    "gru": "rows",
    "transformer": "tokens",
    "mobilenet": "images",
}
OWN = {
    "mobilenet": {"source": "keras.applications.MobileNetV2", "args": {"alpha": 0.35}},
    "transformer": {"source": "transformer", "args": {"depth": 2, "width": 64}},
}
BATCH = 16
# The factor on the gradient of each half of the batch.
FAULTS = {
    "honest": (1, 1),
    "summed over two replicas": (2, 2),
    "averaged twice": (0.5, 0.5),
    "a quarter too large": (1.25, 1.25),
    "half the batch lost": (1, 0),
}


def run(bench: Bench) -> None:
    print("  trials that disagree (and those whose verdict is unknown):")
    for network in bench.networks or NETWORKS:
        grid = {"network": network, "device": "cpu", "batch": BATCH}
        grid |= {"precision": ["float32", "mixed_bfloat16"]}
        settings = {"dataset": NETWORKS[network], "grid": grid, "steps": 1}
        study = bench.configure(settings, datasets=DATA, networks=OWN)
        exact, low = (_trials(job, bench.rounds) for job in bench.jobs(study))
        counts = []
        for fault in FAULTS:
            pairs = zip(low[fault], exact["honest"], strict=True)
            verdicts = [judge(*pair, TOLERANCES["mixed_bfloat16"], "").verdict for pair in pairs]
            counts.append(f"{fault} {verdicts.count('disagrees')} ({verdicts.count('unknown')})")
        print(f"  {network}, of {bench.rounds}: {'; '.join(counts)}", flush=True)


def _trials(job: Job, count: int) -> dict[str, list[Fingerprint]]:
    python("-m", __name__, job_file(job), count)
    text = Path(job.run_dir, "trials.json").read_bytes()
    return msgspec.json.decode(text, type=dict[str, list[Fingerprint]])


def _take_trials(job: Job, count: int) -> None:
    from trainmark.worker import process

    process.start_framework(job.spec.cell, job.spec.shape, threads := process.thread_count(None))
    import numpy as np
    import tensorflow as tf

    from trainmark.worker.keras import audit
    from trainmark.worker.keras.steppers import make_stepper
    from trainmark.worker.keras.task import Task, build_task
    from trainmark.worker.keras.workload import start

    factors = tf.Variable(tf.ones(2))

    def objective(task: Task, x: object, y: object, replicas: int = 1) -> tuple[object, object]:
        outputs, _ = task.answer(x, training=True)
        halves = zip(tf.split(y, 2), tf.split(outputs, 2), strict=True)
        losses = tf.stack([task.in_training.loss(*half) for half in halves])
        return tf.reduce_mean(losses * factors), tf.stack([tf.reduce_mean(losses), 0.0])

    Task.objective = objective
    workload, first_samples = start(job, threads), audit.audit_batch
    workload.load()
    with audit._without_dropout(workload.task.model):  # so that one traced step serves all trials
        workload.stepper = make_stepper(job.spec.cell, workload.engine, workload.task)
        faults = FAULTS if "bfloat16" in job.spec.cell.precision else {"honest": (1, 1)}
        trials = {fault: [] for fault in faults}
        for seed in range(count):
            samples = [np.array(array[:2]) for array in workload.feed.split.arrays]
            initial = workload.engine.snapshot(
                build_task(replace(job.spec, seed=seed), None, *samples)
            )
            audit.audit_batch = lambda *given, seed=seed: first_samples(*given) + seed * BATCH
            for fault, halves in faults.items():
                factors.assign(np.float32(halves))
                trials[fault].append(asdict(workload.fingerprint(initial)))
    Path(job.run_dir, "trials.json").write_text(json.dumps(trials))
    process.leave(0)


if __name__ == "__main__":
    _take_trials(Job.read(Path(sys.argv[1])), int(sys.argv[2]))
