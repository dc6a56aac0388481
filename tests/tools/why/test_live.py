"""Real scripts: their split, and the fixes that are made to them."""

import json
import os
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import pytest

from trainmark.analysis.cause import diagnose, shares_of
from trainmark.launch.launcher import launch
from trainmark.records.read import current, read_runs
from trainmark.study.config import Config
from trainmark.workflow.planning import make_plan
from trainmark.workflow.queue import Queue

pytestmark = pytest.mark.slow

SLOW_LOADER = """
import time, torch

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 9999
    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.ones(4)

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for x in torch.utils.data.DataLoader(Samples(), 2, num_workers=1):
    model(x).sum().backward()
    optimizer.step()
"""
ALL_FIXED = """
import json, torch
from torch.utils.data import DataLoader

torch.autograd.set_detect_anomaly(True)
model = torch.nn.Conv2d(2, 2, 3)
model.compile = lambda: print("compiled")
optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
loader = DataLoader(torch.ones(9999, 2, 4, 4))
for x in loader:
    (y := model(x)).sum().backward()
    seen = [loader.num_workers, loader.pin_memory, optimizer.defaults["fused"], str(y.dtype)]
    seen += [torch.get_float32_matmul_precision(), model.weight.stride(1), torch.get_num_threads()]
    seen += [torch.backends.cudnn.benchmark, torch.is_anomaly_enabled()]
    print("seen", json.dumps(seen), flush=True)
    optimizer.step()
"""
TWO_RANKS = """
import os, time, torch

torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
while True:
    if os.environ["RANK"] == "1":
        time.sleep(0.1)
    for _ in range(2):
        model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
"""
MODULE = """
import time, torch

class Slow(torch.nn.Linear):
    def forward(self, x):
        time.sleep(0.1)
        return super().forward(x.flatten(1))

def build(input_shape, classes):
    return Slow(784, classes)
"""


def measured(folder, script, network, device=None, **study):
    (folder / "train.py").write_text(script)
    grid = {"network": "own", "device": "cpu"} | study.pop("grid", {})
    config = Config(
        run="own",
        runtime="host",
        results=str(folder / "results"),
        devices={"cpu": device or {"kind": "cpu"}},
        networks={"own": network},
        studies={"own": {"grid": grid, "repeats": 1, "steps": 5, **study}},
    )
    with chdir(folder), patch.dict(os.environ, TRAINMARK_LOCK=str(folder / "lock")):
        queue = Queue(folder / "queue", config, "host", None)
        queue.add_wave(make_plan(config).studies[0], 1)
        queue.write()
        launch(jobs := list(queue.jobs), threads=1)
    record = current(read_runs(jobs[0].study, jobs[0].spec.key, 0))[-1]
    assert record.status == "ok", record.reason
    return record, jobs[0].log.read_text()


def test_the_slow_line_is_named_inside_a_loaders_worker(tmp_path):
    (tmp_path / "train.py").write_text(SLOW_LOADER)
    own = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    own["TRAINMARK_LOCK"] = str(tmp_path / "lock")
    words = ["why", "python train.py", "--no-fixes", "--seconds", "0.2", "--json"]
    said = subprocess.check_output(
        [sys.executable, "-m", "trainmark", *words], cwd=tmp_path, env=os.environ | own
    )
    found = json.loads(said)
    assert found["cause"] == "input"
    assert found["where"] == {"file": "train.py", "line": 8, "function": "__getitem__"}
    assert sum(found["shares"].values()) == pytest.approx(1)


def test_each_fix_overrides_what_the_script_has_set(tmp_path):
    fixes = ["workers=1", "pin_memory", "fused_optimizer", "bfloat16", "tf32", "channels_last"]
    fixes += ["threads=2", "cudnn_benchmark", "anomaly_detection", "compile"]
    network = {"command": "python train.py", "fixes": fixes}
    _, log = measured(tmp_path, ALL_FIXED, network, audit=False)
    seen = json.loads(log.partition("seen ")[2].splitlines()[0])
    assert seen == [1, True, True, "torch.bfloat16", "high", 1, 2, True, False]
    assert log.count("compiled\n") == 1


def test_cached_batches_leave_no_wait_for_input(tmp_path):
    script = SLOW_LOADER.replace("return torch.ones(4)", 'return print("read") or torch.ones(4)')
    network = {"command": "python -u train.py", "fixes": ["cached_batches"]}
    record, log = measured(tmp_path, script, network, steps=20)
    assert log.count("read\n") == 3 * 2
    assert not record.watched.first_steps


def test_the_rank_that_the_other_waits_for_is_named_and_no_sync_saves_an_all_reduce(tmp_path):
    command = "torchrun --standalone --nproc-per-node 2 train.py"
    network = {"command": command, "environment": "caller", "split": True, "fixes": ["no_sync=2"]}
    record, _ = measured(tmp_path, TWO_RANKS, network, audit=False)
    found = diagnose(record.split)
    assert (found.cause, found.rank, found.where.line) == ("straggler", 1, 9)
    assert record.split.setup.all_reduces == 1


def test_a_run_of_a_module_has_the_split(workers):
    record = workers.finish(workers.native(code=MODULE, samples=(64, 8), batch=8, steps=2))
    shares = shares_of(record.split.ranks)
    assert max(shares, key=shares.get) == "forward"
    assert min(shares[phase] for phase in ("input", "backward", "optimizer")) > 0
