"""What a CPU can show of PyTorch's GPU paths. benchmarks/gpu_check.py shows the rest."""

import json
import subprocess
import sys

import pytest

from trainmark.plan.resolve import resolve_studies
from trainmark.study.load import load_config

pytestmark = pytest.mark.slow

# In one process of its own, since PyTorch and TensorFlow clash in one.
PROGRAM = """
import inspect, json, sys, torch
from torch.utils._python_dispatch import TorchDispatchMode
from trainmark.networks.native.mlp import build
from trainmark.worker.torch.devices import hidden_in_graphs

batch, inputs, classes, units = map(int, sys.argv[1:])
seen = {"bytes": 0}
class Traffic(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view:
            seen["bytes"] += sum(t.nbytes for t in (*args, result) if torch.is_tensor(t))
        return result
torch.manual_seed(0)
model = build((inputs,), classes, units).to("meta")
with Traffic():
    model(torch.empty(batch, inputs, device="meta")).sum().backward()

def segment(device, pool, total, allocated):
    sizes = {"total_size": total, "allocated_size": allocated}
    return {"device": device, "segment_pool_id": pool, **sizes}
segments = [segment(1, (0, 0), 500, 100), segment(1, (0, 1), 80, 10), segment(0, (0, 1), 9, 0)]
seen["hidden"] = hidden_in_graphs([*segments, segment(1, (2, 0), 5, 0)], 1)
source = inspect.getsource(torch.cuda.memory) + inspect.getsource(torch.cuda._memory_viz)
documented = torch.cuda.memory._snapshot.__doc__
seen["keys_are_pytorchs"] = all(f"{k}:" in documented or f'["{k}"]' in source for k in segments[0])
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def seen():
    [fleet] = resolve_studies(load_config([], {"run": "fleet"}))
    [spec] = {
        spec.key: spec
        for spec in fleet.specs
        if (spec.cell.network, spec.cell.device) == ("memory-bound", "each-gpu")
    }.values()
    sizes = spec.cell.batch, *spec.data.input_shape, spec.data.classes, spec.network.args["units"]
    return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM, *map(str, sizes)]))


def test_the_fleets_memory_bound_step_keeps_an_h100_busy_for_milliseconds(seen):
    assert seen["bytes"] / 3.35e12 > 0.005


def test_the_free_part_of_a_cuda_graphs_pool_counts_as_used(seen):
    assert (seen["hidden"], seen["keys_are_pytorchs"]) == (75, True)
