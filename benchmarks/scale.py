"""Planning and reporting on 10,000 runs, against 1,000 runs or against another checkout.

The records are copies of one real run of 100 epochs with jittered times, thrown away afterwards.
"""

import random
import shutil
from dataclasses import replace
from functools import partial

from benchmarks.harness import Bench, python, ratio, show, worker
from trainmark.paths import ASSETS
from trainmark.records.manifest import write_manifest
from trainmark.records.record import Record, new_id
from trainmark.records.write import store
from trainmark.study.study import Study

DEVICES = {f"cpu{number}": {"kind": "cpu"} for number in range(5)}
REPEATS = 10
TARGETS_S = {"plan": 5.0, "dry run": 30.0, "report": 60.0}


def run(bench: Bench) -> None:
    seed = bench.configure(
        {"grid": {"network": "mlp", "device": "cpu", "batch": 750}, "epochs": 100}
    )
    model = worker(next(bench.jobs(seed)))[0]
    contenders = {}
    for runs in (10_000,) if bench.against else (1000, 10_000):
        sized = replace(bench, folder=bench.folder / str(runs))
        sized.folder.mkdir()
        study = _stored_study(sized, runs, model)
        for checkout in {None, bench.against}:
            command = partial(python, "-m", "trainmark", cwd=sized.folder, checkout=checkout)
            contenders["plan", runs, checkout] = partial(command, "plan")
            contenders["report", runs, checkout] = partial(command, "report", study.folder.root)
            # With nothing stored there, every run is a job.
            dry_run = partial(sized.snakemake, "-n", "--config", "results=none", checkout=checkout)
            contenders["dry run", runs, checkout] = dry_run
    small = shutil.copytree(ASSETS / "examples/quick", bench.folder / "quick")
    for checkout in {None, bench.against}:
        report = partial(python, "-m", "trainmark", "report", small, checkout=checkout)
        contenders["report", 24, checkout] = report
    finished = bench.interleaved(contenders)
    seconds = {name: [each.seconds for each in rounds] for name, rounds in finished.items()}
    for what, runs in [*((what, 10_000) for what in TARGETS_S), ("report", 24)]:
        here = seconds[what, runs, None]
        show(f"{what} of {runs:,} runs, s", here, at_most=TARGETS_S[what])
        if bench.against:
            show("  here / there", ratio(here, seconds[what, runs, bench.against]), at_most=0.5)
        elif runs > 1000:
            show("  10,000 / 1,000 runs", ratio(here, seconds[what, 1000, None]), at_most=12)
    peaks = [each.peak_mb for each in finished["report", 10_000, None]]
    show("report of 10,000 runs, MB", peaks, at_most=2000)


def _stored_study(bench: Bench, runs: int, model: Record) -> Study:
    grid = {"network": ["mlp", "mnist-cnn"], "device": list(DEVICES), "jit": [False, True]}
    batches = [8 * number for number in range(1, runs // (20 * REPEATS) + 1)]
    settings = {"epochs": 100, "repeats": REPEATS, "baseline": {"device": "cpu0"}}
    study = bench.configure({"grid": grid | {"batch": batches}, **settings}, devices=DEVICES)
    write_manifest(study.folder, study.manifest(lambda spec: None))
    jitter = random.Random(0)
    for spec in study.specs:
        history = replace(model.history, steps=[spec.steps_per_epoch] * 100)
        for repeat in range(REPEATS):
            factor = jitter.lognormvariate(0, 0.05)
            timing = replace(model.timing, window_s=[s * factor for s in model.timing.window_s])
            copy = replace(model, id=new_id(), timing=timing, history=history)
            store(study.folder, replace(copy, spec=replace(spec, repeat=repeat)))
    return study
