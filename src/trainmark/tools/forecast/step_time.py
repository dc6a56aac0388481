"""A step's time, from its ops and a card's rates of compute, memory and links."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from trainmark.machine.cards import Card
from trainmark.spec.run import RunSpec
from trainmark.spec.step_trace import Op, StepTrace
from trainmark.tools.forecast.memory import stored_width


class Shares(NamedTuple):
    """Of the vendor's figures, as kernels reach them. benchmarks/forecasts.py fits them."""

    matmul: float  # up to Ampere and Ada
    attention: float
    newer_matmul: float  # from Hopper on, where power and older kernels hold a card back more
    newer_attention: float
    memory: float
    exposed: float  # of the shorter of computing and communicating, which overlap


FITTED = Shares(0.82, 0.32, 0.68, 0.18, 0.6, 0.49)
TESTED_CARDS = ("NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3")
_NEWER = ("hopper", "blackwell", "cdna3")
RANGE, _UNTESTED_CARD, _UNTESTED_WORK = 1.2, 1.25, 1.5
# No published run bears on these, so time that rests on them widens the range.
_CONVOLUTION, _MASKED_ATTENTION = 0.7, 0.6  # of a matrix product's rate, and of flash attention's
_LINK = 0.75  # of its bandwidth, as NCCL reaches it
_HOST_S = {"view": 3e-6, "convolution": 40e-6, "matmul": 20e-6}
_HOST_S_A_KERNEL, _LEAST_KERNEL_S, _COLLECTIVE_S = 10e-6, 2e-6, 50e-6
NETWORK_GBIT_A_CARD = 200


@dataclass(frozen=True)
class StepTime:
    seconds: float
    range_factor: float
    limited_by: str  # compute, memory, communication or host


def step_time(
    trace: StepTrace,
    spec: RunSpec,
    card: Card,
    network_gbit_per_s: float | None = None,
    shares: Shares = FITTED,
) -> StepTime:
    cell, ranks = spec.cell, spec.shape.total_replicas or 1
    is_sharded = cell.strategy == "fsdp"
    bandwidth = shares.memory * card.memory_gb_per_s * 1e9
    device: defaultdict[str, float] = defaultdict(float)  # by phase, of one pass
    limits: defaultdict[str, float] = defaultdict(float)
    host = untested = 0.0
    for op in trace.ops:
        is_update = op.phase == "update"
        passes = 1 if is_update else cell.accumulate
        host += passes * op.calls * _HOST_S.get(op.work, _HOST_S_A_KERNEL)
        if op.work == "view":
            continue
        own = stored_width(spec) / ranks if is_update and is_sharded else 1
        computing = op.flops and op.flops / _rate(op, spec, card, shares)
        moving = own * op.moved_bytes / bandwidth
        seconds = op.calls * (max(computing, moving) + _LEAST_KERNEL_S)
        device[op.phase] += seconds
        limits["compute" if computing > moving else "memory"] += passes * seconds
        is_tested = op.work == "other" or (op.is_half and op.work in ("matmul", "attention"))
        untested += 0 if is_tested else passes * seconds

    link = _LINK * _link_rate(spec, card, network_gbit_per_s)
    sent, copied = _traffic(trace, spec)
    limits["memory"] += (seconds := cell.accumulate * copied / bandwidth)
    seconds += device["update"]
    for phase, size in sent.items():
        talking = size / link + bool(size) * len(trace.units) * _COLLECTIVE_S
        alone, passes = device[phase], cell.accumulate if is_sharded else 1
        added = passes * (max(0, talking - alone) + shares.exposed * min(alone, talking))
        seconds += cell.accumulate * alone + added
        limits["communication"] += added
    untested += limits["communication"] * (spec.shape.nodes > 1 or card.link_gb_per_s < 100)

    # The host queues kernels ahead of the device. Near the tie, each waits for the other at times.
    total = (seconds**4 + host**4) ** 0.25
    unsure = min(1.0, untested / total + (host / total) ** 2)
    factor = RANGE * _UNTESTED_WORK**unsure * _UNTESTED_CARD ** (card.name not in TESTED_CARDS)
    limit = "host" if host > seconds else max(limits, key=lambda name: limits[name])
    return StepTime(total, factor, limit)


def _rate(op: Op, spec: RunSpec, card: Card, shares: Shares) -> float:
    precision = "half" if op.is_half else "tf32" if spec.cell.precision == "tf32" else "float32"
    # Only the tensor cores of the newer cards outrun their power and their kernels.
    is_newer = card.generation in _NEWER and precision != "float32"
    matmul, attention = shares[2:4] if is_newer else shares[:2]
    share = {
        "matmul": matmul,
        "convolution": matmul * _CONVOLUTION,
        "attention": attention,
        "masked attention": attention * _MASKED_ATTENTION,
    }[op.work]
    return share * 1e12 * (card.tflops(precision) or card.tflops(spec.cell.precision) or math.nan)


def _link_rate(spec: RunSpec, card: Card, network_gbit_per_s: float | None) -> float:
    """A ring over several nodes leaves each of them through all of its adapters."""
    if spec.shape.nodes == 1:
        return card.link_gb_per_s * 1e9
    network = network_gbit_per_s or NETWORK_GBIT_A_CARD * (spec.shape.replicas or 1)
    return min(card.link_gb_per_s, network / 8) * 1e9


def _traffic(trace: StepTrace, spec: RunSpec) -> tuple[dict[str, float], float]:
    """The bytes that a card sends in each pass, and those that FSDP copies around them."""
    ranks = spec.shape.total_replicas or 1
    others = (ranks - 1) / ranks
    gradients = sum(unit.gradient_bytes for unit in trace.units)
    if spec.cell.strategy != "fsdp":
        return {"forward": 0, "backward": 2 * others * gradients}, 0
    root, *blocks = (unit.weight_bytes for unit in trace.units)
    forward, backward, reduced = root + sum(blocks), sum(blocks), stored_width(spec) * gradients
    sent = {"forward": others * forward, "backward": others * (backward + reduced)}
    return sent, 2 * (forward + backward) + gradients + reduced
