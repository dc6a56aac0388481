"""Whether taking turns changes the step time, for the default study's cells.

A process's own luck is larger than the effect. So one process times its cell both ways, in short
spells that alternate, with the real loop. A second worker trains between its turns.
"""

import json
import random
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.harness import Bench, job_file, python, show
from trainmark.job import Job
from trainmark.records.record import Timing
from trainmark.spec.world import World
from trainmark.worker import process

SPELLS, SPELL_S, RIVALS_TURN_S = 6, 0.75, 0.05
DEVICES = {
    "cpu": {"kind": "cpu", "onednn": True},
    "cpu-x2": {"kind": "cpu", "onednn": True, "replicas": 2},
}


def run(bench: Bench) -> None:
    networks = list(bench.networks or ["mlp", "mnist-cnn"])
    grids = [
        {"network": networks, "device": list(DEVICES), "batch": [32, 256]},
        {"network": "mlp", "device": "cpu", "batch": 32, "framework": ["torch", "jax"]},
    ]
    optimizer = {"name": "adam", "learning_rate": 0.001}

    def jobs(grid: dict[str, object]) -> list[Job]:
        study = {"grid": grid, "optimizer": optimizer, "epochs": 2}
        return list(bench.jobs(bench.configure(study, devices=DEVICES)))

    [rival] = jobs({"network": "mnist-cnn", "device": "cpu", "batch": 16})
    cells = {job.spec.cell.name: job for grid in grids for job in jobs(grid)}
    contenders = {name: partial(_ratio, job, rival) for name, job in cells.items()}
    for name, ratios in bench.interleaved(contenders).items():
        show(f"{name}, in turns / alone", ratios, at_least=0.97, at_most=1.03)


def _ratio(job: Job, rival: Job) -> float:
    python("-m", __name__, job_file(job), job_file(rival))
    return json.loads(Path(job.run_dir, "ratio.json").read_text())


def _warm(job: Job):
    """The workload, and its seconds a step."""
    spec, threads = job.spec, process.thread_count(None)
    start = process.start_framework if spec.workload == "keras" else process.start_pytorch
    start(spec.cell, spec.shape, threads)
    from trainmark.worker.training import sample_order
    from trainmark.worker.workload import start_workload

    workload, order = start_workload(job, threads), sample_order(spec, 0)[:8]
    workload.load()
    workload.seconds_for(order)
    return workload, workload.seconds_for(order) / len(order), order


def _as_rival(job: Job) -> None:
    workload, _, order = _warm(job)
    print("ready", flush=True)
    while sys.stdin.readline():
        until = time.perf_counter() + RIVALS_TURN_S
        while time.perf_counter() < until:
            workload.seconds_for(order[:2])
        print("ready", flush=True)


def _both_ways(job: Job, rival_file: str) -> float:
    rival = subprocess.Popen(
        [sys.executable, "-m", __spec__.name, rival_file],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    workload, step_s, _ = _warm(job)
    from trainmark.worker.pacer import Pacer
    from trainmark.worker.progress import Progress
    from trainmark.worker.timer import Timer
    from trainmark.worker.training import Training

    def await_rival() -> None:
        next(line for line in rival.stdout if line == "ready\n")

    def rivals_turn(*_: object) -> bool:
        print(file=rival.stdin, flush=True)
        await_rival()
        return True

    await_rival()
    Pacer._ask = rivals_turn
    spec = replace(
        job.spec,
        training=replace(job.spec.training, epochs=None, seconds=SPELL_S),
        data=replace(job.spec.data, test_samples=0),
    )
    timings, initial = {True: Timing(), False: Timing()}, workload.snapshot()
    for _ in range(SPELLS):
        for in_turns in random.sample(list(timings), 2):
            workload.restore(initial)
            spell = replace(job, spec=spec, interleaved=in_turns, takes_turns=in_turns)
            progress = Progress(None, None, timings[in_turns])
            timer = Timer(spell, workload, Pacer(spell, workload, World()), progress, step_s)
            Training(timer, progress, World()).run()
    rival.kill()
    in_turns, alone = (sum(each.window_s) / sum(each.window_steps) for each in timings.values())
    return in_turns / alone


if __name__ == "__main__":
    own = Job.read(Path(sys.argv[1]))
    if sys.argv[2:]:
        Path(own.run_dir, "ratio.json").write_text(json.dumps(_both_ways(own, sys.argv[2])))
    else:
        _as_rival(own)
    process.leave(0)
