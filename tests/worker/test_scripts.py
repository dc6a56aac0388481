"""A user's own script, timed through its loader by the real launcher and worker."""

import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from support.scripts import launched

from trainmark import timing
from trainmark.machine import software

PLAIN = """
import sys, time
from trainmark.timing import timed

class Batch:
    shape = (int(sys.argv[1]), 3)

class Loader:
    def __len__(self):
        return 10
    def __iter__(self):
        for _ in range(10):
            time.sleep(0.01)
            yield Batch()

print(sys.argv[2:], sys.prefix)
try:
    for epoch in range(int(sys.argv[2])):
        for batch in timed(Loader()):
            time.sleep(0.03)
        time.sleep(0.5)  # an evaluation
finally:
    print("tidied up")
"""
PYTORCH = """
import argparse, os, time, torch
from torch.utils.data import DataLoader
from trainmark.timing import timed

parser = argparse.ArgumentParser()
for name in ("batch", "workers"):
    parser.add_argument(f"--{name}", type=int, default=0)
options = parser.parse_args()

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 4000
    def __getitem__(self, index):
        time.sleep(0.005)
        return {"x": torch.rand(8), "labels": torch.rand(1)}

class Model(torch.nn.Linear):
    def forward(self, x, labels):
        time.sleep(0.02)
        return {"loss": (super().forward(x) - labels).square().mean()}

model = Model(8, 1)
loader = DataLoader(Slow(), options.batch, num_workers=options.workers)
"""
LOOPS = {
    "plain": """
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
for batch in timed(loader):
    model(**batch)["loss"].backward()
""",
    "lightning": """
import lightning
class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model
    def training_step(self, batch):
        return self.model(**batch)["loss"]
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
lightning.Trainer(max_epochs=9, limit_train_batches=7, logger=False).fit(Lit(), timed(loader))
""",
    "trainer": """
from transformers import Trainer, TrainingArguments
settings = TrainingArguments("out", per_device_train_batch_size=options.batch, use_cpu=True)
timed(Trainer(model, settings, train_dataset=Slow())).train()
""",
}


def test_outside_trainmark_timed_gives_the_loader_back_and_imports_nothing_heavy():
    loader = [1, 2]
    assert timing.timed(loader) is loader
    program = "from trainmark import timed; timed([]); import sys; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "pydantic", "torch", "socket", "trainmark.worker"} & set(imported)


def test_steps_are_timed_without_what_lies_between_epochs_and_the_script_stops_cleanly(tmp_path):
    hostile = "a b; $(touch hacked) {batch}"
    command = "python train.py {batch} 1000 --name={name} '{\"json\": 1}' {{batch}}"
    [record], [log] = launched(tmp_path, PLAIN, command, args={"name": hostile}, steps=20)
    assert (record.status, record.warnings) == ("ok", [])
    assert (sum(record.timing.window_steps), record.history.steps) == (20, [])
    # Sleeps give a floor. With the evaluations, the input's share would be a tenth.
    assert sum(record.timing.window_s) > 20 * 0.04
    assert 0.15 < record.evidence.input_wait_share < 0.5
    assert record.evidence.replica_batches == [8]
    assert repr(["1000", f"--name={hostile}", '{"json": 1}', "{batch}"]) in log
    assert "tidied up" in log
    assert not (tmp_path / "hacked").exists()


def test_a_script_that_ends_early_or_takes_another_batch_is_kept_with_a_warning(tmp_path):
    [record], _ = launched(tmp_path, PLAIN, "python train.py 5 2", steps=1000)
    assert record.status == "ok"
    assert "took 5 samples a step" in record.warnings[0]
    assert f"ended by itself, after {sum(record.timing.window_steps)} timed" in record.warnings[1]


@pytest.mark.parametrize(
    ("script", "status", "reason"),
    [
        ("print('all done')", "failed", "never took a batch from `timed`.*all done"),
        ("import absent", "failed", "exited with status 1.*No module named 'absent'"),
        ("for n in timed(range(9**9)): 1 / (n - 3)", "failed", "status 1.*ZeroDivisionError"),
        ("for n in timed(range(9**9)): os.abort()", "failed", "killed by signal 6"),
        ("for n in timed(range(9)): bytearray(2**60)", "oom", "Out of host memory"),
        ("for n in timed(range(2)): pass", "failed", "ended after 1 step, before"),
        ("for n in timed(range(9)): print('stuck'); time.sleep(999)", "timeout", "progress.*stuck"),
    ],
)
def test_a_script_that_goes_wrong_gets_a_clear_outcome(tmp_path, script, status, reason):
    script = f"import os, time\nfrom trainmark.timing import timed\n{script}"
    stall = {"stall_seconds": 5} if status == "timeout" else {}
    [record], _ = launched(tmp_path, script, "python train.py", **stall)
    assert record.status == status
    assert re.search(reason, record.reason), record.reason


def test_a_device_s_own_python_runs_the_worker_and_the_script(tmp_path):
    venv.create(tmp_path / "own", symlinks=True)
    device = {"kind": "cpu", "python": "own/bin/python"}
    [lacking], _ = launched(tmp_path, PLAIN, "python train.py 8 9", device=device)
    assert (lacking.status, "with NumPy installed" in lacking.reason) == ("failed", True)
    (site,) = tmp_path.glob("own/lib/*/site-packages")
    for part in Path(sysconfig.get_path("purelib")).glob("numpy*"):
        (site / part.name).symlink_to(part)
    software.python_problem.cache_clear()
    [record], [log] = launched(tmp_path, PLAIN, "python train.py 8 9", device=device)
    assert (record.status, str(tmp_path / "own") in log) == ("ok", True)


@pytest.mark.slow
def test_more_workers_bring_the_wait_for_input_down(tmp_path):
    command = "python train.py --batch {batch} --workers {workers}"
    grid = {"args.workers": [0, 4]}
    # On a busy machine, taking a finished batch from a worker can itself cost 10 ms.
    slower = PYTORCH.replace("sleep(0.02)", "sleep(0.08)").replace("sleep(0.005)", "sleep(0.02)")
    (none, some), _ = launched(tmp_path, slower + LOOPS["plain"], command, grid=grid, steps=30)
    assert none.evidence.input_wait_share > 0.4 > 0.25 > some.evidence.input_wait_share
    assert (none.evidence.devices, none.evidence.compute_type) == (["CPU:0"], "float32")


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["lightning", "trainer"])
def test_other_people_s_loops_are_timed(tmp_path, loop):
    [record], [log] = launched(
        tmp_path, PYTORCH + LOOPS[loop], "python train.py --batch {batch}", steps=12
    )
    assert (record.status, record.warnings) == ("ok", []), log
    assert (sum(record.timing.window_steps), record.evidence.replica_batches) == (12, [8])
    assert sum(record.timing.window_s) > 12 * 0.06


@pytest.mark.slow
def test_each_rank_under_torchrun_is_timed(tmp_path):
    command = "torchrun --standalone --nproc-per-node {replicas} train.py --batch {replica_batch}"
    device = {"kind": "cpu", "replicas": 2}
    [record], [log] = launched(tmp_path, PYTORCH + LOOPS["plain"], command, device=device)
    assert (record.status, record.warnings) == ("ok", []), log
    seen = record.evidence
    assert (seen.replica_batches, seen.devices, seen.transport) == (
        [4, 4],
        ["CPU:0", "CPU:1"],
        "gloo",
    )


def test_a_profile_s_threads_hold_although_snakemake_sets_each_library_s(tmp_path, monkeypatch):
    for library in ("OMP", "OPENBLAS", "GOTO", "MKL"):
        monkeypatch.setenv(f"{library}_NUM_THREADS", "2")
    script = """
import os, numpy
from trainmark import timed

square = numpy.ones((512, 512))
square @ square
print("threads:", len(os.listdir("/proc/self/task")), os.environ.get("MKL_NUM_THREADS"))
for _ in timed(range(10**9)):
    square @ square
"""
    _, (log,) = launched(tmp_path, script, "python train.py", device={"kind": "cpu", "threads": 1})
    assert "threads: 1 None" in log
