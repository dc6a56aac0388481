"""Fine-tuning real models: the losses, the tokens with a loss, the LoRA step, and FSDP's memory.

It downloads SmolLM2-135M and t5-small. The comparisons with SFTTrainer need `trl`.
"""

import json
import os
import random
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import BASELINES, Bench, job_file, python, show, worker
from benchmarks.native_step import ALLOCATOR
from benchmarks.turns import Contender, take_turns, turn_ratio
from trainmark.data.store import shuffled
from trainmark.job import Job
from trainmark.records.read import read_record
from trainmark.worker.training import sample_order

SMOLLM2, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
LORA = {"r": 16, "lora_alpha": 16}
PLAIN = BASELINES / "plain_tuning.py"
SAMPLES, RATE, TURNS = 200, 1e-4, 12


def _samples(form: str, same_length: bool = False) -> list[dict[str, Any]]:
    choose, samples = random.Random(0), []
    for _ in range(SAMPLES):
        a, b = (choose.randint(*(100, 400) if same_length else (1, 3000)) for _ in range(2))
        question, answer = f"What is {a} plus {b}?", f"The sum of {a} and {b} is {a + b}."
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        forms = {
            "texts": {"prompt": question, "completion": f" {answer}"},
            "turns": {"prompt": turns[:1], "completion": turns[1:]},
            "messages": {"messages": turns * choose.randint(1, 3)},
        }
        samples.append(forms[form])
    return samples


def _job(
    bench: Bench, model: str, lora: Any, samples: list[Any], replicas: int = 1, **study: Any
) -> Job:
    (path := bench.folder / "chat.jsonl").write_text("\n".join(map(json.dumps, samples)))
    network = {"transformers": model, "pretrained": True, "lora": lora}
    grid = {"network": "tuned", "device": "cpu", "batch": 2} | study.pop("grid", {})
    optimizer = {"name": "adamw", "learning_rate": RATE, "weight_decay": 0}
    resolved = bench.configure(
        {"dataset": "chat", "grid": grid, "optimizer": optimizer} | study,
        datasets={"chat": {"path": str(path), "test_fraction": 0, "sequence_length": 256}},
        networks={"tuned": network | {"task": "seq2seq" if model == T5 else "causal-lm"}},
        devices={"cpu": {"kind": "cpu", "replicas": replicas}},
    )
    [job] = bench.jobs(resolved)
    return replace(job, source=str(resolved.sources["tuned"]))


def _task(job: Job, model: str, samples: list[Any], steps: int) -> Path:
    """The plain script gets the file's own lines, in the order in which the run takes them."""
    lines = shuffled(len(samples), 0)[sample_order(job.spec, 1)[:steps]]
    task = {"model": model, "task": job.spec.network.task, "lora": job.spec.network.lora}
    task |= {"rate": RATE, "batches": [[samples[n] for n in batch] for batch in lines]}
    (path := Path(job.run_dir).with_suffix(".json")).write_text(json.dumps(task))
    return path


def losses(bench: Bench) -> None:
    cases = {"smollm2-lora": (SMOLLM2, LORA), "smollm2": (SMOLLM2, None)}
    cases |= {"t5-lora": (T5, LORA), "t5": (T5, None)}
    for name in [name for name in bench.networks or cases if name in cases]:
        model, lora = cases[name]
        job = _job(
            bench, model, lora, samples := _samples("texts" if model == T5 else "turns"), steps=20
        )
        ours = np.array(worker(job)[0].curve.loss)
        python(PLAIN, "losses", task := _task(job, model, samples, 20))
        plain = np.array(json.loads(task.with_suffix(".losses").read_text()))
        print(f"  {name}: from {ours[0]:.4f} to {ours[-1]:.4f}, and at most", end=" ")
        print(f"{np.abs(ours / plain - 1).max():.1e} from the plain script's", flush=True)


def labels(bench: Bench) -> None:
    if not find_spec("trl"):
        print("  It needs trl.")
        return
    import datasets
    import trl

    for form in ("texts", "turns", "messages"):
        job = _job(bench, SMOLLM2, None, samples := _samples(form), steps=1)
        arrays = (np.load(f"{job.data_dir}/{name}_train.npy") for name in ("x", "y", "x1"))
        ours = [[x[m == 1].tolist(), y[m == 1].tolist()] for x, y, m in zip(*arrays, strict=True)]
        settings = trl.SFTConfig(
            str(bench.folder), assistant_only_loss=form == "messages", use_cpu=True, bf16=False
        )
        data = trl.SFTTrainer(SMOLLM2, settings, train_dataset=datasets.Dataset.from_list(samples))
        rows = data.train_dataset.select(shuffled(SAMPLES, 0))
        same = sum(a == [b["input_ids"], b["labels"]] for a, b in zip(ours, rows, strict=True))
        print(f"  {form}: {same} of {SAMPLES} samples have SFTTrainer's tokens and labels")


def step(bench: Bench) -> None:
    samples = _samples("turns", same_length=True)
    job = _job(bench, SMOLLM2, LORA, samples, seconds=1000)
    task = _task(job, SMOLLM2, samples, SAMPLES)
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(os.cpu_count())}
    contenders = {
        "native": Contender([Path(__file__).with_name("worker_in_turns.py"), job_file(job)]),
        "lean": Contender([PLAIN, "lean", task], threads | ALLOCATOR),
    }
    contenders |= {"sft": Contender([PLAIN, "sft", task], threads)} if find_spec("trl") else {}
    rounds = [take_turns(contenders, TURNS, seed) for seed in range(bench.rounds)]
    show("native, ms a step", [median(each["native"]) for each in rounds])
    show("native / lean loop", turn_ratio(rounds, "native", "lean"), at_most=1.02)
    if "sft" in contenders:
        show("native / SFTTrainer", turn_ratio(rounds, "native", "sft"), at_most=1)


def memory(bench: Bench) -> None:
    """Through loading, a checkpoint after the first window, and the audit."""
    imports = "import torch, torch.distributed.fsdp; from transformers import LlamaForCausalLM"
    idle, peaks = python("-c", imports).peak_mb, {}
    for replicas, strategy in ((1, "auto"), (4, "fsdp")):
        grid = {"batch": 4, "strategy": strategy}
        job = _job(bench, SMOLLM2, None, _samples("texts"), replicas, grid=grid, steps=3)
        peaks[replicas] = _fullest_process_mb(replace(job, checkpoint_s=0)) - idle
        print(f"  {strategy} on {replicas}: {peaks[replicas]:.0f} MB above {idle:.0f} MB when idle")
    show("a rank of four / one process", [peaks[4] / peaks[1]], at_most=0.4)


def _fullest_process_mb(job: Job) -> float:
    """By Linux's own high-water mark, which counts mapped files too."""
    command = [sys.executable, "-m", "trainmark.worker", job_file(job)]
    launcher, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0.0
    while launcher.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):
            for process in (launcher, *launcher.children()):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max(peak, int(status.partition("VmHWM:")[2].split()[0]) / 1024)
        time.sleep(0.05)
    record = read_record(job.run.draft)
    if record.status != "ok" or not (record.fingerprint and job.run.checkpoints()):
        raise RuntimeError(f"It lacks its audit or its checkpoint: {record.reason}")
    return peak
