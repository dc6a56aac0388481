"""Unedited scripts under the real launcher and worker. They sleep, so their floors are known."""

import re
from itertools import accumulate

import pytest
from support.scripts import launched

from trainmark.analysis.run import measure

pytestmark = pytest.mark.slow
UNBATCHED = {"batch": None}
START = """
import os, sys, time, torch
from torch import nn
from torch.utils.data import DataLoader

class Net(nn.Linear):
    def forward(self, x, labels=None, attention_mask=None):
        time.sleep(0.02)
        return {"loss": super().forward(x.float()).square().mean()}

model, rows = Net(8, 1), torch.rand(4000, 8)
"""
# Each has the samples of a step, and its passes through a model that sleeps.
LOOPS = {
    "accumulation with a scaler and no loader": (12, 3, """
optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu")
while True:
    for _ in range(3):
        scaler.scale(model(rows[:4])["loss"]).backward()
    scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
"""),
    "a GAN": (6, 3, """
maker = nn.Linear(2, 8)
judging, making = (torch.optim.Adam(each.parameters()) for each in (model, maker))
for real in DataLoader(rows, 6):
    model(real)["loss"].backward()
    fake = maker(torch.randn(6, 2))
    model(fake.detach())["loss"].backward(); judging.step()
    model(fake)["loss"].backward(); making.step()
"""),
    "by hand, time first, with a second look": (5, 2, """
class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(8, 8), model
    def forward(self, x):
        return self.head(self.rnn(x)[0])["loss"]
net = Recurrent()
while True:
    x = torch.rand(7, 5, 8)
    net.zero_grad(); net(x).backward()
    for weight in net.parameters():
        weight.data -= 0.01 * weight.grad
    print(net(x.clone()).item())
"""),
    "a compiled step": (4, 1, """
layer = nn.Linear(8, 1)
optimizer = torch.optim.Adam(layer.parameters())
@torch.compile(backend="eager")
def step(x):
    layer(x).sum().backward(); optimizer.step(); optimizer.zero_grad()
for x in DataLoader(rows, 4):
    time.sleep(0.02); step(x)
"""),
    "a cycled `timed`": (4, 1, """
import itertools
from trainmark import timed
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for x in itertools.cycle(timed(DataLoader(rows[:20], 4))):
    model(x)["loss"].backward(); optimizer.step(); optimizer.zero_grad()
"""),
    "Trainer": (16, 4, """
from transformers import Trainer, TrainingArguments
settings = TrainingArguments(
    "out", per_device_train_batch_size=4, gradient_accumulation_steps=4, use_cpu=True
)
Trainer(model, settings, train_dataset=[{"x": row} for row in rows]).train()
"""),
}  # fmt: skip


@pytest.mark.parametrize("loop", LOOPS)
def test_a_step_is_an_update_with_all_that_went_into_it(tmp_path, loop):
    samples, passes, code = LOOPS[loop]
    [record], [log] = launched(tmp_path, START + code, "python train.py", grid=UNBATCHED, steps=9)
    assert (record.status, record.warnings) == ("ok", []), log
    run = measure(record)
    assert (sum(record.timing.window_steps), run.samples_per_step) == (9, samples)
    assert run.step_ms > 20 * passes


def test_no_value_is_read_and_no_device_is_waited_for_inside_a_window(tmp_path):
    script = f"""{START}
from trainmark.watcher.stopwatch import stopwatch
def noting(owner, name):
    plain = getattr(owner, name)
    setattr(owner, name, lambda *a: (print("sync", stopwatch.steps), plain(*a))[1])
for name in ("item", "tolist", "__bool__", "__int__", "__float__"):
    noting(torch.Tensor, name)
noting(stopwatch.devices, "wait")
optimizer, ids = torch.optim.SGD(model.parameters(), 0.01), torch.ones(4, 8).long()
while True:
    model(ids, attention_mask=ids)["loss"].backward(); optimizer.step()
"""
    [record], [log] = launched(tmp_path, script, "python train.py", steps=40, warmup_steps=1)
    ends = set(accumulate([2, *record.timing.window_steps]))
    synced = {int(step) for step in re.findall(r"sync (\d+)", log)}
    assert len(ends) < 20
    assert synced & set(range(2, 43)) == ends


def test_lightning_s_evaluation_is_left_out_and_padding_is_not_counted(tmp_path):
    script = f"""{START}
import lightning
class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model
    def training_step(self, x):
        return self.model(x, attention_mask=x > 0)["loss"]
    def validation_step(self, x):
        self.model(x); time.sleep(1.5)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
ids = torch.tensor([[5, 6, 7, 0, 0, 0, 0, 0]] * 28)
trainer = lightning.Trainer(logger=False, enable_checkpointing=False, num_sanity_val_steps=0)
trainer.fit(Lit(), DataLoader(ids, 4), DataLoader(ids[:1]))
"""
    [record], [log] = launched(tmp_path, script, "python train.py", grid=UNBATCHED, steps=10)
    assert record.status == "ok", log
    assert (sum(record.timing.window_samples), sum(record.timing.window_tokens)) == (40, 120)
    assert 10 * 0.02 < sum(record.timing.window_s) < 1.5


def test_a_loader_s_workers_gain_nothing_in_turns_and_their_wait_is_shown(tmp_path):
    script = f"""{START}
class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 9999
    def __getitems__(self, indices):
        time.sleep(0.16)
        return rows[: len(indices)].unbind()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for x in DataLoader(Slow(), 8, num_workers=int(sys.argv[1])):
    model(x)["loss"].backward(); optimizer.step(); optimizer.zero_grad()
"""
    grid = {"args.workers": [1, 2]}
    records, _ = launched(
        tmp_path, script, "python train.py {workers}", grid=grid, steps=16, interleave=True
    )
    for record, workers in zip(records, [1, 2], strict=True):
        assert measure(record).step_ms > 0.97 * 160 / workers
        assert record.evidence.input_wait_share > 0.3
        assert (record.evidence.devices, record.evidence.compute_type) == (["CPU:0"], "float32")


RANKS = f"""{START}
def work(rank):
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1"), os.environ.setdefault("MASTER_PORT", "12355")
    torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
    shared = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for number, x in enumerate(DataLoader(rows, 4)):
        if sys.argv[1] == "oom" and number == 3:
            time.sleep(999 * (rank == 0))
            raise torch.OutOfMemoryError("CUDA out of memory.")
        shared(x)["loss"].backward(); optimizer.step(); optimizer.zero_grad()

if __name__ == "__main__":
    if "RANK" in os.environ:
        work(int(os.environ["RANK"]))
    torch.multiprocessing.spawn(work, nprocs=2)
"""


def test_spawned_ranks_with_one_port_take_turns_and_are_counted_together(tmp_path):
    records, logs = launched(
        tmp_path,
        RANKS,
        "python train.py {n}",
        device={"kind": "cpu", "replicas": 2},
        grid={"args.n": [1, 2]},
        interleave=True,
    )
    for record, log in zip(records, logs, strict=True):
        assert (record.status, bool(record.launch.turns)) == ("ok", True), log
        seen = record.evidence
        assert (seen.replica_batches, seen.devices) == ([4, 4], ["CPU:0", "CPU:1"])
        assert (seen.transport, measure(record).samples_per_step) == ("gloo", 8)


def test_one_rank_out_of_memory_under_torchrun_is_out_of_memory(tmp_path):
    command = "torchrun --standalone --nproc-per-node {replicas} train.py oom"
    [record], [log] = launched(tmp_path, RANKS, command, device={"kind": "cpu", "replicas": 2})
    assert record.status == "oom", log


@pytest.mark.parametrize(
    ("code", "status", "reason"),
    [
        ("while True: model(rows[:2])['loss'].backward()", "failed", "never updates its weights"),
        ("while True: model(rows[:2]); optimizer.step()", "failed", "gets no gradients"),
        (
            "for n in range(999):\n    loss = model(rows[:2])['loss']\n    if n == 12: break\n"
            "    loss.backward(); optimizer.step()",
            "failed",
            "gave up",
        ),
        (
            "for n in range(999): (model(rows[:2])['loss'] / (n < 9)).backward(); optimizer.step()",
            "diverged",
            "weights were not finite",
        ),
    ],
)
def test_a_script_that_does_not_train_is_not_ok(tmp_path, code, status, reason):
    script = f"{START}optimizer = torch.optim.SGD(model.parameters(), 0.01)\n{code}"
    script = script.replace("0.02", "0.002") if "while" in code else script
    [record], _ = launched(tmp_path, script, "python train.py", steps=50, patience_seconds=2)
    assert (record.status, reason in record.reason) == (status, True), record.reason


def test_jax_is_waited_for_although_pytorch_is_imported(tmp_path):
    script = """
import time, torch, jax, jax.numpy as jnp
from trainmark import timed
slowly = lambda x: (time.sleep(0.03), x)[1]
step = jax.jit(lambda w: jax.pure_callback(slowly, w, w @ w))
w = jnp.eye(300)
for _ in timed(range(10**6)):
    w = step(w)
"""
    [record], [log] = launched(tmp_path, script, "python train.py", warmup_steps=3)
    assert measure(record).step_ms > 30, log


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_keras_s_fit_is_timed_and_audited_unedited(tmp_path, backend):
    script = """
import os, sys, numpy as np
os.environ["KERAS_BACKEND"] = sys.argv[1]
import keras
model = keras.Sequential([keras.layers.Dense(16), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
model.compile("adam", "mse")
x = np.random.rand(3000, 8)
if sys.argv[1] == "tensorflow":
    import time, tensorflow as tf
    slowly = tf.numpy_function(Tout=tf.float64)(lambda x: time.sleep(0.01) or x)
    wait = lambda x: tf.ensure_shape(slowly(x), x.shape)
    batches = tf.data.Dataset.from_tensor_slices(x).batch(24).map(lambda x: (wait(x), x[:, 0]))
    model.fit(batches.prefetch(40), epochs=999, verbose=0)
model.fit(x, x.sum(1), batch_size=24, epochs=999, validation_split=0.1, verbose=0)
"""
    command, is_audited = f"python train.py {backend}", backend == "jax"
    [record], [log] = launched(
        tmp_path, script, command, grid=UNBATCHED, steps=40, audit=is_audited
    )
    assert (record.status, record.watched.step) == ("ok", "fit"), log
    assert measure(record).samples_per_step == pytest.approx(24)
    assert is_audited or measure(record).step_ms > 9.5
    if is_audited:
        plain, nudged = record.watched.first_steps
        assert plain.losses == pytest.approx(nudged.losses, rel=1e-3)
        assert [len(each.updates) for each in plain.parameters] == [3] * 4
