"""The trace that PyTorch's profiler exports."""

import json
import re
from pathlib import Path
from typing import Any

from trainmark.worker.observe.profile import Event, Profile, Transfer, type_name

_HEAVY = ("aten::mm", "aten::addmm", "aten::bmm", "aten::convolution", "aten::_cudnn_rnn")
_COLLECTIVES = ("nccl:", "gloo:")
# For a trace without the operands' types: how cuBLAS, cuDNN and rocBLAS name their kernels.
_KERNEL_TYPES = {
    "bfloat16": r"bf16|Cijk_\w{9}_BB",
    "float16": r"fp?16|_h\d*(gemm|cudnn)|Cijk_\w{9}_H",
    "float32": r"f32|_s(gemm|cudnn)|Cijk_\w{9}_S",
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
    calls = {call["args"].get("correlation"): call for call in by_kind.get("cuda_runtime", [])}
    callers = {op["args"].get("External id"): op["name"] for op in ops}

    def caller(entry: dict[str, Any]) -> str:
        return str(callers.get(entry["args"].get("External id", -1), entry["name"][:80]))

    def size(copy: dict[str, Any]) -> int:
        args = copy["args"]
        return int(args["bytes"] if "bytes" in args else calls[args["correlation"]]["args"]["size"])

    events = [_event(op["name"], op, "host") for op in ops]
    events += [_event(caller(k), k, f"GPU:{k['args']['device']}") for k in kernels]
    heavy = [op["args"] for op in ops if op["name"] in _HEAVY]
    types = [type_name(args["Input type"][0]) for args in heavy if "Input type" in args]
    return Profile(
        events,
        devices=[e.place for e in events if e.place != "host"] or (["CPU:0"] if heavy else []),
        compute_types=types or [t for k in kernels if (t := _kernel_type(k["name"]))],
        compiled=any("Compiled" in op["name"] for op in ops) if ops else None,
        transfers=[
            Transfer(_COPIES[copy["name"][:11]], size(copy), caller(copy))
            for copy in by_kind.get("gpu_memcpy", [])
            if copy["name"][:11] in _COPIES
        ],
    )


def _event(op: str, entry: dict[str, Any], place: str) -> Event:
    return Event(op[:80], entry["name"], place, str(entry["tid"]), entry["ts"], entry["dur"])


def _kernel_type(name: str) -> str | None:
    fitting = (dtype for dtype, pattern in _KERNEL_TYPES.items() if re.search(pattern, name))
    return next(fitting, None) if _PRODUCT.search(name) else None
