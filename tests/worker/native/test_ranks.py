"""DDP and FSDP over two real processes."""

import random
import signal
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from support import modules
from support.workers import synthetic
from support.workflows import eventually

from trainmark.job import INTERRUPTED
from trainmark.paths import RunFolder
from trainmark.records.read import read_record
from trainmark.spec.run import NO_DATA, Optimizer

pytestmark = pytest.mark.slow

RECIPE = Optimizer("adamw", 0.01, clip_norm=0.5, warmup_steps=3, schedule="cosine")
WAYS = {
    "ddp": {},
    "fsdp": {"strategy": "fsdp"},
    "ddp accumulate": {"accumulate": 2, "checkpointing": True},
    "fsdp accumulate": {"strategy": "fsdp", "accumulate": 2, "checkpointing": True},
}
UNUSED = """
from torch import nn
class Spare(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.Linear(784, 10), nn.Linear(3, 3)
    def forward(self, x):
        return self.used(x.flatten(1))
def build(shape, classes):
    return Spare()
"""
# Which block a step skips is up to a coin of PyTorch's or Python's, or to the data.
SKIPPING = """
import random, torch
from torch import nn
class Skipping(nn.Module):
    def __init__(self, by):
        super().__init__()
        self.by, self.head = by, nn.Linear(784, 10)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(10, 10), nn.Tanh()) for _ in range(2))
    def forward(self, x):
        x = self.head(x.flatten(1))
        for block in self.blocks:
            coins = {"torch": torch.rand(()), "python": random.random(), "data": 997 * x.sum() % 1}
            x = x if self.training and coins[self.by] < 0.2 else x + block(x)
        return x
def build(shape, classes, by):
    return Skipping(by)
"""
# It dawdles or breaks as a file beside it says, so that its hash stays the same.
UNRELIABLE = (
    modules.NORMALIZED.replace("def build", "def plain")
    + """
import pathlib, time, torch
def obey(*_):
    order = pathlib.Path(__file__).with_name("orders").read_text()
    time.sleep(0.05 * (order == "dawdle"))
    if order == "break" and torch.distributed.get_rank() == 1:
        raise ValueError("a bad sample")
def build(shape, classes):
    model = plain(shape, classes)
    model.register_forward_pre_hook(obey)
    return model
"""
)

KILLED = {"one": {"code": UNRELIABLE, "steps": 60, "optimizer": RECIPE}}
KILLED["sharded"] = KILLED["one"] | {"replicas": 2, "strategy": "fsdp"}


@pytest.fixture(scope="module")
def records(workers):
    still = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    gpt = modules.from_transformers(workers.root, "gpt2", "causal-lm", **still)
    # Its texts differ in length, and so do the ranks' numbers of tokens.
    gpt |= {"dataset": modules.reviews(workers.root), "samples": (96, 21), "batch": 8}
    gpt |= {"steps": 8, "optimizer": RECIPE}
    own = {"code": modules.NORMALIZED}
    alone = {"gpt": workers.native(**gpt), "own": workers.native(**own)}
    pairs = {name: workers.native(**gpt, replicas=2, **axes) for name, axes in WAYS.items()}
    pairs["own ddp"] = workers.native(**own, replicas=2)
    scaled = {"strategy": "fsdp", "precision": "mixed_float16"}
    pairs["own fsdp"] = workers.native(**own, replicas=2, **scaled)
    pairs["unused"] = workers.native(code=UNUSED, replicas=2)
    for by in ("torch", "python", "data"):
        skipping = {
            "code": SKIPPING,
            "definition": {"args": {"by": by}},
            "replicas": 2,
            "steps": 20,
        }
        pairs[f"skipping by {by}"] = workers.native(**skipping)
    pairs["skipping fsdp"] = workers.native(**skipping, strategy="fsdp")
    ids = synthetic((4,), dtype="int32", vocabulary=50, classes=2, train_samples=64)
    bag = {"code": modules.BAG, "dataset": ids, "steps": 8, "optimizer": RECIPE}
    alone["sparse"], pairs["sparse ddp"] = workers.native(**bag), workers.native(**bag, replicas=2)
    link = workers.job("all-reduce", framework="torch", replicas=2, threads=1)
    pairs["all-reduce"] = replace(link, spec=replace(link.spec, data=NO_DATA))
    (workers.root / "orders").write_text("")
    alone["one"] = workers.native(**KILLED["one"])
    pairs["sharded"] = workers.native(**KILLED["sharded"])
    return workers.finish_all(alone) | workers.finish_all(pairs)


@pytest.mark.parametrize("way", WAYS)
def test_gpt_2_trains_on_two_ranks_as_on_one(workers, records, way):
    record, alone = records[way], records["gpt"]
    assert (record.status, record.warnings) == ("ok", []), record.reason
    assert workers.audit(record, alone).verdict == "agrees"
    assert record.curve.loss == pytest.approx(alone.curve.loss, abs=1e-3)
    assert record.history.val_loss == pytest.approx(alone.history.val_loss, abs=1e-3)
    seen = record.evidence
    assert (seen.devices, seen.replica_batches) == (["CPU:0", "CPU:1"], [4, 4])
    assert seen.parameter_shares == ([0.5, 0.5] if "fsdp" in way else [1, 1])
    assert (seen.transport, seen.replicas_agree) == ("gloo", True)


@pytest.mark.parametrize("way", ["own ddp", "own fsdp"])
def test_batch_norm_and_dropout_are_audited_across_ranks(workers, records, way):
    assert (records[way].status, records[way].evidence.replica_masks) == ("ok", "different")
    assert workers.audit(records[way], records["own"]).verdict == "agrees"


def test_ddp_takes_a_model_with_unused_parameters(records):
    assert records["unused"].status == "ok", records["unused"].reason


@pytest.mark.parametrize("by", ["torch", "python", "data"])
def test_ddp_takes_a_model_that_skips_layers_now_and_then(records, by):
    record, head, block = records[f"skipping by {by}"], 2 * 784 * 10, 2 * 10 * 10
    assert (record.status, record.evidence.replicas_agree) == ("ok", True), record.reason
    assert head + block < record.cost.forward_flops < head + 2 * block


def test_fsdp_refuses_a_model_that_skips_layers(records):
    assert records["skipping fsdp"].status == "unsupported"


def test_sparse_gradients_are_reduced(records):
    record = records["sparse ddp"]
    assert (record.status, record.warnings) == ("ok", []), record.reason
    assert record.curve.loss == pytest.approx(records["sparse"].curve.loss, abs=1e-4)


def test_the_all_reduce_is_timed_with_no_data(records):
    record = records["all-reduce"]
    assert (record.status, record.cost.reduced_bytes) == ("ok", 16 * 2**20), record.reason
    assert (sum(record.timing.window_steps), record.history.steps) == (4, [])
    assert (record.evidence.transport, record.evidence.replicas_agree) == ("gloo", True)


def test_ranks_that_do_not_reduce_or_shard_are_invalid(workers):
    plant = (
        "from trainmark.worker.torch import techniques\n"
        "techniques.replicate = lambda *_: None\n"
        "techniques.shard = lambda *_: None"
    )
    jobs = {way: workers.native("mlp", replicas=2, strategy=way) for way in ("auto", "fsdp")}
    for record in workers.finish_all(jobs, plant).values():
        assert (record.status, "different weights" in record.reason) == ("invalid", True)


@pytest.mark.parametrize(
    ("way", "endings"), [("one", [signal.SIGKILL]), ("sharded", [signal.SIGKILL, signal.SIGTERM])]
)
def test_a_run_that_is_killed_at_random_ends_with_the_same_losses(workers, records, way, endings):
    orders, whole = workers.root / "orders", records[way]
    job = workers.native(checkpoint_s=0.1, **KILLED[way])
    folder, delays = RunFolder(Path(job.run_dir)), random.Random(0)
    orders.write_text("dawdle")
    for ending in endings:
        before, worker = folder.checkpoints(), workers.start(job)
        eventually(lambda before=before: folder.checkpoints() > before)
        time.sleep(delays.random() / 2)
        ranks = psutil.Process(worker.pid).children()
        worker.send_signal(ending)
        assert worker.wait(120) == (INTERRUPTED if ending == signal.SIGTERM else -ending)
        eventually(lambda ranks=ranks: not any(map(is_alive, ranks)))
    orders.write_text("")
    resumed = workers.finish(job)
    assert (resumed.status, len(resumed.timing.resumed_at_steps)) == ("ok", len(endings))
    assert (resumed.curve, resumed.history.val_loss) == (whole.curve, whole.history.val_loss)


def test_sharded_ranks_that_are_timed_for_longer_learn_the_same(workers, records):
    (workers.root / "orders").write_text("")
    whole = records["sharded"]
    wanted_s = sum(whole.timing.window_s) + 1
    longer = workers.finish(workers.native(least_timed_s=wanted_s, **KILLED["sharded"]))
    assert (longer.status, longer.curve) == ("ok", whole.curve)
    assert sum(longer.timing.window_s) > wanted_s - 0.5  # the slowest rank's clock decides


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_rank_that_fails_gives_the_reason(workers):
    (orders := workers.root / "orders").write_text("dawdle")
    job = workers.native(code=UNRELIABLE, replicas=2, steps=10_000, checkpoint_s=0.1)
    folder, worker = RunFolder(Path(job.run_dir)), workers.start(job)
    eventually(folder.checkpoints)
    orders.write_text("break")
    assert worker.wait(120) == 0
    record = read_record(folder.draft)
    assert (record.status, record.reason[:8]) == ("failed", "Rank 1: ")
    assert record.reason.endswith("ValueError: a bad sample")
