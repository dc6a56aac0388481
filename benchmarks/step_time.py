"""The tuned loop against plain Keras, a lean hand-written loop, and the machine's matmul rate."""

from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.harness import BASELINES, Bench, job_file, show, worker
from benchmarks.turns import Contender, Round, take_turns, turn_ratio
from trainmark.job import Job

SGD = {"name": "sgd", "learning_rate": 0.01, "momentum": 0.9}
MATMUL_SIZE = 2048


class Case(NamedTuple):
    batch: int
    turns: int  # of each contender in a round
    data: dict[str, Any]
    optimizer: dict[str, Any] = SGD


# An epoch lasts many turns, so that what fit does between epochs does not count.
DIGITS = {"shape": [28, 28, 1], "dtype": "uint8", "train_samples": 60_000}
CASES = {
    "mlp": Case(32, 40, DIGITS),
    "mnist-cnn": Case(32, 30, DIGITS),
    "cnn10": Case(128, 5, {"shape": [32, 32, 3], "dtype": "uint8", "train_samples": 2560}),
    "gru": Case(
        32,
        20,
        {"shape": [200, 750], "classes": 2, "train_samples": 640},
        {"name": "adam", "learning_rate": 0.01},
    ),
}


def run(bench: Bench) -> None:
    for network in bench.networks or CASES:
        _compare(bench, network, CASES[network])


def _compare(bench: Bench, network: str, case: Case) -> None:
    grid = {"network": network, "device": "cpu", "batch": case.batch, "loop": ["tuned", "fit"]}
    study = bench.configure(
        {
            "dataset": "made-up",
            "grid": grid,
            "optimizer": case.optimizer,
            "seconds": 100,
            "warmup_steps": 1,
        },
        datasets={"made-up": {"synthetic": case.data}},
    )
    tuned, fit = bench.jobs(study)
    one_step = replace(tuned.spec.training, seconds=None, steps=1)
    trial = worker(replace(tuned, spec=replace(tuned.spec, training=one_step)))[0]
    # The lean loop gets the same thread pools and allocator, so that only the loops differ.
    settings, task = trial.machine.settings, (network, tuned.data_dir, case.batch)
    contenders = {
        "tuned": _in_turns(tuned),
        "fit": _in_turns(fit),
        "plain": Contender([BASELINES / "plain_fit.py", *task, "--in-turns"]),
        "lean": Contender([BASELINES / "lean_loop.py", *task], settings),
    }
    if network == "mlp":
        contenders["one thread"] = _in_turns(tuned, threads=1)
        contenders["scores"] = Contender([BASELINES / "lean_loop.py", *task, "--scores"], settings)
    if network == "cnn10":
        kernels, onednn = BASELINES / "kernel_rates.py", settings | {"TF_ENABLE_ONEDNN_OPTS": "1"}
        contenders["onednn"] = _in_turns(tuned, onednn=True)
        contenders["matmul"] = Contender([kernels, "matmul", MATMUL_SIZE], onednn)
        contenders["convolutions"] = Contender([kernels, "convolutions", case.batch], onednn)
    rounds = [take_turns(contenders, case.turns, seed) for seed in range(bench.rounds)]

    print(f"  {network} at batch {case.batch}")
    _show_loops(rounds, limit=0.2 if network == "mlp" else 1.0)
    if network == "cnn10":
        _show_rates(rounds, step_flops=3 * (trial.cost.forward_flops or 0) * case.batch)


def _in_turns(job: Job, **shape: Any) -> Contender:
    spec = replace(job.spec, shape=replace(job.spec.shape, **shape))
    changed = replace(job, spec=spec, run_dir=str(Path(job.run_dir).with_name(f"turns-{spec.key}")))
    return Contender([Path(__file__).with_name("worker_in_turns.py"), job_file(changed)])


def _show_loops(rounds: list[Round], limit: float) -> None:
    show("tuned, ms a step", [median(each["tuned"]) for each in rounds])
    show("tuned / plain fit", turn_ratio(rounds, "tuned", "plain"), at_most=limit)
    if "one thread" in rounds[0]:
        show("with threads: 1", turn_ratio(rounds, "one thread", "plain"), at_most=limit)
    show("loop: fit / plain fit", turn_ratio(rounds, "fit", "plain"), at_least=0.95, at_most=1.05)
    show("tuned / lean loop", turn_ratio(rounds, "tuned", "lean"), at_most=1.02)
    if "scores" in rounds[0]:
        show("if that keeps loss and accuracy", turn_ratio(rounds, "tuned", "scores"), at_most=1.02)


def _show_rates(rounds: list[Round], step_flops: int) -> None:
    matmul_flops = 2 * MATMUL_SIZE**3
    show("matmul, GFLOP/s", [matmul_flops / 1e6 / median(each["matmul"]) for each in rounds])
    whats = {
        "onednn": "with oneDNN",
        "convolutions": "its convolutions alone",
        "tuned": "with TensorFlow's choice of kernels",
    }
    for name, what in whats.items():
        share = turn_ratio(rounds, "matmul", name).times(step_flops / matmul_flops)
        show(f"share of the matmul rate, {what}", share, at_least=0.85)
