"""Does `trainmark why` name a planted cause and its line, and keep what it promises?

python -m benchmarks.causes {planted,by-hand,healthy,large-trace} [--only TEXT]
"""

import argparse
import json
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import BASELINES
from benchmarks.verdicts import Design, results_of
from trainmark.analysis.summary import summarise
from trainmark.records.manifest import Manifest
from trainmark.tools.why.trials import RESOLUTION, Trial
from trainmark.watcher.fixes.suggestion import Suggestion

SCRIPT = BASELINES / "slow_script.py"
CAUSES = {"worker": "input", "by_hand": "input", "healthy": "compute", "anomaly": "host"}
CAUSES |= {"accumulation": "communication"}
PLANTED = [
    *(("plain", name, 1) for name in ("input", "worker", "by_hand", "host", "stalls")),
    *(("plain", name, 1) for name in ("optimizer", "anomaly", "healthy")),
    *(("plain", name, 2) for name in ("communication", "straggler", "stalls", "input")),
    *(("trainer", name, 1) for name in ("input", "stalls")),
    ("trainer", "straggler", 2),
    *(("lightning", name, 1) for name in ("worker", "host")),
    ("lightning", "straggler", 2),
]
# For each plant, the fix that should be printed, and the edit that its words ask for.
BY_HAND = {
    "input": ("workers", "num_workers=WORKERS", "num_workers=4"),
    "optimizer": ("fused_optimizer", "lr=1e-3", "lr=1e-3, fused=True"),
    "anomaly": ("anomaly_detection", "torch.autograd.set_detect_anomaly(True)", "pass"),
}


def command_for(loop: str, plant: str, ranks: int, script: str = "train.py") -> str:
    launcher = f"torchrun --standalone --nproc-per-node {ranks}" if ranks > 1 else "python"
    return f"{launcher} {script} {loop} {plant}"


def planted_line(plant: str) -> int:
    lines = SCRIPT.read_text().splitlines()
    return next(n for n, line in enumerate(lines, 1) if re.search(rf"  # (.*, )?{plant}\b", line))


def trainmark(folder: Path, *arguments: str) -> tuple[dict[str, Any], float]:
    started = time.perf_counter()
    command = [sys.executable, "-m", "trainmark", *arguments, "--json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if not done.stdout:
        raise RuntimeError(done.stderr[-2000:])
    return json.loads(done.stdout), time.perf_counter() - started


def planted(folder: Path, only: str) -> None:
    right = []
    for loop, plant, ranks in PLANTED:
        if not re.search(only, name := f"{loop} {plant} {ranks}"):
            continue
        found, seconds = trainmark(folder, "why", command_for(loop, plant, ranks), "--no-fixes")
        line = found["where"] and found["where"]["line"]
        right.append((found["cause"], line) == (CAUSES.get(plant, plant), planted_line(plant)))
        print(
            f"  {name}: {found['cause']} ({found['cause_share']:.0%}) at line {line}, "
            f"in {seconds:.0f} s: {'right' if right[-1] else 'wrong'}",
            flush=True,
        )
    print(f"  {sum(right)} of {len(right)} are right. The target is all, each within 60 s.")


def by_hand(folder: Path, only: str) -> None:
    def interval(found: dict[str, Any]) -> str:
        return "{speedup:.2f} [{speedup_low:.2f}, {speedup_high:.2f}]".format(**found)

    for plant, (fix, before, after) in BY_HAND.items():
        if not re.search(only, plant):
            continue
        found, seconds = trainmark(folder, "why", command := command_for("plain", plant, 1))
        if not (promised := next((each for each in found["fixes"] if each["name"] == fix), None)):
            print(f"  {plant}: {fix} was not recommended, after {seconds:.0f} s.", flush=True)
            continue
        lines, place = SCRIPT.read_text().splitlines(), promised["where"]["line"] - 1
        lines[place] = lines[place].replace(before, after)
        (folder / "edited.py").write_text("\n".join(lines))
        edited = command_for("plain", plant, 1, "edited.py")
        got = trainmark(folder, "bench", command, edited, "--repeats", "3")[0]["commands"][1]
        agrees = promised["speedup_low"] <= got["speedup"] <= promised["speedup_high"]
        print(
            f"  {plant}: {fix} promised {interval(promised)} in {seconds:.0f} s, of at most 600. "
            f"By hand it gave {interval(got)}, {'inside' if agrees else 'outside'} the promise.",
            flush=True,
        )


@dataclass(frozen=True)
class Fixes(Design):
    """The script, and fixes that do nothing unless `gain` says."""

    @property
    def manifest(self) -> Manifest:
        return replace(super().manifest, resolution=RESOLUTION)


def recommended(random: np.random.Generator, design: Design) -> list[str]:
    rows = summarise(results_of(random, design)).rows[1:]
    trials = [Trial(row.of.key, Suggestion("change it"), row) for row in rows]
    return [trial.name for trial in trials if not trial.objection]


def healthy(folder: Path, only: str) -> None:
    tries, random = 300, np.random.default_rng(0)
    for fixes, spread in ((1, "equal"), (3, "stalls"), (6, "equal"), (6, "1x to 10x")):
        design = Fixes(1 + fixes, "auto", spread=spread, noise=0.04)
        wrong = sum(bool(recommended(random, design)) for _ in range(tries))
        print(f"  {fixes} idle fixes, noise {spread}: {wrong} of {tries} answers recommend one")


def large_trace(folder: Path, only: str) -> None:
    """Of kernels and their launches alone, which are the events that the reader keeps."""
    pair = (
        '{{"ph":"X","cat":"cuda_runtime","name":"cudaLaunchKernel","ts":{0},"dur":1,'
        '"args":{{"correlation":{0}}}}},{{"ph":"X","cat":"kernel","name":"gemm","ts":{0},'
        '"dur":9,"args":{{"device":0,"correlation":{0}}}}},\n'
    )
    with (folder / "trace.json").open("w") as file:
        file.write('{"traceEvents":[')
        start = 0
        while file.tell() < 1e9:
            file.write("".join(map(pair.format, range(start, start := start + 100_000, 10))))
        file.write("{}]}")
    found, seconds = trainmark(folder, "why", "trace.json")
    unit = 2**20 if sys.platform == "darwin" else 2**10
    peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / unit
    print(f"  1 GB took {seconds:.0f} s and {peak_mb:.0f} MB, of at most 2000: {found['device']}")


if __name__ == "__main__":
    parts = {"planted": planted, "by-hand": by_hand, "healthy": healthy, "large-trace": large_trace}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--only", default="", help="a pattern for the names of the scripts")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(SCRIPT, Path(scratch, "train.py"))
        parts[arguments.part](Path(scratch), arguments.only)
