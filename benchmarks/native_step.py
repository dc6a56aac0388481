"""The native PyTorch step against a lean hand-written loop, transformers' Trainer and Lightning."""

import json
import os
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.harness import BASELINES, Bench, job_file, show
from benchmarks.turns import Contender, take_turns, turn_ratio

TURNS = 25
GPT2 = {"n_layer": 2, "n_embd": 128, "n_head": 4, "n_positions": 64, "vocab_size": 4096}
# What the worker sets for itself. The lean loop gets them too, so that only the loops differ.
ALLOCATOR = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "-1"}


class Case(NamedTuple):
    network: dict[str, Any]
    batch: int
    data: dict[str, Any]


CASES = {
    "mlp": Case({"source": "mlp"}, 32, {"shape": [28, 28, 1], "dtype": "uint8"}),
    "resnet18": Case({"timm": "resnet18"}, 32, {"shape": [32, 32, 3], "dtype": "uint8"}),
    "gpt2": Case(
        {"transformers": "gpt2", "task": "causal-lm", "args": GPT2},
        8,
        {"shape": [64], "dtype": "int32", "vocabulary": GPT2["vocab_size"]},
    ),
}


def run(bench: Bench) -> None:
    for name in [name for name in bench.networks or CASES if name in CASES]:
        _compare(bench, name, CASES[name])


def _compare(bench: Bench, name: str, case: Case) -> None:
    grid = {"network": name, "device": "cpu", "batch": case.batch, "framework": "torch"}
    study = bench.configure(
        {"dataset": "made-up", "grid": grid, "optimizer": "adamw", "seconds": 100},
        datasets={"made-up": {"synthetic": case.data | {"train_samples": 16384}}},
        networks={name: case.network},
    )
    [job] = bench.jobs(study)
    job = replace(job, source=str(study.sources.get(name)))
    task = [name, job.data_dir, case.batch, json.dumps(GPT2)]
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(os.cpu_count())}
    loops = BASELINES / "pytorch_loops.py"
    contenders = {
        "native": Contender([Path(__file__).with_name("worker_in_turns.py"), job_file(job)]),
        "lean": Contender([loops, "lean", *task], threads | ALLOCATOR),
        "trainer": Contender([loops, "trainer", *task], threads),
        "lightning": Contender([loops, "lightning", *task], threads),
    }
    rounds = [take_turns(contenders, TURNS, seed) for seed in range(bench.rounds)]
    print(f"  {name} at batch {case.batch}")
    show("native, ms a step", [median(each["native"]) for each in rounds])
    show("native / lean loop", turn_ratio(rounds, "native", "lean"), at_most=1.02)
    show("native / Trainer", turn_ratio(rounds, "native", "trainer"), at_most=1)
    show("native / Lightning", turn_ratio(rounds, "native", "lightning"), at_most=1)
