"""A small training script. Each word on its command line plants a bug or makes a harmless change.

python planted.py text|images [bfloat16] [CHANGE ...]
"""

import os
import sys
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

kind, *words = sys.argv[1:]
on = set(words).__contains__
ranks = int(os.environ.get("WORLD_SIZE", 1))
WIDTH, HEADS, LENGTH, BATCH = 64, 4, 32, 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.later_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.drop = nn.Dropout(0.3 if on("dropout-rate") else 0.1)

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        seen = None if mask is None else mask[:, None, None].bool()
        if on("attention-kernel"):
            rate = self.drop.p * self.training
            mixed = functional.scaled_dot_product_attention(q, k, v, seen, dropout_p=rate)
        else:
            scores = q @ k.mT / (1 if on("attention-scale") else q.shape[-1] ** 0.5)
            scores = scores if seen is None else scores.masked_fill(~seen, -torch.inf)
            mixed = self.drop(scores.softmax(-1)) @ v
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.drop(self.down(functional.gelu(self.up(self.later_norm(x)))))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(100, WIDTH), nn.LayerNorm(WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x, mask):
        x = self.embedding(x)
        for block in self.blocks:
            if on("checkpointing"):
                x = torch.utils.checkpoint.checkpoint(block, x, mask, use_reentrant=False)
            else:
                x = block(x, mask)
        return self.norm(x).mean(1)


class Pictures(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)]
        self.drop = nn.Dropout(0.3 if on("dropout-rate") else 0.1)
        self.layers = nn.Sequential(*layers, nn.Conv2d(32, WIDTH, 3), nn.ReLU())
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x, mask):
        x = x.contiguous(memory_format=torch.channels_last) if on("channels-last") else x
        return self.drop(self.norm(self.layers(x).mean((2, 3))))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder() if kind == "text" else Pictures()
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, x, attention_mask=None):
        features = self.encoder(x, attention_mask)
        return self.head(features.detach() if on("detached") else features)


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, mask, y = super().__getitem__(index)
        if kind == "images":
            x = x.flip(-1) if torch.rand(()) < 0.5 else x
            x = x if on("unnormalized") else (x - 0.5) / 0.29
        return x, mask, y


data = torch.Generator().manual_seed(0)
lengths = torch.where(torch.rand(512, generator=data) < 0.25, LENGTH - 1, LENGTH)
masks = (torch.arange(LENGTH) < lengths[:, None]).long()
inputs = torch.randint(1, 100, (512, LENGTH), generator=data) * masks
if kind == "images":
    inputs = torch.rand(512, 3, 16, 16, generator=data)
labels = torch.randint(10, (512,), generator=data)
if on("other-order"):
    inputs, masks, labels = inputs.flip(0), masks.flip(0), labels.flip(0)
dataset = Augmented(inputs, masks, labels)

model = trained = Classifier()
if on("extra-draws"):
    torch.rand(7)
if on("frozen-layer"):
    model.encoder.norm.requires_grad_(False)
weights = [w for name, w in model.named_parameters() if not (on("left-out") and "head" in name)]
settings = {
    "lr": 1.2e-3 if on("rate") else 1e-3,
    "betas": (0.9, 0.95 if on("betas") else 0.999),
    "weight_decay": 0.0 if on("no-decay") else 0.01,
    **({"fused": True} if on("fused") else {"foreach": on("foreach")}),
}
groups = [weights[:3], weights[3:]] if on("two-optimizers") else [weights]
optimizers = [torch.optim.AdamW(group, **settings) for group in groups]
schedules = [torch.optim.lr_scheduler.LinearLR(each, 0.5, total_iters=10) for each in optimizers]
if ranks > 1:
    torch.distributed.init_process_group(
        "gloo", os.environ.get("RENDEZVOUS"), rank=int(os.environ["RANK"]), world_size=ranks
    )
    trained = nn.parallel.DistributedDataParallel(model)
    trained = model if on("unsynced") else trained
if on("compile"):
    trained = torch.compile(trained)
model.train(not on("eval-mode"))

parts = 4 if on("accumulation") or on("undivided") else 1
loader = DataLoader(
    dataset,
    BATCH // parts // ranks,
    sampler=DistributedSampler(dataset) if ranks > 1 else None,
    shuffle=ranks == 1,
    num_workers=2 * on("workers"),
    generator=torch.Generator().manual_seed(5) if on("other-shuffle") else None,
)
scaler = torch.amp.GradScaler("cpu", enabled=on("scaler"))
first = None
for _ in range(1000):
    for number, batch in enumerate(loader, 1):
        first = first or batch
        x, mask, y = first if on("stuck-batch") else batch
        if on("half-batch"):
            x, mask, y = x[::2], mask[::2], y[::2]
        waits = on("no-sync") and number % parts
        with trained.no_sync() if waits else nullcontext():
            with torch.autocast("cpu", enabled=on("bfloat16")):
                logits = trained(x, attention_mask=None if on("mask") else mask)
            logits = logits.softmax(-1) if on("double-softmax") else logits
            y = y.roll(1) if on("label-shift") else y
            loss = functional.cross_entropy(
                logits.float(), y, label_smoothing=0.1 * on("smoothing")
            )
            loss = loss * (2 if on("loss-scale") else 1) / (1 if on("undivided") else parts)
            scaler.scale(loss).backward()
        if number % parts == 0:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            if not on("no-clipping"):
                nn.utils.clip_grad_norm_(weights, 0.25)
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                scaler.step(optimizer)
                if not on("no-schedule"):
                    schedule.step()
                if not on("no-zero-grad"):
                    optimizer.zero_grad(set_to_none=not on("zeros"))
            scaler.update()
        if not on("no-logging"):
            loss.item()
