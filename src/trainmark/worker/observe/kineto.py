"""The trace that PyTorch's profiler exports."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trainmark.worker.observe.profile import Event, Profile, Transfer, type_name

# Where each has its two operands. A mixture's experts are one grouped product.
_HEAVY = {
    **dict.fromkeys(("aten::mm", "aten::bmm", "aten::_grouped_mm"), (0, 1)),
    **dict.fromkeys(("aten::addmm", "aten::baddbmm"), (1, 2)),
    "aten::convolution": (0, 1),
    "aten::convolution_backward": (0, 2),
    "aten::_cudnn_rnn": (0, 3),
}
_COLLECTIVES = ("nccl:", "gloo:")
# For a trace without the operands' types: how cuBLAS, cuDNN and rocBLAS name their kernels.
_KERNEL_TYPES = {
    "bfloat16": r"bf16|Cijk_\w{9}_BB|^nvjet_(sm\d+_)?t",
    "float16": r"fp?16|_h\d*(gemm|cudnn)|Cijk_\w{9}_H|^nvjet_(sm\d+_)?h",
    "float32": r"f32|_s(1688)?gemm|_scudnn|Cijk_\w{9}_S|^nvjet_(sm\d+_)?sss",
}
_PRODUCT = re.compile(r"gemm|[sh]\d*cudnn|^Cijk_|^nvjet")
_COPIES = {"Memcpy HtoD": True, "Memcpy DtoH": False}


def read_kineto(path: Path) -> Profile:
    by_kind: dict[str, list[dict[str, Any]]] = {}
    for entry in json.loads(path.read_bytes())["traceEvents"]:
        by_kind.setdefault(entry.get("cat"), []).append(entry)
    ops, kernels = by_kind.get("cpu_op", []), by_kind.get("kernel", [])
    ops += [e for e in by_kind.get("user_annotation", []) if e["name"].startswith(_COLLECTIVES)]
    # ROCm gives a copy's size only with the call that started it.
    runtime = by_kind.get("cuda_runtime", []) + by_kind.get("cuda_driver", [])
    calls = {call["args"].get("correlation"): call for call in runtime}
    graph_launches = {number for number, call in calls.items() if "GraphLaunch" in call["name"]}
    callers = {op["args"].get("External id"): op["name"] for op in ops}

    def is_replayed(entry: dict[str, Any]) -> bool:
        return entry["args"].get("correlation", -1) in graph_launches

    def caller(entry: dict[str, Any]) -> str:
        """All the kernels of a CUDA graph have one, so they go by their own names."""
        op = None if is_replayed(entry) else callers.get(entry["args"].get("External id", -1))
        return str(op or entry["name"][:80])

    def size(copy: dict[str, Any]) -> int:
        args = copy["args"]
        return int(args["bytes"] if "bytes" in args else calls[args["correlation"]]["args"]["size"])

    on_device = [_event(caller(k), k, f"GPU:{k['args']['device']}") for k in kernels]
    replayed = [event for event, k in zip(on_device, kernels, strict=True) if is_replayed(k)]
    heavy = list(_outermost(op for op in ops if op["name"] in _HEAVY))
    typed = [op for op in heavy if op["args"].get("Input type")]
    work = [(type_name(op["args"]["Input type"][0]), _multiplications(op)) for op in typed]
    if replayed or not work:  # the few ops outside a graph do not speak for it
        work = [(dtype, k["dur"]) for k in kernels if (dtype := _kernel_type(k["name"]))]
    return Profile(
        [*(_event(op["name"], op, "host") for op in ops), *on_device],
        devices=[event.place for event in on_device] or (["CPU:0"] if heavy else []),
        compute_types=[dtype for dtype, _ in work],
        compute_work=[amount for _, amount in work],
        replayed=replayed,
        compiled=any("Compiled" in op["name"] for op in ops) if ops else None,
        transfers=[
            Transfer(_COPIES[copy["name"][:11]], size(copy), caller(copy))
            for copy in by_kind.get("gpu_memcpy", [])
            if copy["name"][:11] in _COPIES
        ],
    )


def _event(op: str, entry: dict[str, Any], place: str) -> Event:
    return Event(op[:80], entry["name"], place, str(entry["tid"]), entry["ts"], entry["dur"])


def _outermost(ops: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """A grouped product or a convolution may be made of plain products."""
    ends: dict[object, float] = {}
    for op in sorted(ops, key=lambda op: (op["ts"], -op["dur"])):
        if op["ts"] + op["dur"] / 2 >= ends.get(op["tid"], 0):
            ends[op["tid"]] = op["ts"] + op["dur"]
            yield op


def _multiplications(op: dict[str, Any]) -> float:
    """Roughly: they only weigh one type against another."""
    if not (shapes := op["args"].get("Input Dims")):
        return 1.0
    first, second = (shapes[position] for position in _HEAVY[op["name"]])
    if "convolution" in op["name"]:  # each pixel meets each weight
        return float(math.prod(first[:1] + first[2:]) * math.prod(second))
    if "rnn" in op["name"]:
        return float(math.prod(first[:-1]) * math.prod(second))
    return float(math.prod(first) * math.prod(second[-1:]))


def _kernel_type(name: str) -> str | None:
    fitting = (dtype for dtype, pattern in _KERNEL_TYPES.items() if re.search(pattern, name))
    return next(fitting, None) if _PRODUCT.search(name) else None
