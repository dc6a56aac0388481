"""What watching adds to a script's step, and how soon `trainmark bench` has its verdict."""

import json
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from benchmarks.harness import BASELINES, Bench, show
from benchmarks.turns import Contender, take_turns, turn_ratio
from trainmark.job import Job
from trainmark.spec.cell import COUNTED, Cell
from trainmark.spec.run import NO_DATA, NetworkSpec, RunSpec, Shape, Training
from trainmark.worker.external.environment import Rendezvous
from trainmark.worker.external.script import Script

LOOP, TURNS = BASELINES / "watched_loop.py", 20
# Each step is lengthened by a share of its own time, whatever the machine's speed is just then.
TWINS = """
import sys, time, torch
from torch import nn
torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.Linear(1024, 10))
optimizer = torch.optim.AdamW(model.parameters())
data = torch.utils.data.TensorDataset(torch.rand(20_000, 512), torch.randint(10, (20_000,)))
while True:
    started = time.process_time()  # which stands still in the other command's turns
    for x, y in torch.utils.data.DataLoader(data, 96, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        until = time.process_time() + float(sys.argv[1]) * (time.process_time() - started)
        while (started := time.process_time()) < until:
            pass
"""


def cost(bench: Bench) -> None:
    contenders = {"bare": Contender([LOOP]), "watched": Contender(["-m", __name__, bench.folder])}
    if find_spec("traceml_ai"):
        start = ["-c", "from traceml_ai.launcher.cli import main; main()", "run", LOOP]
        options = ["--logs-dir", bench.folder, "--args", "traceml"]
        contenders["TraceML"] = Contender([*start, *options])
    rounds = [take_turns(contenders, TURNS, seed) for seed in range(bench.rounds)]
    show("bare step, ms", [median(each["bare"]) for each in rounds])
    for name in list(contenders)[1:]:
        show(f"{name} / bare", turn_ratio(rounds, name, "bare"), at_most=1.01)
    if "TraceML" not in contenders:
        print("  TraceML: not measured; install traceml-ai")


def verdict(bench: Bench) -> None:
    (bench.folder / "train.py").write_text(TWINS)
    commands = [f"{sys.executable} train.py {extra}" for extra in (0.1, 0)]
    seconds = []
    for _ in range(bench.rounds):
        started = time.perf_counter()
        command = [sys.executable, "-m", "trainmark", "bench", *commands, "--json"]
        found = json.loads(subprocess.run(command, cwd=bench.folder, capture_output=True).stdout)
        seconds.append(time.perf_counter() - started)
        last = found["commands"][-1]
        said = f"{last['step_ms']:.0f} ms, {last['speedup']:.3f}, {last['speedup_verdict']}"
        print(f"  {said}, {last['audit']}, {last['runs']} rounds, {seconds[-1]:.0f} s", flush=True)
    show("seconds to a verdict", seconds, at_most=90)


if __name__ == "__main__":
    network = NetworkSpec(command=(sys.executable, str(LOOP)))
    spec = RunSpec(Cell("loop", "cpu", COUNTED), Shape("cpu"), NO_DATA, Training(), network)
    os.chdir(sys.argv[1])
    script = Script(Job(spec, "", str(Path.cwd())), 1, Rendezvous())
    script.meet()
    script.order(10**9)  # one window, since the script's own clock would count the pauses
