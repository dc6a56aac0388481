"""What taking turns resolves on this machine: two identical cells, and a planted 3% difference."""

import csv
from typing import Any

from benchmarks.harness import Bench
from trainmark.study.study import Study

# Each step is lengthened by a share of its own time, whatever the machine's speed is just then.
SCRIPT = """
import itertools, sys, time
import numpy as np
from trainmark import timed

extra, matrix = float(sys.argv[1]), np.random.rand(256, 256).astype("float32")
for _ in timed(itertools.count()):
    started = time.perf_counter()
    for _ in range(8):
        np.tanh(matrix @ matrix)
    until = time.perf_counter() + extra * (time.perf_counter() - started)
    while time.perf_counter() < until:
        pass
"""
PLANTED = 0.03
AUTOMATIC = {"interleave": True, "repeats": "auto", "resolution": 0.02, "budget_minutes": 8}


def same(bench: Bench) -> None:
    grid = {"network": "mnist-cnn", "device": ["one", "other"], "batch": 32, "framework": "torch"}
    study = {"grid": grid, "baseline": {"device": "one"}, "seconds": 12, **AUTOMATIC}
    devices = {name: {"kind": "cpu"} for name in grid["device"]}
    _show("identical cells", bench, bench.configure(study, devices=devices))


def planted(bench: Bench) -> None:
    (bench.folder / "train.py").write_text(SCRIPT)
    networks = {"script": {"command": "python train.py {extra}"}}
    grid = {"network": "script", "device": "cpu", "batch": 1, "args.extra": [0, PLANTED]}
    study = {"grid": grid, "baseline": {"args.extra": 0}, "seconds": 2, **AUTOMATIC}
    devices = {"cpu": {"kind": "cpu", "threads": 1}}
    verdicts = [
        _show(f"try {n + 1}", bench, bench.configure(study, networks=networks, devices=devices))
        for n in range(bench.rounds)
    ]
    print(f"  found slower in {verdicts.count('slower')} of {len(verdicts)} tries")


def _show(what: str, bench: Bench, study: Study) -> Any:
    table = study.folder.tables / "summary.csv"
    seconds = bench.snakemake("--", str(table)).seconds
    with table.open() as stream:
        row = list(csv.DictReader(stream))[-1]
    ratio = "{:.3f} ({:.3f} to {:.3f})".format(
        *(float(row[f"speedup{end}"]) for end in ("", "_low", "_high"))
    )
    verdict = row["speedup_verdict"]
    print(f"  {what}: {ratio}, {verdict}, {row['runs']} rounds, {seconds:.0f} s", flush=True)
    return verdict
