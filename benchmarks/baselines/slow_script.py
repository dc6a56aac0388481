"""A training script with one planted cause of slowness: `slow_script.py LOOP CAUSE`.

Most causes sleep, so they cost little and stand out on a noisy machine. The line that should be
named for a cause ends in a comment with its name.
"""

import os
import sys
import tempfile
import time

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, Dataset

LOOP, CAUSE = sys.argv[1:3]
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
BATCH, STEPS = 8, 100_000
WORKERS = 1 if CAUSE == "worker" else 0
PASSES = 4 if CAUSE == "accumulation" else 1


def augment(sample):
    if CAUSE in ("input", "worker"):
        time.sleep(0.005)  # input, worker
    return sample


class Samples(Dataset):
    def __init__(self):
        self.x = torch.randn(8192, 16, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": augment(self.x[index]), "labels": index % 4}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        more = [nn.Tanh() for _ in range(400 if CAUSE == "anomaly" else 1)]
        self.layers = nn.Sequential(nn.Linear(16, 32), *more, nn.Linear(32, 4))
        self.table = nn.Parameter(torch.zeros(4_000_000 if CAUSE == "optimizer" else 4))

    def forward(self, x, labels):
        time.sleep(0.05 if CAUSE == "healthy" else 0.002 if PASSES > 1 else 0.01)  # healthy
        if CAUSE == "straggler" and RANK == 1:
            time.sleep(0.04)  # straggler
        return {"loss": nn.functional.cross_entropy(self.layers(x) + self.table[:4], labels)}


def after_step(step):
    if CAUSE == "host":
        time.sleep(0.04)  # host
    if CAUSE == "stalls" and step % 10 == 0 and RANK == 0:
        time.sleep(0.4)  # stalls


def slow_network(state, bucket):
    time.sleep(0.04 / PASSES)  # communication, accumulation
    reduced = distributed.all_reduce(bucket.buffer().div_(RANKS), async_op=True)
    return reduced.get_future().then(lambda done: done.value()[0])


def get_batch(samples, step):
    rows = [samples.x[(step * BATCH + n) % len(samples)] for n in range(BATCH)]
    time.sleep(0.04)  # by_hand
    return {"x": torch.stack(rows), "labels": torch.arange(BATCH) % 4}


def plain(model, samples):
    if RANKS > 1:
        distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
        if CAUSE in ("communication", "accumulation"):
            model.register_comm_hook(None, slow_network)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    loader = DataLoader(samples, BATCH, shuffle=True, num_workers=WORKERS)
    batches = (batch for _ in range(STEPS) for batch in loader)
    for step in range(1, STEPS):
        for _ in range(PASSES):
            batch = get_batch(samples, step) if CAUSE == "by_hand" else next(batches)
            (model(**batch)["loss"] / PASSES).backward()
        optimizer.step()  # optimizer
        optimizer.zero_grad()
        after_step(step)


def trainer(model, samples):
    import transformers

    class Callback(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            after_step(state.global_step)

    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(),
        per_device_train_batch_size=BATCH,
        max_steps=STEPS,
        dataloader_num_workers=WORKERS,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    transformers.Trainer(model, arguments, train_dataset=samples, callbacks=[Callback()]).train()


def lightning(model, samples):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def on_train_batch_end(self, *_):
            after_step(self.global_step)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=1e-3)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    fitter = lightning.Trainer(accelerator="cpu", devices=RANKS, max_steps=STEPS, **quiet)
    fitter.fit(Module(), DataLoader(samples, BATCH, shuffle=True, num_workers=WORKERS))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if CAUSE == "anomaly":
        torch.autograd.set_detect_anomaly(True)  # anomaly
    {"plain": plain, "trainer": trainer, "lightning": lightning}[LOOP](Network(), Samples())
