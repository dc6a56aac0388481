"""Forecasts against published runs: their peaks, and their times with each model left out in turn.

python -m benchmarks.forecasts {peaks,times,speed}
"""

import argparse
import csv
import json
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from trainmark.machine.cards import Card
from trainmark.plan.resolve import resolve_studies
from trainmark.spec.run import RunSpec
from trainmark.spec.step_trace import StepTrace
from trainmark.study.config import Config
from trainmark.tools.forecast import memory
from trainmark.tools.forecast.step_time import FITTED, RANGE, Shares, step_time
from trainmark.tools.forecast.tracer import Tracer

PUBLISHED = Path(__file__).with_name("published")
FLASH = {"attn_implementation": "flash_attention_2"}
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 4096}
TUNED = {
    "mistralai/Mistral-7B-v0.1": ("mistral", {}),
    "mistralai/Mixtral-8x7B-Instruct-v0.1": ("mixtral", {"experts_implementation": "eager"}),
    "NousResearch/Llama-2-70b-hf": ("llama", LLAMA_70B),
}
LORA = {"r": 16, "lora_alpha": 16, "lora_dropout": 0.1}
LORA |= {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}  # type: ignore[dict-item]
# The width, the layers and the heads.
MPT = {"125m": (768, 12, 12), "350m": (1024, 24, 16), "760m": (1536, 24, 12), "1b": (2048, 24, 16)}
MPT |= {"3b": (2560, 32, 20), "7b": (4096, 32, 32), "13b": (5120, 40, 40), "30b": (7168, 48, 56)}
CARDS = {"a100_80gb": "A100-SXM4-80GB", "h100_80gb": "H100 80GB HBM3"}
PLAIN_SHARE = 0.4  # of the rule "6 x parameters x tokens"


def config_of(
    network: dict[str, Any],
    device: dict[str, Any],
    length: int,
    grid: dict[str, Any],
    **optimizer: Any,
) -> dict[str, Any]:
    tokens = {"shape": [length], "dtype": "int32", "vocabulary": 32000, "train_samples": 2048}
    study = {"dataset": "tokens", "grid": {"network": "model", "device": "cards", **grid}}
    study |= {"optimizer": {"name": "adamw", "clip_norm": 1.0, **optimizer}, "steps": 100}
    return {
        "run": ["published"],
        "devices": {"cards": {"kind": "gpu", **device}},
        "networks": {"model": {"task": "causal-lm", **network}},
        "datasets": {"tokens": {"synthetic": tokens}},
        "studies": {"published": study},
    }


def fine_tuning(row: dict[str, str]) -> dict[str, Any]:
    (name, args), gpus = TUNED[row["model"]], int(row["gpus"])
    network = {"transformers": name, "args": args | FLASH}
    grid = {"replica_batch": int(row["replica_batch"]), "precision": "bfloat16"}
    grid |= {"checkpointing": True, "strategy": "fsdp" if gpus > 1 else "auto"}
    network |= {"lora": LORA} if row["method"] == "lora" else {}
    device = {"card": CARDS["a100_80gb"], "replicas": gpus}
    return config_of(network, device, 4096, grid, implementation="foreach")


def pretraining(row: dict[str, str]) -> dict[str, Any]:
    """An MPT has the shape of a GPT-2."""
    length, accumulate = int(row["sequence_length"]), int(row["accumulate"])
    args: dict[str, Any] = dict(
        zip(("n_embd", "n_layer", "n_head"), MPT[row["model"]], strict=True)
    )
    args |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0) | FLASH
    args |= {"vocab_size": 50368, "n_positions": length, "activation_function": "gelu"}
    grid = {"replica_batch": int(row["micro_batch"]) * accumulate, "accumulate": accumulate}
    grid |= {"precision": "mixed_bfloat16", "checkpointing": row["checkpointing"] == "True"}
    device = {"card": CARDS[row["card"]], "replicas": int(row["gpus"])}
    return config_of(
        {"transformers": "gpt2", "args": args}, device, length, grid | {"strategy": "fsdp"}
    )


@dataclass(frozen=True)
class Run:
    row: dict[str, str]
    spec: RunSpec
    card: Card
    trace: StepTrace

    @property
    def tokens(self) -> int:
        """Of one card in a step."""
        return self.spec.cell.batch * self.spec.data.input_shape[0] // int(self.row["gpus"])

    @property
    def seconds(self) -> float:
        return self.tokens / float(self.row["tokens_per_s_per_gpu"])

    def error(self, shares: Shares) -> float:
        """The logarithm of forecast over published."""
        forecast = step_time(self.trace, self.spec, self.card, shares=shares)
        return float(np.log(forecast.seconds / self.seconds))

    @property
    def plain_error(self) -> float:
        rate = PLAIN_SHARE * 1e12 * (self.card.half or 0)
        return float(np.log(6 * self.trace.parameters * self.tokens / rate / self.seconds))


def traced(file: str, only_timed: bool = False) -> list[Run]:
    rows = csv.DictReader((PUBLISHED / file).read_text().splitlines())
    rows = [row for row in rows if row["tokens_per_s_per_gpu"] or not only_timed]
    configs = map(fine_tuning if "finetuning" in file else pretraining, rows)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        studies = [resolve_studies(Config(**each), weights=False)[0] for each in configs]
        with Tracer(Config()) as tracer, ThreadPoolExecutor(2) as pool:
            for study in studies:
                tracer.prepare(study, study.specs[0])
            traces = list(pool.map(lambda s: tracer.trace(s, s.specs[0], "gpu"), studies))
    return [
        Run(row, study.specs[0], study.devices["cards"].known_card, trace)
        for row, study, trace in zip(rows, studies, traces, strict=True)
    ]


def peaks() -> None:
    errors, wrong = [], 0
    for run in traced("finetuning-a100.csv"):
        peak, row = memory.peak_memory(run.trace, run.spec).total, run.row
        fits = memory.fit_of(peak, memory.usable_bytes(run.trace, run.spec, run.card))
        wrong += (fits == "no") != (row["status"] == "oom")
        said = "out of memory"
        if published := int(row["peak_allocated_bytes"] or 0):
            errors.append(peak / published - 1)
            said = f"{published / 1e9:.1f} GB, {errors[-1]:+.1%}"
        print(*list(row.values())[:4], f": {peak / 1e9:.1f} GB, {fits}; published: {said}")
    print(f"Largest error {max(errors, key=abs):+.1%}. {wrong} verdicts are wrong.")


def fitted(runs: list[Run]) -> Shares:
    def errors(shares: np.ndarray) -> list[float]:
        return [run.error(Shares(*shares)) for run in runs]

    start = np.full(len(Shares._fields), 0.6)
    return Shares(*least_squares(errors, start, bounds=(0.02, 1), loss="soft_l1", f_scale=0.1).x)


def times(runs: list[Run] | None = None) -> None:
    runs = runs or [*traced("finetuning-a100.csv", True), *traced("pretraining-mpt.csv")]
    left_out, held = [], 0
    for model in dict.fromkeys(run.row["model"] for run in runs):
        shares = fitted([run for run in runs if run.row["model"] != model])
        own = [run for run in runs if run.row["model"] == model]
        left_out += (errors := [run.error(shares) for run in own])
        held += sum(abs(error) <= np.log(RANGE) for error in errors)
        print(f"{model}: {np.expm1(min(errors)):+.0%} to {np.expm1(max(errors)):+.0%}")
    plain = [run.plain_error for run in runs]
    for name, errors in (("Left out", left_out), ("The plain rule", plain)):
        sizes, within = np.abs(np.expm1(errors)), sum(np.abs(errors) <= np.log(RANGE))
        print(
            f"{name}: median error {np.median(sizes):.1%}, largest {sizes.max():.0%}. "
            f"{within} of {len(runs)} are within a factor of {RANGE}."
        )
    widest = max(step_time(run.trace, run.spec, run.card).range_factor for run in runs)
    print(f"The widest range that is given for one of them has a factor of {widest:.2f}.")
    print("Fitted to all:", Shares(*(round(float(share), 2) for share in fitted(runs))))
    print("Shipped:      ", FITTED)


def speed() -> None:
    """The 70B cell does not fit, so its time includes the search for changes that would."""
    cards = {"card": CARDS["h100_80gb"], "replicas": 8}
    large = {"replica_batch": 4, "precision": "mixed_bfloat16", "strategy": "fsdp"}
    grid = {"replica_batch": [1, 2, 4, 8, 16], "precision": "bfloat16", "strategy": "fsdp"}
    grid |= {"checkpointing": [False, True], "lora.r": [0, 8, 16, 32, 64]}
    configs = {
        "One cell of Llama 2 70B": ({"transformers": "llama", "args": LLAMA_70B}, large),
        "50 cells of Mistral 7B": ({"transformers": "mistral", "args": FLASH}, grid),
    }
    for name, (network, axes) in configs.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "study.yaml").write_text(json.dumps(config_of(network, cards, 4096, axes)))
            command = [sys.executable, "-m", "trainmark", "forecast", "--json"]
            started = time.perf_counter()
            said = subprocess.check_output([*command, "--configfile", "study.yaml"], cwd=folder)
        seconds, cells = time.perf_counter() - started, json.loads(said)["cells"]
        largest = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
        done = sum(bool(cell["step_ms"]) for cell in cells)
        print(
            f"{name}: {done} forecast in {seconds:.0f} s. Its largest process: {largest:.2f} GiB."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["peaks", "times", "speed"])
    {"peaks": peaks, "times": times, "speed": speed}[parser.parse_args().what]()
