"""A pretrained model under FSDP: its loading, its precision and its checkpoints."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import modules, tuning
from support.tuning import LORA

from trainmark.paths import RunFolder
from trainmark.spec.run import Optimizer

pytestmark = pytest.mark.slow

SHARDED = {"replicas": 2, "strategy": "fsdp"}
WAYS = {
    "full": {},
    "lora": {"lora": LORA, "checkpointing": True},
    "dora": {"lora": LORA | {"use_dora": True}},
    "seq2seq": {"task": "seq2seq"},
}
UNSAVED = ["random", "random dora", "new head", "copied head"]
GATHERED = (
    modules.NORMALIZED.replace("def build", "def plain")
    + """
import torch
from torch.distributed.fsdp import FSDPModule
def build(shape, classes):
    model = plain(shape, classes)
    def check(layer, _):
        assert layer.weight.dtype == torch.bfloat16 or not isinstance(model[2], FSDPModule)
    model[2][0].register_forward_pre_hook(check)
    return model
"""
)
# It ends a run if the blocks of the unsharded model have weights of their own.
HOLLOW = """
from trainmark.worker.torch import techniques
shard = techniques.shard
def checked(objective, blocks, place):
    if objective.spec.network.library:
        held = [{p.data_ptr() for n, p in b.named_parameters() if "lora_" not in n} for b in blocks]
        assert held[-1] <= held[-2]
    shard(objective, blocks, place)
techniques.shard = checked
"""
FREEING = """
import sys, psutil
from trainmark.spec.cell import Cell
from trainmark.spec.run import Shape
from trainmark.worker import process
cell = Cell("mlp", "cpu", 32, framework="torch", strategy=sys.argv[1])
process.start_pytorch(cell, Shape("cpu"), 1)
before = psutil.Process().memory_info().rss
sys.modules["torch"].ones(2**24)
print((psutil.Process().memory_info().rss - before) / 2**20)
"""
# Each step is a window and a checkpoint. Rank 1 alone runs out of room for that of step 5.
SAVING = """
from trainmark.worker import pacer, progress
from torch.distributed import checkpoint, get_rank
pacer.Pacer.resize = lambda self, *_: setattr(self, "steps", 1)
progress.CHECKPOINTS_KEPT = 9
write = checkpoint.FileSystemWriter.write_data
def write_data(self, *given):
    if get_rank() and self.path.stem.endswith("05"):
        raise OSError(28, "No space left on device")
    return write(self, *given)
checkpoint.FileSystemWriter.write_data = write_data
"""


@pytest.fixture(scope="module")
def job(workers):
    sources = {"causal-lm": tuning.pretrained(workers.root)}
    sources["seq2seq"] = tuning.pretrained(workers.root, "t5")

    def of(lora=None, task="causal-lm", **settings):
        data = tuning.questions(workers.root, target_length=12 if task == "seq2seq" else None)
        settings |= {"dataset": data, "steps": 6, "optimizer": Optimizer("adamw", 0.01)}
        return workers.native(**tuning.tuning(sources[task], task, lora), **settings)

    return of


@pytest.fixture(scope="module")
def unsaved(workers):
    """Jobs whose weights are not all in a file."""
    text = {"dataset": modules.corpus(workers.root), "batch": 4, "samples": (16, 4)}
    reviews = text | {"dataset": modules.reviews(workers.root)}
    gpt2 = modules.from_transformers(
        workers.root, "gpt2", "causal-lm", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0
    )
    dora = {"definition": gpt2["definition"] | {"lora": {"r": 2, "use_dora": True}}}
    llama = tuning.pretrained(workers.root)
    settings = {
        "random": gpt2 | text,
        "random dora": gpt2 | text | dora,
        "new head": tuning.tuning(llama, "classification") | reviews,
        "copied head": tuning.tuning(llama, "classification", LORA) | reviews,
    }
    return lambda **more: {name: workers.native(**settings[name], **more) for name in UNSAVED}


@pytest.fixture(scope="module")
def saving(job):
    return job(checkpoint_s=0, **SHARDED)


@pytest.fixture(scope="module")
def records(workers, job, saving, unsaved):
    jobs = {name: job(**way, **SHARDED) for name, way in WAYS.items()} | {"full": saving}
    jobs["mixed"] = job(precision="mixed_bfloat16", **SHARDED)
    jobs["bfloat16"] = job(LORA, precision="bfloat16", **SHARDED)
    own = {"code": GATHERED, "precision": "mixed_bfloat16"}
    jobs["batch norm"] = workers.native(**own, **SHARDED)
    jobs["own bfloat16"] = workers.native(code=modules.NORMALIZED, precision="bfloat16", **SHARDED)
    return workers.finish_all(jobs | unsaved(**SHARDED), SAVING + HOLLOW)


@pytest.fixture(scope="module")
def alone(workers, job, unsaved):
    own = workers.native(code=modules.NORMALIZED)
    return workers.finish_all({"full": job(), "lora": job(LORA), "own": own} | unsaved())


@pytest.mark.parametrize("way", WAYS)
def test_two_ranks_have_the_losses_of_a_plain_script(job, records, way):
    assert (records[way].status, records[way].warnings) == ("ok", []), records[way].reason
    assert records[way].curve.loss == pytest.approx(tuning.plain_losses(job(**WAYS[way])), rel=1e-4)


@pytest.mark.parametrize("name", UNSAVED)
def test_weights_that_are_drawn_in_shards_are_those_of_one_process(records, alone, name):
    assert (records[name].status, records[name].warnings) == ("ok", []), records[name].reason
    assert records[name].fingerprint.weights == alone[name].fingerprint.weights
    assert records[name].curve.loss == pytest.approx(alone[name].curve.loss, rel=1e-4)


def test_the_audit_on_shards_agrees_with_one_process(workers, records, alone):
    pairs = {"full": "full", "mixed": "full", "lora": "lora", "bfloat16": "lora"}
    for name, reference in pairs.items():
        assert (records[name].status, records[name].warnings) == ("ok", []), records[name].reason
        assert workers.audit(records[name], alone[reference]).verdict == "agrees"
        # A rank pads only to the longest of its own samples.
        assert 0.8 < records[name].cost.training_flops / alone[reference].cost.training_flops <= 1


def test_rounding_that_flips_a_relu_under_batch_norm_raises_no_alarm(workers, records, alone):
    record = records["own bfloat16"]
    assert (record.status, record.warnings) == ("ok", []), record.reason
    assert workers.audit(record, alone["own"]).verdict in ("agrees", "unknown")


def test_mixed_precision_gathers_bfloat16_from_float32_shards(records):
    for record in (records["mixed"], records["batch norm"]):
        assert (record.status, record.warnings) == ("ok", []), record.reason
        assert record.evidence.parameter_type == "float32"


def test_a_checkpoint_that_one_rank_could_not_write_is_dropped(records, saving):
    folder = RunFolder(Path(saving.run_dir))
    assert folder.checkpoints() == list(map(folder.checkpoint, range(1, 5)))
    assert sorted(folder.root.glob("*.shards")) == list(map(folder.shards, folder.checkpoints()))
    assert not any(bytes(folder.root) in file.read_bytes() for file in folder.root.glob("*/.m*"))


def test_a_run_resumes_from_its_last_whole_checkpoint(workers, job, records, saving):
    from torch import load
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    jobs = {name: job(**SHARDED) for name in ("killed", "damaged", "stored whole")}
    for each in jobs.values():
        shutil.copytree(saving.run_dir, each.run_dir)
    folders = {name: RunFolder(Path(j.run_dir)) for name, j in jobs.items()}
    last = {name: folder.checkpoint(4) for name, folder in folders.items()}
    shards = {name: folder.shards(last[name]) for name, folder in folders.items()}
    last["killed"].unlink()
    (shards["killed"] / ".metadata").unlink()
    max(shards["damaged"].glob("*.distcp")).write_bytes(b"half")
    # As earlier versions wrote it.
    dcp_to_torch_save(shards["stored whole"], workers.root / "whole.pt")
    whole = {f"arr_{n}": each.numpy() for n, each in load(workers.root / "whole.pt").items()}
    np.savez(last["stored whole"], **dict(np.load(last["stored whole"])) | whole)
    shutil.rmtree(shards["stored whole"])
    for name, record in workers.finish_all(jobs).items():
        assert record.timing.resumed_at_steps == [4 if name == "stored whole" else 3], name
        assert record.curve == records["full"].curve, name


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc is told what to keep.")
@pytest.mark.parametrize(("strategy", "kept_mb"), [("fsdp", 0), ("auto", 64)])
def test_only_a_sharded_run_gives_large_tensors_back_to_the_kernel(strategy, kept_mb):
    output = subprocess.check_output([sys.executable, "-c", FREEING, strategy], text=True)
    assert float(output) == pytest.approx(kept_mb, abs=8)
