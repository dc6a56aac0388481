"""The paths that gpu_check.py tries, and what their records must show. A new path is a new row."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from statistics import median
from typing import Any

from trainmark.spec.cell import Cell, Framework, Kind, always_compiles
from trainmark.spec.run import (
    ALL_REDUCE,
    NO_DATA,
    DataSpec,
    NetworkSpec,
    Optimizer,
    RunSpec,
    Shape,
    Tokens,
    Training,
)
from trainmark.spec.support import unsupported_reason

TOO_LARGE = "too-large"
TOO_LARGE_SOURCE = """
import keras
def build(shape, classes, times):
    wide = [keras.layers.UpSampling2D(times), keras.layers.Conv2D(8, 3)]
    end = [keras.layers.GlobalMaxPooling2D(), keras.layers.Dense(classes)]
    return keras.Sequential([keras.Input(shape), *wide, *end])
"""
# A decoder of a few lines, so that the native paths need nothing but PyTorch.
DECODER = "decoder"
DECODER_SOURCE = """
from torch import nn
class Decoder(nn.Module):
    def __init__(self, vocabulary, width):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.blocks = nn.ModuleList(AttentionBlock(width) for _ in range(2))
    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)
class AttentionBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.parts = nn.LayerNorm(width), nn.Linear(width, 3 * width)
    def forward(self, x):
        q, k, v = self.parts(self.norm(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + attended.transpose(1, 2).flatten(2)
def build(shape, vocabulary, width):
    return Decoder(vocabulary, width)
"""
# Its experts are one grouped product, which autocast leaves alone, as transformers' are.
EXPERTS = "experts"
EXPERTS_SOURCE = """
import torch
from torch import nn
class Mixture(nn.Module):
    def __init__(self, vocabulary, width, casts):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.router, self.casts = nn.Linear(width, 4), casts
        self.up = nn.Parameter(torch.randn(4, width, 4 * width) / width)
        self.down = nn.Parameter(torch.randn(4, 4 * width, width) / width)
    def forward(self, ids):
        x = self.embed(ids).flatten(0, 1)
        share, chosen = self.router(x).softmax(1).max(1)
        order, ends = chosen.argsort(), chosen.bincount(minlength=4).cumsum(0).int()
        dtype = torch.bfloat16 if self.casts else torch.float32
        y = torch._grouped_mm(x[order].to(dtype), self.up.to(dtype), ends)
        y = torch._grouped_mm(y.relu(), self.down.to(dtype), ends)
        return self.head(y[order.argsort()] * share[:, None]).unflatten(0, ids.shape)
def build(shape, vocabulary, width, casts):
    return Mixture(vocabulary, width, casts)
"""
TUNED = "tuned"  # a pretrained model of transformers
SCRIPT = "script"
SCRIPT_SOURCE = """
import sys, torch
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(512, 512, device=device)
optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(device)
loader = torch.utils.data.DataLoader(torch.rand(20 * int(sys.argv[1]), 512), int(sys.argv[1]))
while True:
    for batch in loader:
        optimizer.zero_grad()
        scaler.scale(model(batch.to(device)).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    with torch.no_grad():
        model(batch.to(device))
"""
SOURCES = {TOO_LARGE: TOO_LARGE_SOURCE, DECODER: DECODER_SOURCE, EXPERTS: EXPERTS_SOURCE}
# A sample's shape, by the type of the input: images, sequences and tokens.
SHAPES: dict[Kind, dict[str, tuple[int, ...]]] = {
    "gpu": {"uint8": (32, 32, 3), "float32": (50, 128), "int32": (64,)},
    "cpu": {"uint8": (8, 8, 3), "float32": (8, 16), "int32": (8,)},
}
Record = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    network: str
    inputs: str = "uint8"
    axes: dict[str, Any] = field(default_factory=dict)  # of the cell
    args: dict[str, Any] = field(default_factory=dict)  # of the network
    several: bool = False  # on every GPU
    streamed: bool = False
    status: str = "ok"
    native: bool = False  # PyTorch with no Keras
    memory_mb: int | None = None
    layout: Any = None  # of its chat data
    lora: dict[str, Any] | None = None
    implementation: Any = None  # of the optimizer
    series: str | None = None  # the function in gpu_check_series.py that runs and compares several


def _decoder(**axes: Any) -> Trial:
    return Trial(DECODER, "int32", axes, native=True)


def _tuned(layout: str, lora: dict[str, Any] | None = None, **axes: Any) -> Trial:
    several = "strategy" in axes
    return Trial(TUNED, "int32", axes, several=several, native=True, layout=layout, lora=lora)


def _experts(casts: bool, status: str) -> Trial:
    axes = {"precision": "mixed_bfloat16"}
    return Trial(EXPERTS, "int32", axes, {"casts": casts}, status=status, native=True)


# The most telling first, in case time runs out.
PATHS = {
    "convolution": Trial("cnn10"),
    "native": Trial("cnn10", native=True),
    "native-bfloat16": _decoder(precision="mixed_bfloat16"),
    "native-ddp": replace(_decoder(strategy="mirrored", accumulate=2), several=True),
    "native-fsdp": replace(_decoder(strategy="fsdp", checkpointing=True), several=True),
    "native-bfloat16-weights": _decoder(precision="bfloat16"),
    "native-fsdp-bfloat16": replace(
        _decoder(strategy="fsdp", precision="mixed_bfloat16"), several=True
    ),
    "script": Trial(SCRIPT, native=True),
    "lora": _tuned("answers", {"r": 8}, precision="bfloat16", checkpointing=True),
    "lora-fsdp": _tuned("answers", {"r": 8}, precision="bfloat16", strategy="fsdp"),
    "packed-fsdp": _tuned("packed", precision="mixed_bfloat16", strategy="fsdp"),
    "seq2seq": replace(_tuned("pairs"), implementation="foreach"),
    "native-turns": Trial("cnn10", native=True, series="in_turns"),
    "native-experts": _experts(True, "ok"),
    "oom": Trial(TOO_LARGE, status="oom"),
    "cudnn-lstm": Trial("lstm-small", "float32", {"rnn_kernel": "cudnn"}),
    "replicas": Trial("mnist-cnn", several=True),
    "bfloat16": Trial("cnn10", axes={"precision": "mixed_bfloat16"}),
    "float16": Trial("mnist-cnn", axes={"precision": "mixed_float16"}),
    "tf32": Trial("mnist-cnn", axes={"precision": "tf32"}),
    "tokens": Trial("transformer", "int32", args={"depth": 1}),
    "streamed": Trial("mlp", streamed=True),
    "fit": Trial("mnist-cnn", axes={"loop": "fit"}),
    "masked-gru": Trial("gru", "float32"),
    "generic-lstm": Trial("lstm-small", "float32", {"rnn_kernel": "generic"}),
    "block-lstm": Trial("lstm-small", "float32", {"rnn_kernel": "block"}),
    "jit": Trial("mnist-cnn", axes={"jit": True}),
    "replicas-jit": Trial("mnist-cnn", axes={"jit": True}, several=True),
    "mirrored": Trial("gru", "float32", {"strategy": "mirrored"}),
    "native-float16": _decoder(precision="mixed_float16"),
    "native-streamed": Trial("cnn10", native=True, streamed=True, series="streamed"),
    "native-lstm": Trial("lstm-small", "float32", {"rnn_kernel": "cudnn"}, native=True),
    "native-capped": Trial("wrn-28-10", native=True, memory_mb=256, status="oom"),
    "native-float32-experts": _experts(False, "invalid"),
    "native-jit": replace(_decoder(jit=True, precision="mixed_bfloat16"), series="compiled_twice"),
    "native-graphs": replace(
        _decoder(jit=True, precision="mixed_bfloat16", compile_mode="reduce-overhead"),
        series="graphed",
    ),
    "all-reduce": Trial(ALL_REDUCE, several=True, native=True),
    "memory-bound": Trial("mlp", "float32", args={"units": 32768}, native=True, series="busy"),
    "native-max": Trial("mlp", args={"units": 32768}, native=True, series="largest_batch"),
    "turns": Trial("cnn10", series="in_turns"),
}


def spec_of(trial: Trial, framework: Framework, kind: Kind, devices: int) -> RunSpec:
    on_gpu, replicas = kind == "gpu", devices if trial.several else 1
    batch, samples = (128 * replicas, 8192) if on_gpu else (8 * replicas, 512)
    sample = SHAPES[kind][trial.inputs]
    data = DataSpec(f"random-{trial.inputs}", f"{kind}-{trial.inputs}", sample, 10, samples, 64)
    # The LSTM stack has no head, so it has nothing to learn.
    headless = trial.network.startswith("lstm")
    optimizer = Optimizer("none", 0.0) if headless else Optimizer("sgd", 0.01, 0.9)
    network = NetworkSpec(builtin=trial.network, args=trial.args) if trial.args else NetworkSpec()
    if trial.network == TOO_LARGE:
        # A terabyte: on a GPU for the batch, and on a CPU for the two samples that build the
        # network, since a host would grant a smaller request and then swap.
        batch = samples
        network = NetworkSpec(function="build", args={"times": 64 if on_gpu else 2**15})
    if trial.network in (DECODER, EXPERTS):
        args = {"width": 512 if on_gpu else 64} | trial.args
        network = NetworkSpec(function="build", args=args, task="causal-lm", metric="loss")
        optimizer = Optimizer("adamw", 0.001, weight_decay=0.1, clip_norm=1.0, warmup_steps=10)
    if trial.network == TUNED:
        inputs = ("input_ids", "attention_mask", *["position_ids"] * (trial.layout == "packed"))
        digest, tokens = f"{kind}-{trial.layout}", Tokens(256, pad=0, layout=trial.layout)
        data = replace(data, digest=digest, inputs=inputs, tokens=tokens)
        task = "seq2seq" if trial.layout == "pairs" else "causal-lm"
        network = NetworkSpec(
            library="transformers", pretrained=True, task=task, metric="loss", lora=trial.lora
        )
        optimizer = Optimizer("adamw", 0.001, clip_norm=1.0, implementation=trial.implementation)
    if trial.network == SCRIPT:
        network = NetworkSpec(command=(sys.executable, "-c", SCRIPT_SOURCE, "{batch}"))
    data = NO_DATA if trial.network in (SCRIPT, ALL_REDUCE) else data
    device = f"{kind}-x{replicas}" if trial.several else kind
    device += "-native" * trial.native  # or its records would join those of Keras on PyTorch
    cell = Cell(trial.network, device, batch, framework, **trial.axes)
    cell = replace(cell, jit=cell.jit or always_compiles(framework, kind))
    training = Training(optimizer, seconds=1.5 if on_gpu else 0.3)
    training = replace(training, device_data_mb=0) if trial.streamed else training
    shape = Shape(kind, replicas, memory_mb=trial.memory_mb)
    network = replace(network, native=trial.native)
    return RunSpec(cell, shape, data, training, network, rehearsal=not on_gpu)


def why_not(trial: Trial, spec: RunSpec) -> str | None:
    cell = spec.cell
    if trial.native and cell.framework != "torch":
        return "It is PyTorch's own."
    # DDP and FSDP still go through NCCL on one GPU.
    if trial.several and spec.shape.replicas == 1 and trial.network not in (DECODER, TUNED):
        return "It needs several GPUs."
    if trial.network == TUNED and not find_spec("peft"):
        return "It needs transformers and peft."
    in_keras = cell.framework == "torch" and not trial.native
    if in_keras and (cell.precision, spec.shape.kind) == ("mixed_float16", "cpu"):
        return "Under PyTorch on a CPU, Keras multiplies float16 matrices in float32."
    return unsupported_reason(spec)


def step_seconds(record: Record) -> float:
    return float(sum(record["timing"]["window_s"]) / sum(record["timing"]["window_steps"]))


def problems(trial: Trial, spec: RunSpec, record: Record) -> Iterator[str]:
    # Only the worker finds that a card lacks a type, as a V100 lacks bfloat16.
    lacks = record["status"] == "unsupported" and "compute capability" in record["reason"]
    if record["status"] != trial.status and not lacks:
        yield f"expected {trial.status}"
    if record["status"] == trial.status == "invalid" and "ran in float32" not in record["reason"]:
        yield "expected the experts' type as the reason"
    if hosts := record.get("open_to_the_network"):
        yield f"sockets: it listened on {', '.join(hosts)}"
    if record["status"] == "ok" and trial.native:
        yield from _native_problems(trial, spec, record["evidence"])
    if record["status"] == "ok" and trial.network == SCRIPT:
        yield from filter(None, [record["watched"]["unaudited"]])
    if record["status"] == "ok" and spec.data != NO_DATA:
        yield from _evidence_problems(trial, spec, record["evidence"])
        yield from _cost_problems(spec, record["cost"], record["timing"])
        if not record["fingerprint"]:
            yield "evidence: there is no fingerprint"


def _native_problems(trial: Trial, spec: RunSpec, evidence: Record) -> Iterator[str]:
    facts = {
        TUNED: ["attention", "parameter_shares", "parameter_type"],
        DECODER: ["attention", "parameter_shares", "micro_batches"],
        SCRIPT: ["devices", "compute_type", "input_wait_share", "replica_batches"],
        ALL_REDUCE: ["transport", "replicas_agree"],
    }.get(trial.network, [])
    yield from (f"evidence: {fact} is unknown" for fact in facts if evidence[fact] is None)
    if not evidence["native"]:
        yield "evidence: it ran through Keras"
    if trial.network == DECODER and evidence["attention"] in ("none", "eager", "math"):
        yield f"attention: a fused kernel should have run, and {evidence['attention']} did"
    if evidence["recompiles"]:
        yield "compiling: it happened again while the run was timed"


def _is_opaque(spec: RunSpec) -> bool:
    """JAX tells a step's types and device memory only from its program, which `fit` hides."""
    return (spec.cell.framework, spec.cell.loop) == ("jax", "fit")


def _evidence_problems(trial: Trial, spec: RunSpec, evidence: Record) -> Iterator[str]:
    facts = ["devices", "compiled", "rnn_kernel", *([] if _is_opaque(spec) else ["compute_type"])]
    if spec.shape.kind == "gpu":
        facts += ["to_device_bytes", "to_host_bytes", "transport"]
        facts += ["replica_batches"] if spec.cell.loop == "tuned" else []
    yield from (f"evidence: {fact} is unknown" for fact in facts if evidence.get(fact) is None)
    replicas = spec.shape.replicas or 1
    if evidence.get("replica_batches") not in (None, [spec.cell.batch // replicas] * replicas):
        yield f"replicas: they got {evidence['replica_batches']} rows of {spec.cell.batch}"
    if replicas > 1 and evidence.get("transport") == "none":
        yield "replicas: no all-reduce was seen"
    if spec.cell.loop == "tuned" and (evidence["feed"] == "streamed") != trial.streamed:
        yield f"feed: it was {evidence['feed']}"
    if trial.streamed and evidence.get("to_device_bytes") == 0:
        yield "traffic: streamed batches were not seen to reach the device"


def _cost_problems(spec: RunSpec, cost: Record, timing: Record) -> Iterator[str]:
    step_s = median(s / n for s, n in zip(timing["window_s"], timing["window_steps"], strict=True))
    # Without a sync, steps seem to take only as long as queueing them. Winograd's convolutions
    # can beat the matmul rate, but by no more than their fourfold saving.
    rate = 3 * (cost["forward_flops"] or 0) * spec.cell.batch / step_s
    if not rate or rate > 4 * (cost["ceiling_flops_per_s"] or 0):
        yield "sync: the steps were faster than the device, or one of the two rates is unknown"
    memory_mb = cost["device_memory_mb" if spec.shape.kind == "gpu" else "host_memory_mb"]
    if not _is_opaque(spec) and (memory_mb or 0) < 4 * cost["parameters"] / 2**20:
        yield "memory: the peak is unknown, or less than the weights"
    if spec.cell.network == EXPERTS:  # each product once forward and twice backward
        least = 6 * 8 * spec.network.args["width"] ** 2 * (spec.data.input_shape[0] - 1)
        if (cost["training_flops"] or 0) < least:
            yield f"FLOPs: {cost['training_flops']} leave out the experts' {least}"
    if cost["energy_j"] is not None:
        watts = cost["energy_j"] / sum(timing["window_s"]) / (spec.shape.replicas or 1)
        if not 10 < watts < 1500:
            yield f"energy: {watts:.0f} W is no GPU's"
