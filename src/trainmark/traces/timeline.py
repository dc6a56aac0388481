"""From the events of one rank's trace to the split of its device's time."""

import math
import re
from array import array
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from trainmark.records.split import Timeline
from trainmark.spec.errors import UserError
from trainmark.traces.stream import EVENTS, FOREIGN, parts_of

# Until PyTorch 1.12 the categories were Kernel, Memcpy, Memset, Runtime and Operator.
_ON_THE_DEVICE = {"kernel": None, "gpu_memset": "fills", "memset": "fills"}
_ON_THE_DEVICE |= {"gpu_memcpy": "copies", "memcpy": "copies"}
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")
_ON_THE_HOST = ("cpu_op", "operator", "user_annotation")
_ANNOTATIONS = {
    "enumerate(DataLoader)": "input",
    "Optimizer.step": "optimizer",
    "ProfilerStep": "step",
    "gloo:": "communication",
}
# The first that fits. The names are those of NVIDIA's and AMD's libraries, and of PyTorch.
_KINDS = {
    "communication": r"[nr]ccl|msccl",
    "optimizer": r"multi_tensor_apply|fused_?(adam|sgd)",
    "attention": r"flash|fmha|attention|attn|sdpa",
    "normalization": r"(batch|layer|group|rms)_?norm|bn_(fw|bw)|GammaBeta|cuComputeGrad",
    "convolution": r"conv(?!ert)|[dw]grad|fprop|[sh]\d*cudnn|winograd|cudnn::|miopen|igemm|fft",
    "matrix product": r"gemm|gemv|^Cijk_|^nvjet|cutlass|cublas|matmul",
    "compiled": r"^triton",
    "reduction": r"reduce|softmax|nll_loss|pool",
    "indexing": r"index|embedding|gather|scatter|sort|CatArray",
    "elementwise": r"elementwise|dropout",
}
_STALL = 1.5  # times the usual step

Lanes = dict[str, Any]  # each holds starts and ends in turn, in microseconds
Spans = list[Any]


@lru_cache(maxsize=4096)
def kind_of(kernel: str) -> str:
    return next((k for k, pattern in _KINDS.items() if re.search(pattern, kernel, re.I)), "other")


class _Events:
    """Only their times, packed, since there may be millions."""

    def __init__(self) -> None:
        self.host: Lanes = defaultdict(_numbers)
        self._launches = _numbers()
        # By device and kind of work, the start, end and launch of each in turn.
        self._work: dict[tuple[str, str], array[float]] = defaultdict(_numbers)

    def add(self, event: dict[str, Any]) -> None:
        category, args = str(event.get("cat")).lower(), event.get("args", {})
        if category in _LAUNCHES:
            self._launches.append(args.get("correlation", -1))
        if category not in (*_ON_THE_DEVICE, *_ON_THE_HOST):
            return
        name, start, length = event["name"], float(event["ts"]), float(event["dur"])
        if not (length > 0 and math.isfinite(start + length)):
            return
        if category in _ON_THE_HOST:
            lane = next((v for k, v in _ANNOTATIONS.items() if name.startswith(k)), "ops")
            self.host[lane].extend((start, start + length))
        else:
            key = (
                str(args.get("device", event.get("pid"))),
                _ON_THE_DEVICE[category] or kind_of(name),
            )
            self._work[key].extend((start, start + length, args.get("correlation", -1)))

    def devices(self) -> dict[str, Lanes]:
        """Work that was launched before the trace began is the rest of a step that it lacks."""
        work = {key: np.asarray(own).reshape(-1, 3) for key, own in self._work.items()}
        launched = {key: own[np.isin(own[:, 2], self._launches)] for key, own in work.items()}
        devices: dict[str, Lanes] = defaultdict(lambda: defaultdict(_numbers))
        for (device, kind), own in (launched if any(map(len, launched.values())) else work).items():
            if len(own):
                devices[device][kind] = own[:, :2].ravel()
        return devices


def _numbers() -> "array[float]":
    return array("d")


def read_timeline(path: Path) -> Timeline:
    """Of the busiest GPU, if the process used several."""
    events, facts = _Events(), dict[str, Any]()
    try:
        for key, value in parts_of(path):
            if key in ("deviceProperties", "distributedInfo"):
                facts[key] = value
            elif key == EVENTS and value.get("ph") == "X":
                events.add(value)
        rank = facts.get("distributedInfo", {}).get("rank")
        names = {str(each.get("id")): each["name"] for each in facts.get("deviceProperties", ())}
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"{path} {FOREIGN}") from error
    rank = rank if isinstance(rank, int) else None
    if devices := events.devices():
        number = max(devices, key=lambda each: _covered(list(devices[each].values())))
        name = str(names.get(number) or next(iter(names.values()), "GPU"))
        return _of_a_device(devices[number], events.host, name, rank)
    if not events.host:
        raise UserError(f"{path} {FOREIGN}")
    return _of_the_host(events.host, rank)


def _of_a_device(on: Lanes, asked: Lanes, name: str, rank: int | None) -> Timeline:
    """Compute counts first, then the communication that it does not hide, then the copies."""
    kinds = [kind for kind in on if kind not in ("copies", "fills")]
    kernels = {kind: float(np.diff(on[kind])[::2].sum()) for kind in kinds}
    compute = [on["fills"], *(on[kind] for kind in kinds if kind != "communication")]
    busy = [*compute, on["communication"], on["copies"]]
    first, last = _ends(busy)
    times = {"compute": _covered(compute)}
    times["communication"] = _covered(busy[:-1]) - times["compute"]
    times["copies"] = (working := _covered(busy)) - sum(times.values())
    times["idle"] = last - first - working
    # The wait for the first batch lies before the first kernel, and is a part of its step.
    start = min(first, _ends([asked["input"]])[0]) if asked["input"] else first
    waiting = _covered([*busy, asked["input"]], start, last) - working
    updating = (
        _covered([*busy, asked["input"], asked["optimizer"]], start, last) - working - waiting
    )
    idle = last - start - working - waiting - updating
    stalls = min(idle, _stalls(asked, first, last))
    lost = {
        "input": waiting + times["copies"],
        "host": idle - stalls,
        "stalls": stalls,
        "optimizer": updating + _covered([on["optimizer"]]),
        "communication": times["communication"],
    }
    kernels = dict(sorted(kernels.items(), key=lambda pair: -pair[1]))
    return Timeline(
        (last - first) / 1e6,
        name,
        rank,
        _shares(times, last - first),
        _shares(kernels, sum(kernels.values())),
        _shares(lost, last - start),
    )


def _of_the_host(asked: Lanes, rank: int | None) -> Timeline:
    first, last = _ends(list(asked.values()))
    named = [asked["input"], asked["optimizer"], asked["ops"]]
    working = _covered([*named, asked["communication"]])
    stalls = min(last - first - working, _stalls(asked, first, last))
    lost = {
        "input": _covered([asked["input"]]),
        "host": last - first - working - stalls,
        "stalls": stalls,
        "optimizer": _covered([asked["optimizer"]]),
        "communication": working - _covered(named),
    }
    return Timeline((last - first) / 1e6, rank=rank, lost=_shares(lost, last - first))


def _stalls(asked: Lanes, first: float, last: float) -> float:
    """What a few long steps take beyond the usual, apart from their wait for input."""
    steps = np.asarray(asked["step"]).reshape(-1, 2).clip(first, last)
    if len(steps) < 3:
        return 0.0
    lengths = steps[:, 1] - steps[:, 0]
    usual = float(np.median(lengths))
    long = steps[lengths > _STALL * usual]
    return sum(max(0.0, b - a - usual - _covered([asked["input"]], a, b)) for a, b in long.tolist())


def _ends(spans: Spans) -> tuple[float, float]:
    every = np.concatenate(spans)
    return float(every.min()), float(every.max())


def _covered(spans: Spans, first: float = -math.inf, last: float = math.inf) -> float:
    """The length of their union."""
    pairs = np.concatenate(spans).reshape(-1, 2).clip(first, last)
    starts, ends = pairs[np.argsort(pairs[:, 0])].T
    reached = np.maximum.accumulate(ends)
    return float((reached - np.maximum(starts, np.r_[starts[:1], reached[:-1]])).sum())


def _shares(times: dict[str, float], total: float) -> dict[str, float]:
    return {name: round(max(0.0, time) / total, 5) for name, time in times.items()}
