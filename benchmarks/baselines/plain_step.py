"""A plain training loop, which shares no code with trainmark. It prints its peak and its step.

python plain_step.py '{"library": "timm", "name": "resnet18", "shape": [64, 64, 3], ...}'
"""

import gc
import json
import sys
import time
from functools import partial
from itertools import accumulate

import torch
from torch.utils.checkpoint import checkpoint

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
AUTO = {
    "causal-lm": "AutoModelForCausalLM",
    "masked-lm": "AutoModelForMaskedLM",
    "classification": "AutoModelForSequenceClassification",
}


def model_of(case):
    if case["library"] == "timm":
        import timm

        model = timm.create_model(case["name"], num_classes=10, **case["args"])
        return model.to(memory_format=torch.channels_last)
    if case["library"] == "torchvision":
        import torchvision

        model = torchvision.models.get_model(case["name"], num_classes=10)
        return model.to(memory_format=torch.channels_last)
    import transformers

    config = transformers.AutoConfig.for_model(
        case["name"], use_cache=False, num_labels=10, **case["args"]
    )
    dtype = torch.bfloat16 if case["precision"] == "bfloat16" else torch.float32
    model = getattr(transformers, AUTO[case["task"]]).from_config(config, dtype=dtype)
    if case["lora"]:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(**case["lora"]))
    return model


def step_of(case):
    with torch.device(DEVICE):
        model = model_of(case).train()
        size, classes = (case["batch"], *case["shape"]), torch.randint(10, (case["batch"],))
        x = torch.rand(size).permute(0, 3, 1, 2) if len(size) == 4 else torch.randint(5, 200, size)
    blocks = [part for part in model.modules() if type(part).__name__.endswith("DecoderLayer")]
    for block in blocks if case["checkpointing"] else ():
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    is_mixed = case["precision"] == "mixed_bfloat16"
    if case["ranks"] > 1:
        shard(model, blocks, case["ranks"], is_mixed)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)

    def step():
        with torch.autocast(DEVICE, torch.bfloat16, enabled=is_mixed):
            if x.is_floating_point():
                loss = torch.nn.functional.cross_entropy(model(x).float(), classes)
            else:
                loss = model(x, labels=classes if case["task"] == "classification" else x).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def shard(model, blocks, ranks, is_mixed):
    """As one of so many ranks. The others do not exist, so it allocates but sends nothing."""
    from torch import distributed
    from torch.distributed import fsdp
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if distributed.is_initialized():
        distributed.destroy_process_group()
    distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    mesh = distributed.device_mesh.init_device_mesh(DEVICE, (ranks,))
    types = (torch.bfloat16, torch.float32) if is_mixed else ()
    for part in (*blocks, model):
        fsdp.fully_shard(part, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(*types))


def on_a_cpu(case):
    """From every allocation that PyTorch's profiler saw."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        (step := step_of(case))()
        with torch.profiler.record_function("measured"):
            step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    start = next(event.start_ns() for event in events if event.name() == "measured")
    changes = [event for event in events if event.name() == "[memory]"]
    totals = zip(changes, accumulate(event.nbytes() for event in changes), strict=True)
    return {"peak": max(total for event, total in totals if event.start_ns() >= start)}


def on_a_gpu(case):
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = case["precision"] == "tf32"
    torch.backends.cudnn.allow_tf32 = case["precision"] == "tf32"
    before, step = torch.cuda.memory_allocated(), step_of(case)
    for _ in range(3):
        step()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    steps, started = 0, time.perf_counter()
    while steps < 3 or time.perf_counter() < started + 1:
        step()
        steps += 1
    torch.cuda.synchronize()
    step_ms = 1000 * (time.perf_counter() - started) / steps
    peak = torch.cuda.max_memory_allocated() - before
    return {"peak": peak, "step_ms": step_ms if case["ranks"] == 1 else None}


for text in sys.argv[1:]:
    try:
        found = (on_a_gpu if DEVICE == "cuda" else on_a_cpu)(json.loads(text))
    except Exception as error:
        found = {"error": f"{type(error).__name__}: {error}"[:200]}
    print("\n" + json.dumps(found), flush=True)
    gc.collect()
    torch.cuda.empty_cache()
