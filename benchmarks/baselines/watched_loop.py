"""A plain loop whose step takes 10 ms: a small transformer, and then a wait for the rest."""

import sys
import time
from contextlib import nullcontext
from functools import partial

import torch
from torch import nn
from turn import Turn

FIXED_S = 0.007  # so that a process's own luck, which is some percent of its work, hides less

torch.set_num_threads(1)
layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
model = nn.Sequential(nn.Embedding(50, 16), nn.TransformerEncoder(layer, 2), nn.Linear(16, 50))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
traced = nullcontext
if "traceml" in sys.argv:
    import traceml_ai

    traceml_ai.init(mode="auto")
    traced = partial(traceml_ai.trace_step, model)

turn = Turn()
for ids in torch.utils.data.DataLoader(torch.randint(50, (10**6, 4)), 2):
    with traced():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(ids).mT, ids).backward()
        optimizer.step()
    until = time.perf_counter() + FIXED_S
    while time.perf_counter() < until:
        pass
    turn.took(1)
