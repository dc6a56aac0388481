"""Interleaved rounds of fresh processes, and their ratios with intervals."""

import json
import math
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from trainmark.data import datasets
from trainmark.job import Job
from trainmark.paths import ASSETS, RunFolder
from trainmark.plan.resolve import resolve_studies
from trainmark.records.read import read_record
from trainmark.records.record import Record, new_id
from trainmark.spec.files import write_atomically
from trainmark.stats.intervals import Estimate, geometric_mean, paired_ratio
from trainmark.study.config import Config
from trainmark.study.study import Study

BASELINES = Path(__file__).parent / "baselines"
Name, Result = TypeVar("Name"), TypeVar("Result")


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_mb: float


def python(*arguments: object, cwd: Path | None = None, checkout: Path | None = None) -> Finished:
    """With another `checkout`, it is the Python that `make setup` has made there."""
    started = time.perf_counter()
    command = [
        str(checkout / ".venv/bin/python") if checkout else sys.executable,
        *map(str, arguments),
    ]
    child = subprocess.Popen(
        command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    output = child.stdout.read() if child.stdout else ""
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed:\n{output[-3000:]}")
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return Finished(time.perf_counter() - started, usage.ru_maxrss / unit)


def job_file(job: Job) -> Path:
    path = Path(job.run_dir, "job.json")
    write_atomically(path, job.to_json())
    return path


def worker(job: Job) -> tuple[Record, Finished]:
    finished = python("-m", "trainmark.worker", job_file(job))
    record = read_record(RunFolder(Path(job.run_dir)).draft)
    if record.status != "ok":
        raise RuntimeError(f"{record.spec.cell.name} is {record.status}: {record.reason}")
    return record, finished


@dataclass(frozen=True)
class Bench:
    folder: Path
    rounds: int
    networks: Sequence[str] = ()
    container: Path | None = None
    against: Path | None = None
    minutes: float | None = None

    def configure(self, study: dict[str, Any], **keys: Any) -> Study:
        """Make `study` the one that the folder runs, with a results folder of its own."""
        config = {
            "run": "bench",
            "runtime": "host",
            "results": str(self.folder / new_id()),
            "cache": str(self.folder / "cache"),
            "devices": {"cpu": {"kind": "cpu"}},
            "studies": {"bench": {"dataset": "fashion-mnist-sample", **study}},
            **keys,
        }
        (self.folder / "config").mkdir(exist_ok=True)
        (self.folder / "config/config.yaml").write_text(json.dumps(config))
        with chdir(self.folder):
            return resolve_studies(Config.model_validate(config))[0]

    def jobs(self, study: Study, **options: Any) -> Iterator[Job]:
        for spec in study.specs:
            name = spec.data.name
            data = datasets.prepare(name, study.datasets[name], self.folder / "cache")
            yield Job(spec, str(data), str(self.folder / spec.key), **options)

    def snakemake(self, *arguments: str, checkout: Path | None = None) -> Finished:
        options = ["--cores", "all", "-s", (checkout or ASSETS) / "Snakefile", *arguments]
        return python("-m", "snakemake", *options, cwd=self.folder, checkout=checkout)

    def interleaved(
        self, contenders: Mapping[Name, Callable[[], Result]]
    ) -> dict[Name, list[Result]]:
        """Each contender once a round, in a new order each time, so that drift hits all alike."""
        results: dict[Name, list[Result]] = {name: [] for name in contenders}
        for number in range(self.rounds):
            for name in random.Random(number).sample(list(contenders), len(contenders)):
                results[name].append(contenders[name]())
        return results


def ratio(tops: Sequence[float], bottoms: Sequence[float]) -> Estimate:
    return paired_ratio(list(zip(tops, bottoms, strict=True)))


def show(
    what: str,
    value: Estimate | Sequence[float],
    *,
    at_most: float | None = None,
    at_least: float | None = None,
) -> None:
    estimate = value if isinstance(value, Estimate) else geometric_mean(value)
    interval = f" ({estimate.low:.3g} to {estimate.high:.3g})" if estimate.low else ""
    verdict = ""
    bounds = {"at least": at_least, "at most": at_most}
    if targets := {words: bound for words, bound in bounds.items() if bound}:
        met = (at_least or 0) <= estimate.value <= (at_most or math.inf)
        settled = all(map(estimate.excludes, targets.values()))
        wanted = " and ".join(f"{words} {bound:g}" for words, bound in targets.items())
        verdict = f"; target {wanted}: {'met' if met else 'not met'}"
        verdict += "" if settled else ", but the interval does not settle it"
    print(f"  {what}: {estimate.value:.4g}{interval}{verdict}", flush=True)
