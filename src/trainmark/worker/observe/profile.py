"""What a framework's profiler saw, in a form that is the same for all of them."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache
from itertools import zip_longest
from pathlib import Path

from trainmark.spec.files import write_atomically
from trainmark.spec.secrets import known_secrets

TOP_OPS = 8
# TensorFlow's and XLA's matrix products, convolutions and RNN ops.
HEAVY = re.compile(r"MatMul|Conv[23][Dd]|^Conv$|Einsum|CudnnRNN|BlockLSTM|^(dot|convolution)$")
_TYPES = {
    "float32": ("f32", "float"),
    "bfloat16": ("bf16", "c10::BFloat16"),
    "float16": ("f16", "half", "c10::Half"),
    "float64": ("f64", "double"),
}


def type_name(written: str) -> str:
    return next((name for name, others in _TYPES.items() if written in others), written)


@dataclass(frozen=True)
class Event:
    op: str  # its type, such as MatMul
    name: str  # on an accelerator, the kernel's
    place: str  # the host, or an accelerator
    thread: str
    start_us: float
    duration_us: float
    node: str = ""  # in TensorFlow's graph
    dtype: str | None = None  # of its first operand

    def contains(self, other: "Event") -> bool:
        """By its middle, since rounded times make neighbours overlap at their ends."""
        same_thread = (self.place, self.thread) == (other.place, other.thread)
        middle = other.start_us + other.duration_us / 2
        return same_thread and self.start_us <= middle < self.start_us + self.duration_us


@dataclass(frozen=True)
class Transfer:
    """One copy between the host and an accelerator."""

    to_device: bool
    size: int  # in bytes
    op: str


@dataclass(frozen=True)
class Profile:
    events: list[Event]
    devices: list[str]  # one entry for each heavy op
    compute_types: list[str]  # likewise
    compiled: bool | None
    transfers: list[Transfer] = field(default_factory=list)
    library_calls: list[str] = field(default_factory=list)  # inside a compiled program
    compute_work: list[float] = field(default_factory=list)  # of each heavy op, if they differ
    replayed: list[Event] = field(default_factory=list)  # the kernels that CUDA graphs launched

    @property
    def on_accelerator(self) -> list[Event]:
        return [event for event in self.events if event.place != "host"]

    @property
    def compute_type(self) -> str | None:
        """That of most of the work: a mixed-precision model may keep a layer in float32."""
        work: dict[str, float] = defaultdict(float)
        for dtype, amount in zip_longest(self.compute_types, self.compute_work, fillvalue=1.0):
            work[str(dtype)] += float(amount)
        return max(work, key=lambda dtype: work[dtype], default=None)

    def ran(self, *fragments: str) -> str | None:
        """The first op, library call or kernel whose name holds a fragment, in any case."""
        kernels = (event.name[:80] for event in self.on_accelerator)
        ops = dict.fromkeys([*(event.op for event in self.events), *self.library_calls, *kernels])
        return next((op for op in ops if any(part in op.lower() for part in fragments)), None)

    def top_ops(self) -> dict[str, float]:
        """On an accelerator the host only launches ops, so its time says nothing."""
        events = self.on_accelerator or self.events
        time: Counter[str] = Counter()
        callers: list[Event] = []
        for event in sorted(events, key=lambda e: (e.place, e.thread, e.start_us, -e.duration_us)):
            while callers and not callers[-1].contains(event):
                callers.pop()
            nanoseconds = round(1000 * event.duration_us)
            time[event.op] += nanoseconds
            if callers:  # ops call one another, and each keeps only its own time
                time[callers[-1].op] -= nanoseconds
            callers.append(event)
        total = time.total()
        return {op: round(spent / total, 4) for op, spent in time.most_common(TOP_OPS) if spent}


def write_trace(profile: Profile, path: Path) -> None:
    """In Chrome's trace event format, which Perfetto opens."""
    start = min((event.start_us for event in profile.events), default=0.0)
    places = {name: n for n, name in enumerate(dict.fromkeys(e.place for e in profile.events), 1)}
    lanes = dict.fromkeys((event.place, event.thread) for event in profile.events)
    threads = {lane: number for number, lane in enumerate(lanes, len(places) + 1)}
    filtered = cache(known_secrets().filtered)  # a user's code can name an event
    entries: list[dict[str, object]] = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": place}}
        for place, pid in places.items()
    ]
    entries += [
        {"ph": "M", "name": "thread_name", "pid": places[place], "tid": tid, "args": {"name": name}}
        for (place, name), tid in threads.items()
    ]
    entries += [
        {
            "ph": "X",
            "name": filtered(event.op),
            "pid": places[event.place],
            "tid": threads[event.place, event.thread],
            "ts": round(event.start_us - start, 3),
            "dur": round(event.duration_us, 3),
            "args": {"name": filtered(event.name)},
        }
        for event in profile.events
    ]
    write_atomically(path, json.dumps({"traceEvents": entries, "displayTimeUnit": "ms"}))
